"""One update's tensors, as they come into the store: checked, put together from pieces and deltas, and listed.

What it leaves is whole tensors under the checkpoint's names, so that a rank has only to read them.
"""

import difflib
import hashlib
import itertools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from shoal.actors.storage.files import create_file, new_stamp
from shoal.api.errors import quote_for_error
from shoal.api.protocol.weight_buckets import (
    BUCKET_METADATA_KEY,
    BucketMetadata,
    BucketTensorMetadata,
    TensorDeltaInfo,
    apply_delta,
    compute_checksum,
)
from shoal.configs import private_files
from shoal.configs.errors import RefusedError
from shoal.models.config import ModelConfig
from shoal.models.loading.headers import (
    ITEM_BYTES,
    MappedFiles,
    RawBits,
    TensorHeader,
    as_floats,
    check_float_dtype,
    encode_header,
    read_safetensors_header,
    total_data_bytes,
)
from shoal.models.loading.manifest import MANIFEST_SUFFIX, WeightManifest
from shoal.models.loading.names import LM_HEAD_WEIGHT, list_weight_targets
from shoal.models.quantization.schemes import merge_quantized_headers
from shoal.models.quantization.tensors import stored_tensor_names

_CHUNK = 1 << 18  # numbers that are hashed and scanned while they are in the processor's cache
_OVERFLOWS_AT = {"float16": 65520.0, "bfloat16": 2.0**128 - 2.0**119, "float32": math.inf}

TensorHeaders = Mapping[str, TensorHeader]
TensorShapes = Mapping[str, tuple[str, tuple[int, ...]]]  # with their types


def staging_budget_bytes(card: ModelConfig) -> int:
    """Bytes that one update may bring: the model in float32, twice over."""
    return 8 * sum(math.prod(header.shape) for header in card.headers.values()) + (16 << 20)


class StagedUpdate:
    """Every method blocks, and raises RefusedError for what it refuses. Several threads may admit at once."""

    def __init__(self, folder: Path, card: ModelConfig, dtype: str, current: TensorHeaders) -> None:
        """`dtype` is the one that the ranks hold. Deltas are from the `current` tensors."""
        self.stamp, self.files = new_stamp(), list[str]()  # those in use, in order of arrival
        self.replaces_all = False  # nothing of the version before is to stay
        self._folder, self._card, self._dtype, self._current = folder, card, dtype, current
        self._targets, self._room = list_weight_targets(card), staging_budget_bytes(card)
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._tensors: dict[str, TensorHeader] = {}
        self._pieces: defaultdict[str, dict[tuple[int, ...], TensorHeader]] = defaultdict(dict)

    def new_path(self) -> Path:
        return self._folder / f"{self.stamp}-{next(self._numbers)}.safetensors"

    def add_file(self, path: Path, origin: str, trusted: bool = False) -> None:
        """Of a file from `new_path`. `origin` is what an error calls it. A `trusted` one is from start-up."""
        with self._lock:
            self._room -= path.stat().st_size
        if self._room < 0:
            raise RefusedError(f"the update is over its budget of {staging_budget_bytes(self._card)} bytes")
        (headers, metadata), files = read_safetensors_header(path, origin), MappedFiles()
        if trusted:
            self._keep({name: replace(h, checksum=compute_checksum(files.raw_bits(h))) for name, h in headers.items()})
            return
        notes = defaultdict(BucketTensorMetadata, _read_notes(metadata, origin))
        for name, header in headers.items():
            self._check_place(name, notes[name].delta or header, notes[name].start, origin)
        headers |= self._undo_deltas({n: h for n, h in headers.items() if notes[n].delta}, notes, files)

        whole, completed = {}, {}
        for name, header in headers.items():
            found, largest = _inspect(files.raw_bits(header), header.dtype)
            if notes[name].checksum not in (None, found):
                cause = (
                    "is a delta from other weights than the fleet's" if notes[name].delta else "was damaged on its way"
                )
                raise RefusedError(f"{name} does not match its checksum: it {cause}")
            if not largest < _OVERFLOWS_AT[self._dtype if len(header.shape) > 1 else "float32"]:
                flaw = f"a number too large for {self._dtype}" if math.isfinite(largest) else "NaN or infinity"
                raise RefusedError(f"{name} holds {flaw}")
            if header.shape == self._targets[name].shape:
                whole[name] = replace(header, checksum=found)
            elif pieces := self._add_piece(name, notes[name].start or (), header):
                completed[name] = pieces
        shapes = {name: (next(iter(own.values())).dtype, self._targets[name].shape) for name, own in completed.items()}
        whole |= self._write(shapes, lambda name: _assemble(name, shapes[name], completed[name], files))
        self._keep({own: part for name, header in whole.items() for own, part in self._split(name, header, files)})

    def seal(self, base: TensorHeaders, original: bool = False) -> str:
        """Writes the manifest of `base` with the update on top, and gives its name."""
        if self._pieces:
            raise RefusedError(f"some pieces of {min(self._pieces)} never came")
        new, known = dict(self._tensors), merge_quantized_headers(self._card.quantization_config, base)
        if self.replaces_all:  # what a trainer does not have stays, since a drafter may need it
            known = {name: known[name] for name in known.keys() - self._card.required_tensors}
        table = self._card.spec.embedding_name
        head = new.pop(LM_HEAD_WEIGHT, None) if self._card.spec.has_tied_embeddings else None
        if head and new.setdefault(table, head).checksum != head.checksum:
            raise RefusedError(f"{LM_HEAD_WEIGHT} differs from {table}, and this model has one tensor for both")
        # Where the checkpoint holds a tied tensor twice, a trainer has it once.
        if (
            self._card.tie_word_embeddings
            and not self._card.spec.has_tied_embeddings
            and (LM_HEAD_WEIGHT not in known or known[LM_HEAD_WEIGHT].checksum == known[table].checksum)
        ):
            new |= {
                one: new[other]
                for one, other in ((LM_HEAD_WEIGHT, table), (table, LM_HEAD_WEIGHT))
                if other in new and one not in new
            }
        if not original and (missing := self._card.required_tensors - new.keys() - known.keys()):
            raise RefusedError(f"the update must be whole, and lacks {len(missing)} tensors, such as {min(missing)}")
        tensors = {
            part: base[part] for name in known if name not in new for part in stored_tensor_names(name, known[name])
        } | new
        tensors |= self._gather_strays(tensors)
        listing = repr(sorted((name, h.dtype, h.shape, h.checksum) for name, h in tensors.items()))
        manifest = WeightManifest(
            tensors, "" if original else hashlib.sha256(listing.encode()).hexdigest(), self._card.quant_plan.quant_forms
        )
        path = self._folder / f"{self.stamp}-all{MANIFEST_SUFFIX}"
        with private_files.open_file(path) as file:
            file.write(manifest.encode())
        return path.name

    def _keep(self, tensors: TensorHeaders) -> None:
        with self._lock:
            self._tensors |= tensors
            self.files += {header.file.name for header in tensors.values()}

    def _check_place(
        self, name: str, given: TensorHeader | TensorDeltaInfo, start: tuple[int, ...] | None, origin: str
    ) -> None:
        if not (target := self._targets.get(name)):
            close = difflib.get_close_matches(name[-200:], itertools.islice(self._targets, 2000), n=1)
            raise RefusedError(
                f"the model has no tensor {quote_for_error(name)}" + (f"; did you mean {close[0]}?" if close else "")
            )
        check_float_dtype(name, given.dtype, origin)
        if start is None and given.shape != target.shape:
            raise RefusedError(f"{name} has shape {list(given.shape)}, but the model's has {list(target.shape)}")
        if start is not None and not (
            len(start) == len(given.shape) == len(target.shape)
            and all(at < at + size <= end for at, size, end in zip(start, given.shape, target.shape, strict=True))
        ):
            raise RefusedError(
                f"a {list(given.shape)} piece at {list(start)} is not within {name}, {list(target.shape)}"
            )

    def _undo_deltas(
        self, deltas: TensorHeaders, notes: Mapping[str, BucketTensorMetadata], files: MappedFiles
    ) -> dict[str, TensorHeader]:
        shapes = {name: (delta.dtype, delta.shape) for name in deltas if (delta := notes[name].delta)}

        def undo(name: str) -> RawBits:
            (dtype, shape), target = shapes[name], self._targets[name]
            parts = [self._current.get(part) for part in target.parts]
            if deltas[name].dtype != "U8" or not notes[name].checksum:
                raise RefusedError(f"the delta of {name} must be of type U8, and have a checksum")
            if not all(part and part.dtype == dtype for part in parts):
                raise RefusedError(f"the fleet has no {name} of type {dtype} to apply a delta to")
            flat = [files.raw_bits(part).ravel() for part in parts if part]
            old = (np.concatenate(flat) if len(flat) > 1 else flat[0]).reshape(target.shape)
            try:
                return apply_delta(files.raw_bits(deltas[name]), old[_box(notes[name].start or (), shape)])
            except ValueError as error:
                raise RefusedError(f"the delta of {name} cannot be read: {error}") from None

        return self._write(shapes, undo)

    def _add_piece(
        self, name: str, start: tuple[int, ...], header: TensorHeader
    ) -> dict[tuple[int, ...], TensorHeader] | None:
        """Gives all the tensor's pieces, once there are enough."""
        with self._lock:
            (pieces := self._pieces[name])[start] = header
            enough = sum(math.prod(piece.shape) for piece in pieces.values()) >= math.prod(self._targets[name].shape)
            return self._pieces.pop(name) if enough else None

    def _split(self, name: str, header: TensorHeader, files: MappedFiles) -> Iterable[tuple[str, TensorHeader]]:
        """A tied head keeps its own name for now, to be compared with the embedding."""
        target = self._targets[name]
        if len(target.parts) == 1:
            yield (name if name == LM_HEAD_WEIGHT else target.parts[0]), header
            return
        offset = header.offset
        for own in target.parts:
            part = TensorHeader(header.file, header.dtype, self._card.headers[own].shape, offset)
            offset += part.nbytes
            yield own, replace(part, checksum=compute_checksum(files.raw_bits(part)))

    def _gather_strays(self, tensors: TensorHeaders) -> dict[str, TensorHeader]:
        """Copies out the tensors that would each keep a mostly outdated file alive, if that is what most do."""
        live, files = Counter[Path](), MappedFiles()
        for header in tensors.values():
            live[header.file] += header.nbytes
        sizes = {file: file.stat().st_size for file in live}
        if sum(sizes.values()) <= 2 * live.total():
            return {}
        strays = {name: h for name, h in tensors.items() if 2 * live[h.file] < sizes[h.file]}
        return self._write(
            {name: (h.dtype, h.shape) for name, h in strays.items()}, lambda n: files.raw_bits(strays[n])
        )

    def _write(self, shapes: TensorShapes, make: Callable[[str], RawBits]) -> dict[str, TensorHeader]:
        """To a new file, with one tensor in memory at a time."""
        if not shapes:
            return {}
        path, headers = self.new_path(), {}
        with create_file(path, len(start := encode_header(shapes)) + total_data_bytes(shapes)) as file:
            file.write(start)
            for name, (dtype, shape) in shapes.items():
                headers[name] = TensorHeader(path, dtype, shape, file.tell(), compute_checksum(bits := make(name)))
                file.write(bits.data)
        return headers


def _read_notes(metadata: dict[str, str], origin: str) -> dict[str, BucketTensorMetadata]:
    try:
        return (
            msgspec.json.decode(metadata[BUCKET_METADATA_KEY], type=BucketMetadata).tensors
            if BUCKET_METADATA_KEY in metadata
            else {}
        )
    except msgspec.MsgspecError as error:
        raise RefusedError(f"the notes of {origin} cannot be read: {error}") from None


def _inspect(bits: RawBits, dtype: str) -> tuple[str, float]:
    """Its checksum, and its largest magnitude, which is NaN if any number is."""
    flat, digest, largest = bits.ravel(), xxhash.xxh3_128(), 0
    sign = 1 << 8 * bits.itemsize - 1
    for start in range(0, len(flat), _CHUNK):
        digest.update((chunk := flat[start : start + _CHUNK]).data)
        largest = max(largest, int(chunk.max()) - sign, int(chunk.view(f"<i{bits.itemsize}").max()))
    return digest.hexdigest(), float(as_floats(np.array([largest], bits.dtype), dtype)[0])


def _assemble(
    name: str, kind: tuple[str, tuple[int, ...]], pieces: Mapping[tuple[int, ...], TensorHeader], files: MappedFiles
) -> RawBits:
    dtype, shape = kind
    if any(piece.dtype != dtype for piece in pieces.values()):
        raise RefusedError(f"the pieces of {name} differ in type")
    starts, ends = np.array(list(pieces)), np.array([np.add(start, piece.shape) for start, piece in pieces.items()])
    if any(((starts[:nth] < end) & (starts[nth] < ends[:nth])).all(1).any() for nth, end in enumerate(ends)):
        raise RefusedError(f"some pieces of {name} overlap")
    whole = np.empty(shape, f"<u{ITEM_BYTES[dtype]}")
    for start, piece in pieces.items():
        whole[_box(start, piece.shape)] = files.raw_bits(piece)
    return whole


def _box(start: tuple[int, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(start, shape, strict=False))
