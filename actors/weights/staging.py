"""Takes in the tensors of one weight update, as its files arrive in the store.

A trainer may send a tensor whole, in pieces, or as a delta from the current version. Staging checks whatever arrives,
and leaves whole tensors under the checkpoint's names and a manifest that lists them. A worker has only to read those.
"""

import difflib
import hashlib
import itertools
import math
import secrets
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from shoal.actors.storage.files import create_file
from shoal.actors.weights.fused_rows import fuse_rows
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
    is_index_table,
    read_safetensors_header,
    total_data_bytes,
)
from shoal.models.loading.manifest import MANIFEST_SUFFIX, WeightManifest, is_layout_tensor
from shoal.models.loading.names import LM_HEAD_WEIGHT, list_weight_targets
from shoal.models.loading.normalization import normalize_tensors, rename_tensors
from shoal.models.quantization.schemes import merge_quantized_headers
from shoal.models.quantization.tensors import stored_tensor_names

_SCAN_CHUNK_ELEMENTS = 1 << 18  # few enough to be hashed and scanned while they stay in the processor's cache
# The smallest magnitude that rounds to infinity in each dtype.
_OVERFLOWS_AT = {"float16": 65520.0, "bfloat16": 2.0**128 - 2.0**119, "float32": math.inf}

TensorHeaders = Mapping[str, TensorHeader]
TensorShapes = Mapping[str, tuple[str, tuple[int, ...]]]  # each tensor's dtype and shape, by name
_Pieces = dict[tuple[int, ...], TensorHeader]  # the pieces of one tensor, by the index of their first element


def staging_budget_bytes(model_config: ModelConfig) -> int:
    """Returns how many bytes one update may bring: twice the model in float32, and some room for headers."""
    num_params = sum(math.prod(header.shape) for header in model_config.headers.values())
    return 8 * num_params + (16 << 20)


class StagedUpdate:
    """The files and tensors that one node has of an update that has not been committed yet.

    Every method blocks, and raises RefusedError for input that it refuses. Several threads may add files at once.
    """

    def __init__(
        self,
        folder: Path,
        model_config: ModelConfig,
        dtype: str,
        current_tensors: TensorHeaders,
        stamp: str,
        open_files: Callable[[], MappedFiles] = MappedFiles,
    ) -> None:
        """Begins an update for workers that hold their weights in `dtype`. Deltas apply to `current_tensors`.

        `stamp` begins the name of each of the update's files. `open_files` gives what reads the store's tensors.
        """
        self._stamp = stamp
        self._open_files = open_files
        self.files: list[str] = []  # the files that hold finished tensors, in order of arrival
        self.replaces_all = False  # whether the update must bring every tensor that the model requires
        self._folder = folder
        self.model_config = model_config
        self._dtype = dtype
        self._current_tensors = current_tensors
        self._targets = list_weight_targets(model_config)  # every name that a trainer may send
        self._remaining_bytes = staging_budget_bytes(model_config)
        self._lock = threading.Lock()
        self._tensors: dict[str, TensorHeader] = {}
        self._pieces: defaultdict[str, _Pieces] = defaultdict(dict)  # for the tensors that are not complete yet

    def new_path(self) -> Path:
        """Returns a path that no node has used, for one of this update's files."""
        return self._folder / f"{self._stamp}-{secrets.token_hex(6)}.safetensors"

    def add_file(self, path: Path, origin: str, trusted: bool = False) -> None:
        """Checks a safetensors file at a path from `new_path`, and adds its tensors to the update.

        `origin` is what errors call the file. A `trusted` file is part of the start-up checkpoint, and is not checked.
        """
        with self._lock:
            self._remaining_bytes -= path.stat().st_size
        if self._remaining_bytes < 0:
            raise RefusedError(f"the update is over its budget of {staging_budget_bytes(self.model_config)} bytes")
        headers, file_metadata = read_safetensors_header(path, origin)
        renames = self.model_config.spec.names.renames
        headers = rename_tensors(headers, renames)
        files = self._open_files()
        if trusted:
            headers = {name: _with_checksum(header, files) for name, header in headers.items()}
            self.add_tensors(self._with_layout_tensors_apart(headers, files))
            return

        headers = {name: header for name, header in headers.items() if not self._is_kept_table(name, header, files)}
        notes = normalize_tensors(_read_tensor_metadata(file_metadata, origin))
        metadata = defaultdict(BucketTensorMetadata, rename_tensors(notes, renames))
        for name, header in headers.items():
            self._check_name_and_shape(name, metadata[name].delta or header, metadata[name].start, origin)
        deltas = {name: header for name, header in headers.items() if metadata[name].delta}
        headers |= self._apply_deltas(deltas, metadata, files)

        whole: dict[str, TensorHeader] = {}
        ready_to_assemble: dict[str, _Pieces] = {}
        for name, header in headers.items():
            checksum = self._check_values(name, header, metadata[name], files)
            if header.shape == self._targets[name].shape:
                whole[name] = replace(header, checksum=checksum)
            elif pieces := self._add_piece(name, metadata[name].start or (), header):
                ready_to_assemble[name] = pieces
        whole |= self._write_assembled(ready_to_assemble, files)

        parts: dict[str, TensorHeader] = {}
        for name, header in whole.items():
            parts.update(self._split_into_checkpoint_tensors(name, header, files))
        self.add_tensors(self._with_layout_tensors_apart(parts, files))

    def add_tensors(self, tensors: TensorHeaders) -> None:
        """Adds whole tensors that have been checked, here or on another node."""
        with self._lock:
            self._tensors |= tensors
            self.files += {header.file.name for header in tensors.values()}

    def finished_tensors(self) -> dict[str, TensorHeader]:
        """Returns the update's tensors, once all its buckets have come."""
        if self._pieces:
            raise RefusedError(f"some pieces of {min(self._pieces)} never came")
        return dict(self._tensors)

    def seal(self, base: TensorHeaders, original: bool = False) -> str:
        """Writes the manifest of the version that is `base` with this update on top, and returns the manifest's name.

        `original` marks the store's copy of the start-up checkpoint, whose manifest has no weights hash.
        """
        tensors = self.finished_tensors()
        required = self.model_config.required_tensors
        inherited = merge_quantized_headers(self.model_config.quantization_config, base)
        if self.replaces_all:  # the optional tensors stay, since a trainer may lack those that a draft model needs
            inherited = {name: inherited[name] for name in inherited.keys() - required}
        updated = self._fuse_rows(self._resolve_tied_embeddings(tensors, inherited), inherited)
        missing = required - updated.keys() - inherited.keys()
        if missing and not original:
            raise RefusedError(f"the update must be whole, and lacks {len(missing)} tensors, such as {min(missing)}")

        tensors = {
            stored_name: base[stored_name]
            for name, header in inherited.items()
            if name not in updated
            for stored_name in stored_tensor_names(name, header)
        }
        tensors |= updated
        tensors |= self._compact(tensors)

        weights_hash = "" if original else _hash_weights(tensors)
        manifest = WeightManifest(tensors, weights_hash, self.model_config.quant_plan.quant_forms)
        path = self._folder / f"{self._stamp}-all{MANIFEST_SUFFIX}"
        with private_files.open_file(path) as file:
            file.write(manifest.encode())
        return path.name

    def _resolve_tied_embeddings(self, staged: TensorHeaders, inherited: TensorHeaders) -> dict[str, TensorHeader]:
        """Returns the update's tensors, with a tied embedding and LM head under the names that the checkpoint uses."""
        tensors = dict(staged)
        embedding_name = self.model_config.spec.embedding_name
        if self.model_config.spec.has_tied_embeddings:
            # The checkpoint holds the tensor once, and a trainer may send it under either name or both.
            head = tensors.pop(LM_HEAD_WEIGHT, None)
            if head and tensors.setdefault(embedding_name, head).checksum != head.checksum:
                raise RefusedError(
                    f"{LM_HEAD_WEIGHT} differs from {embedding_name}, and this model has one tensor for both"
                )
        elif self.model_config.tie_word_embeddings:
            # The checkpoint holds the tensor twice, and a trainer has it once.
            head = inherited.get(LM_HEAD_WEIGHT)
            if head is None or head.checksum == inherited[embedding_name].checksum:
                if embedding_name in tensors:
                    tensors.setdefault(LM_HEAD_WEIGHT, tensors[embedding_name])
                elif LM_HEAD_WEIGHT in tensors:
                    tensors[embedding_name] = tensors[LM_HEAD_WEIGHT]
        return tensors

    def _fuse_rows(self, tensors: dict[str, TensorHeader], inherited: TensorHeaders) -> dict[str, TensorHeader]:
        """Returns the tensors, with those that are only some rows of one of the checkpoint's written into that."""
        targets = self._targets
        parts = defaultdict[str, dict[str, TensorHeader]](dict)
        for name in [name for name in tensors if name in targets and targets[name].rows]:
            parts[targets[name].parts[0]][name] = tensors.pop(name)
        shapes = {name: (next(iter(parts[name].values())).dtype, targets[name].shape) for name in parts}
        files = self._open_files()
        fused = self._write_tensors(
            shapes, lambda name: fuse_rows(name, parts[name], tensors.get(name) or inherited.get(name), targets, files)
        )
        self.add_tensors(fused)
        return tensors | fused

    def _with_layout_tensors_apart(self, tensors: TensorHeaders, files: MappedFiles) -> TensorHeaders:
        """Moves a quantized model's layout tensors to a small file, which the head can have without the others."""
        if not self.model_config.quant_plan.quant_forms:
            return tensors
        shapes = {
            name: (header.dtype, header.shape) for name, header in tensors.items() if is_layout_tensor(name, header)
        }
        return {**tensors, **self._write_tensors(shapes, lambda name: files.raw_bits(tensors[name]))}

    def _is_kept_table(self, name: str, header: TensorHeader, files: MappedFiles) -> bool:
        """Returns whether a tensor is one of the model's tables of integers. Refuses one that differs from it."""
        if not is_index_table(name, header.dtype) or name not in self._targets:
            return False
        served = self._current_tensors.get(name) or self.model_config.headers[name]
        if not np.array_equal(files.raw_bits(header), files.raw_bits(served)):
            raise RefusedError(f"{name} differs from the fleet's, and an update cannot change a routing table")
        return True

    def _check_name_and_shape(
        self, name: str, given: TensorHeader | TensorDeltaInfo, start: tuple[int, ...] | None, origin: str
    ) -> None:
        """Checks that `given` is a float tensor of the model's, or a piece of one that begins at index `start`."""
        target = self._targets.get(name)
        if not target:
            message = f"the model has no tensor {quote_for_error(name)}"
            if similar := difflib.get_close_matches(name[-200:], itertools.islice(self._targets, 2000), n=1):
                message += f"; did you mean {similar[0]}?"
            raise RefusedError(message)
        check_float_dtype(name, given.dtype, origin)
        if start is None:
            if given.shape != target.shape:
                raise RefusedError(f"{name} has shape {list(given.shape)}, but the model's has {list(target.shape)}")
        elif not _piece_fits(start, given.shape, target.shape):
            raise RefusedError(
                f"a {list(given.shape)} piece at {list(start)} is not within {name}, {list(target.shape)}"
            )

    def _check_values(self, name: str, header: TensorHeader, metadata: BucketTensorMetadata, files: MappedFiles) -> str:
        """Checks that a tensor matches the trainer's checksum and will be finite on a worker. Returns the checksum."""
        checksum, max_magnitude = _scan_tensor(files.raw_bits(header), header.dtype)
        if metadata.checksum not in (None, checksum):
            cause = "is a delta from other weights than the fleet's" if metadata.delta else "was damaged on its way"
            raise RefusedError(f"{name} does not match its checksum: it {cause}")
        if not math.isfinite(max_magnitude):
            raise RefusedError(f"{name} holds NaN or infinity")
        # Matrices must fit the workers' dtype. Vectors, such as norms and biases, are checked only against float32.
        limiting_dtype = self._dtype if len(header.shape) > 1 else "float32"
        if max_magnitude >= _OVERFLOWS_AT[limiting_dtype]:
            raise RefusedError(f"{name} holds a number too large for {self._dtype}")
        return checksum

    def _apply_deltas(
        self, deltas: TensorHeaders, metadata: Mapping[str, BucketTensorMetadata], files: MappedFiles
    ) -> dict[str, TensorHeader]:
        """Applies deltas to the current tensors, writes the results to a new file, and returns their headers."""
        shapes = {}
        for name in deltas:
            if delta_info := metadata[name].delta:
                shapes[name] = (delta_info.dtype, delta_info.shape)

        def decode(name: str) -> RawBits:
            dtype, shape = shapes[name]
            if deltas[name].dtype != "U8" or not metadata[name].checksum:
                raise RefusedError(f"the delta of {name} must be of type U8, and have a checksum")
            current_bits = self._read_current(name, dtype, files)
            try:
                piece = _piece_slices(metadata[name].start or (), shape)
                return apply_delta(files.raw_bits(deltas[name]), current_bits[piece])
            except ValueError as error:
                raise RefusedError(f"the delta of {name} cannot be read: {error}") from None

        return self._write_tensors(shapes, decode)

    def _read_current(self, name: str, dtype: str, files: MappedFiles) -> RawBits:
        """Returns the current version of the tensor that a trainer calls `name`, joined from the checkpoint's parts."""
        target = self._targets[name]
        parts = [self._current_tensors.get(part_name) for part_name in target.parts]
        if not all(part and part.dtype == dtype for part in parts):
            raise RefusedError(f"the fleet has no {name} of type {dtype} to apply a delta to")
        return target.join([files.raw_bits(part) for part in parts if part])

    def _add_piece(self, name: str, start: tuple[int, ...], header: TensorHeader) -> _Pieces | None:
        """Records a piece of a tensor. Returns all the tensor's pieces once they have enough elements, or else None."""
        with self._lock:
            pieces = self._pieces[name]
            pieces[start] = header
            num_elements = sum(math.prod(piece.shape) for piece in pieces.values())
            if num_elements < math.prod(self._targets[name].shape):
                return None
            return self._pieces.pop(name)

    def _write_assembled(self, pieces_by_name: Mapping[str, _Pieces], files: MappedFiles) -> dict[str, TensorHeader]:
        """Puts tensors together from their pieces, writes them to a new file, and returns their headers."""
        shapes = {}
        for name, pieces in pieces_by_name.items():
            first_piece = next(iter(pieces.values()))
            shapes[name] = (first_piece.dtype, self._targets[name].shape)
        return self._write_tensors(shapes, lambda name: _assemble(name, *shapes[name], pieces_by_name[name], files))

    def _split_into_checkpoint_tensors(
        self, name: str, header: TensorHeader, files: MappedFiles
    ) -> Iterable[tuple[str, TensorHeader]]:
        """Yields the checkpoint's tensors that a trainer's tensor consists of, such as one for each stacked expert.

        A tied LM head keeps its name for now, so that `seal` can compare it with the embedding. So do the rows of
        a fused tensor, which `seal` joins.
        """
        part_names = self._targets[name].parts
        if self._targets[name].is_transposed:
            yield from self._write_transposed_parts(part_names, header, files).items()
            return
        if len(part_names) == 1:
            keeps_name = name == LM_HEAD_WEIGHT or self._targets[name].rows
            yield (name if keeps_name else part_names[0]), header
            return
        offset = header.offset
        for part_name in part_names:
            part = TensorHeader(header.file, header.dtype, self.model_config.headers[part_name].shape, offset)
            offset += part.nbytes
            yield part_name, _with_checksum(part, files)

    def _write_transposed_parts(
        self, part_names: tuple[str, ...], header: TensorHeader, files: MappedFiles
    ) -> dict[str, TensorHeader]:
        """Writes a stack [experts, inputs, outputs] to a new file as the experts' own matrices, [outputs, inputs]."""
        parts_per_expert = len(part_names) // header.shape[0]
        views = (part for matrix in files.raw_bits(header) for part in np.split(matrix.T, parts_per_expert))
        parts = dict(zip(part_names, views, strict=True))
        shapes = {name: (header.dtype, part.shape) for name, part in parts.items()}
        return self._write_tensors(shapes, lambda name: np.ascontiguousarray(parts[name]))

    def _compact(self, tensors: TensorHeaders) -> dict[str, TensorHeader]:
        """Copies tensors out of mostly outdated files, so that those can be removed, and returns their new headers.

        It does nothing unless over half of the bytes in the version's files on this node are outdated.
        """
        local_files = {file for file in {header.file for header in tensors.values()} if file.exists()}
        tensors = {name: header for name, header in tensors.items() if header.file in local_files}
        live_bytes = Counter[Path]()
        for header in tensors.values():
            live_bytes[header.file] += header.nbytes
        file_bytes = {file: file.stat().st_size for file in live_bytes}
        if sum(file_bytes.values()) <= 2 * live_bytes.total():
            return {}
        shapes = {
            name: (header.dtype, header.shape)
            for name, header in tensors.items()
            if 2 * live_bytes[header.file] < file_bytes[header.file]
        }
        files = self._open_files()
        moved = self._write_tensors(shapes, lambda name: files.raw_bits(tensors[name]))
        return dict(self._with_layout_tensors_apart(moved, files))

    def _write_tensors(self, shapes: TensorShapes, get_bits: Callable[[str], RawBits]) -> dict[str, TensorHeader]:
        """Writes tensors to a new file, with only one in memory at a time, and returns their headers."""
        if not shapes:
            return {}
        path = self.new_path()
        file_header = encode_header(shapes)
        headers = {}
        with create_file(path, len(file_header) + total_data_bytes(shapes)) as file:
            file.write(file_header)
            for name, (dtype, shape) in shapes.items():
                bits = get_bits(name)
                headers[name] = TensorHeader(path, dtype, shape, file.tell(), compute_checksum(bits))
                file.write(bits.data)
        return headers


def _with_checksum(header: TensorHeader, files: MappedFiles) -> TensorHeader:
    return replace(header, checksum=compute_checksum(files.raw_bits(header)))


def _hash_weights(tensors: TensorHeaders) -> str:
    """Returns the hash of a version's content. KV page keys depend on it, so what is hashed must never change."""
    listing = sorted((name, header.dtype, header.shape, header.checksum) for name, header in tensors.items())
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def _read_tensor_metadata(file_metadata: dict[str, str], origin: str) -> dict[str, BucketTensorMetadata]:
    """Returns what Shoal's client has noted about a file's tensors. Files from other trainers have no such notes."""
    if BUCKET_METADATA_KEY not in file_metadata:
        return {}
    try:
        return msgspec.json.decode(file_metadata[BUCKET_METADATA_KEY], type=BucketMetadata).tensors
    except msgspec.MsgspecError as error:
        raise RefusedError(f"the notes of {origin} cannot be read: {error}") from None


def _scan_tensor(bits: RawBits, dtype: str) -> tuple[str, float]:
    """Returns a tensor's checksum, and its largest magnitude, which is NaN if any element is."""
    flat = bits.ravel()
    digest = xxhash.xxh3_128()
    sign_bit = 1 << (8 * bits.itemsize - 1)
    max_magnitude_bits = 0
    for start in range(0, len(flat), _SCAN_CHUNK_ELEMENTS):
        chunk = flat[start : start + _SCAN_CHUNK_ELEMENTS]
        digest.update(chunk.data)
        # Floats of one sign are ordered as their bits are. The unsigned maximum is thus the negative element of largest
        # magnitude, and the signed maximum is the largest positive one.
        negative_bits = int(chunk.max()) - sign_bit
        positive_bits = int(chunk.view(f"<i{bits.itemsize}").max())
        max_magnitude_bits = max(max_magnitude_bits, negative_bits, positive_bits)
    max_magnitude = as_floats(np.array([max_magnitude_bits], bits.dtype), dtype)[0]
    return digest.hexdigest(), float(max_magnitude)


def _assemble(name: str, dtype: str, shape: tuple[int, ...], pieces: _Pieces, files: MappedFiles) -> RawBits:
    """Returns a tensor made from its pieces. They have enough elements, so they cover it unless some overlap."""
    if any(piece.dtype != dtype for piece in pieces.values()):
        raise RefusedError(f"the pieces of {name} differ in type")
    starts = np.array(list(pieces))  # [pieces, dimensions]
    ends = np.array([np.add(start, piece.shape) for start, piece in pieces.items()])
    for i in range(len(pieces)):
        overlaps_earlier = (starts[:i] < ends[i]) & (starts[i] < ends[:i])  # [earlier pieces, dimensions]
        if overlaps_earlier.all(axis=1).any():
            raise RefusedError(f"some pieces of {name} overlap")
    whole = np.empty(shape, f"<u{ITEM_BYTES[dtype]}")
    for start, piece in pieces.items():
        whole[_piece_slices(start, piece.shape)] = files.raw_bits(piece)
    return whole


def _piece_fits(start: tuple[int, ...], piece_shape: tuple[int, ...], tensor_shape: tuple[int, ...]) -> bool:
    """Returns whether a piece that begins at index `start` is not empty and lies within the tensor."""
    if not len(start) == len(piece_shape) == len(tensor_shape):
        return False
    dimensions = zip(start, piece_shape, tensor_shape, strict=True)
    return all(size > 0 and first + size <= limit for first, size, limit in dimensions)


def _piece_slices(start: tuple[int, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Returns the index of a piece within its tensor. An empty `start` selects the whole tensor."""
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=False))
