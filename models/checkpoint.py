"""Reading weights, or just a rank's slices of them, from safetensors files, and hashing them on the way."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from shoal.configs.engine import StartupError
from shoal.models.headers import read_headers


@dataclass(frozen=True)
class Cut:
    """The part of one dimension that is wanted."""

    size: int
    own: range

    @classmethod
    def whole(cls, size: int) -> "Cut":
        return cls(size, range(size))


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.headers = read_headers(folder)
        self._digests: dict[tuple[str, str], bytes] = {}

    def read(self, name: str, *cuts: Cut) -> Tensor:
        header, shape = self.headers.get(name), tuple(cut.size for cut in cuts)
        if header is None:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        if header.shape != shape:
            raise StartupError(f"{name} has shape {list(header.shape)}, but config.json implies {list(shape)}")
        with safe_open(header.file, "pt") as file:
            tensor: Tensor = file.get_slice(name)[tuple(slice(c.own.start, c.own.stop) for c in cuts)].contiguous()
        digest = hashlib.sha256(f"{name}\0{tensor.dtype}\0{cuts}\0".encode())
        digest.update(tensor.view(torch.uint8).numpy().data)
        self._digests[name, str(cuts)] = digest.digest()
        return tensor

    def content_hash(self, gather: Callable[[Any], list[Any]]) -> bytes:
        """Of the weights that all the ranks have read, whatever files they came in. For after loading: a
        tensor that none has read means that the model is not the one described."""
        own = hashlib.sha256(b"".join(digest for _, digest in sorted(self._digests.items()))).hexdigest()
        digests, names = zip(*gather([own, list({name for name, _ in self._digests})]), strict=True)
        if unused := sorted(set(self.headers).difference(*names)):
            raise StartupError(f"the checkpoint has {len(unused)} tensors that the model lacks, such as {unused[0]}")
        return hashlib.sha256("".join(digests).encode()).digest()
