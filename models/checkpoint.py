"""Reading weights, or just a rank's slices of them, from safetensors files, and hashing them on the way."""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.configs.engine import StartupError
from shoal.models.headers import FLOAT_TYPES, Header, Mapped


@dataclass(frozen=True)
class Cut:
    """The part of one dimension that is wanted."""

    size: int
    own: range
    order: tuple[int, ...] = field(default=(), repr=False)  # if any: each run of that many is taken in this order
    picks: tuple[int, ...] = field(default=(), repr=False)  # if any: only these are taken, of the whole

    def __len__(self) -> int:
        return len(self.picks or self.own)

    @classmethod
    def of(cls, size: int, picks: Iterable[int]) -> "Cut":
        return cls(size, range(size), picks=tuple(picks))

    @classmethod
    def whole(cls, size: int) -> "Cut":
        return cls(size, range(size))


class Checkpoint:
    def __init__(self, headers: dict[str, Header], hashing: bool = False) -> None:
        self.headers, self.files, self._hashing = headers, Mapped(), hashing
        self._digests: dict[str, str] = {}  # the tensor that each is a slice of

    def read(self, name: str, *cuts: Cut) -> Tensor:
        header, shape = self.headers.get(name), tuple(cut.size for cut in cuts)
        if header is None:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        if header.shape != shape:
            raise StartupError(f"{name} has shape {list(header.shape)}, but config.json implies {list(shape)}")
        bits = np.ascontiguousarray(self.files.bits(header)[tuple(slice(c.own.start, c.own.stop) for c in cuts)])
        for axis, cut in enumerate(cuts):
            if cut.order:
                bits = bits.take(np.arange(len(cut.own)).reshape(-1, len(cut.order))[:, cut.order].flatten(), axis)
            if cut.picks:
                bits = bits.take(cut.picks, axis)
        tensor = torch.from_numpy(bits).view(getattr(torch, FLOAT_TYPES[header.dtype]))
        if self._hashing:
            digest = hashlib.sha256(f"{name}\0{tensor.dtype}\0{cuts}\0".encode())
            digest.update(bits.data)
            self._digests[digest.hexdigest()] = name
        return tensor

    def content_hash(self, gather: Callable[[Any], list[Any]], spare: tuple[str, ...] = ()) -> bytes:
        """Of the weights that all the ranks have read, whatever files they came in and whichever rank read each
        slice. For after loading: a tensor that none has read means that the model is not the one described,
        unless its name begins with one of `spare`."""
        digests = {digest: name for own in gather(self._digests) for digest, name in own.items()}
        if unused := sorted(n for n in self.headers.keys() - digests.values() if not n.startswith(spare)):
            raise StartupError(f"the checkpoint has {len(unused)} tensors that the model lacks, such as {unused[0]}")
        return hashlib.sha256("".join(sorted(digests)).encode()).digest()


def hash_tensors(headers: dict[str, Header], rank: int, ranks: int, gather: Callable[[Any], list[Any]]) -> bytes:
    """Unlike `content_hash`, it is the same in every layout. It costs another reading, which the ranks share."""
    digests = []
    for name in sorted(headers)[rank::ranks]:
        digests.append(digest := hashlib.sha256(f"{name}\0{headers[name].dtype}\0".encode()))
        digest.update(Mapped().bits(headers[name]).data)
    return hashlib.sha256("".join(sorted(itertools.chain(*gather([d.hexdigest() for d in digests])))).encode()).digest()
