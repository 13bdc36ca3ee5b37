"""Reading weights, or just a rank's slices of them, from safetensors files, and hashing them on the way."""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.models.headers import FLOAT_TYPES, Header, Mapped
from shoal.models.key_format import describe, describe_record
from shoal.models.quantized.packed import Codes, Packed


@dataclass(frozen=True)
class Cut:
    """The part of one dimension that is wanted."""

    size: int
    own: range
    order: tuple[int, ...] = ()  # if any: each run of that many is taken in this order
    picks: tuple[int, ...] = ()  # if any: only these are taken, of the whole

    def __len__(self) -> int:
        return len(self.picks or self.own)

    @classmethod
    def of(cls, size: int, picks: Iterable[int]) -> "Cut":
        return cls(size, range(size), picks=tuple(picks))

    @classmethod
    def whole(cls, size: int) -> "Cut":
        return cls(size, range(size))

    def choose(self, own: np.ndarray, axis: int = 0) -> np.ndarray:
        """Its order and picks, from an array that has been cut to `own`."""
        if self.order:
            own = own.take(np.arange(len(self.own)).reshape(-1, len(self.order))[:, self.order].flatten(), axis)
        return own.take(self.picks, axis) if self.picks else own


@describe.register
def _(part: Cut) -> str:
    """The order and the picks are left out, since the bytes that were read are hashed too."""
    return describe_record("Cut", size=part.size, own=part.own)


class Checkpoint:
    def __init__(self, headers: dict[str, Header], hashing: bool = False, files: Mapped | None = None) -> None:
        self.headers, self.files, self._hashing = headers, files or Mapped(), hashing
        self._digests: dict[str, str] = {}  # the tensor that each is a slice of

    def read(self, name: str, *cuts: Cut) -> Tensor:
        if isinstance(header := self._find(name, cuts), Packed):
            matrix = torch.from_numpy(self.read_codes(name, *cuts).floats())
            return (matrix.T if header.flipped else matrix).reshape(*map(len, cuts))
        bits = np.ascontiguousarray(self.files.bits(header)[tuple(slice(c.own.start, c.own.stop) for c in cuts)])
        for axis, cut in enumerate(cuts):
            bits = cut.choose(bits, axis)
        tensor = torch.from_numpy(bits).view(getattr(torch, FLOAT_TYPES[header.dtype]))
        self._note(name, f"{tensor.dtype}\0{describe(cuts)}", [bits])
        return tensor

    def read_codes(self, name: str, *cuts: Cut) -> Codes:
        """Of a quantized matrix, or of one in a stack."""
        header = self._find(name, cuts)
        assert isinstance(header, Packed)
        outputs, inputs = cuts[-2:][:: -1 if header.flipped else 1]
        whole = header.unpack(self.files, tuple(cut.own.start for cut in cuts[:-2]))
        codes = whole.part(outputs.choose(np.array(outputs.own)), slice(inputs.own.start, inputs.own.stop))
        self._note(name, f"{codes.kind}\0{describe(cuts)}", codes[1:])
        return codes

    def _find(self, name: str, cuts: tuple[Cut, ...]) -> Header:
        header, shape = self.headers.get(name), tuple(cut.size for cut in cuts)
        if header is None:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        if header.shape != shape:
            raise StartupError(f"{name} has shape {list(header.shape)}, but config.json implies {list(shape)}")
        return header

    def _note(self, name: str, described: str, arrays: Iterable[np.ndarray]) -> None:
        if self._hashing:
            digest = hashlib.sha256(f"{name}\0{described}\0".encode())
            for array in arrays:
                digest.update(np.ascontiguousarray(array).data)
            self._digests[digest.hexdigest()] = name

    def content_hash(self, gather: Callable[[Any], list[Any]], spare: tuple[str, ...] = ()) -> bytes:
        """Of the weights that all the ranks have read, whatever files they came in and whichever rank read each
        slice. For after loading: a tensor that none has read means that the model is not the one described,
        unless its name begins with one of `spare`."""
        digests = {digest: name for own in gather(self._digests) for digest, name in own.items()}
        unread = self.headers.keys() - digests.values()
        if unused := sorted(name for name in unread if not (name.startswith(spare) or self.headers[name].optional)):
            raise StartupError(f"the checkpoint has {len(unused)} tensors that the model lacks, such as {unused[0]}")
        return hashlib.sha256("".join(sorted(digests)).encode()).digest()


def _arrays(header: Header) -> Iterable[np.ndarray]:
    if not isinstance(header, Packed):
        return [Mapped().bits(header)]
    return (own for place in np.ndindex(header.shape[:-2]) for own in header.unpack(Mapped(), place)[1:])


def hash_tensors(headers: dict[str, Header], rank: int, ranks: int, gather: Callable[[Any], list[Any]]) -> bytes:
    """Unlike `content_hash`, it is the same in every layout. It costs another reading, which the ranks share."""
    digests = []
    for name in sorted(headers)[rank::ranks]:
        digests.append(digest := hashlib.sha256(f"{name}\0{headers[name].dtype}\0".encode()))
        for array in _arrays(headers[name]):
            digest.update(np.ascontiguousarray(array).data)
    return hashlib.sha256("".join(sorted(itertools.chain(*gather([d.hexdigest() for d in digests])))).encode()).digest()
