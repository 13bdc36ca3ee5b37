"""Reading weights from one or more safetensors files, and hashing them on the way."""

import hashlib
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from shoal.configs.engine import StartupError
from shoal.models.headers import read_headers


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.headers = read_headers(folder)
        self._digests: dict[str, bytes] = {}

    def read(self, name: str, *shape: int) -> Tensor:
        header = self.headers.get(name)
        if header is None:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        if header.shape != shape:
            raise StartupError(f"{name} has shape {list(header.shape)}, but config.json implies {list(shape)}")
        with safe_open(header.file, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        digest = hashlib.sha256(f"{name}\0{tensor.dtype}\0{shape}\0".encode())
        digest.update(tensor.view(torch.uint8).numpy().data)
        self._digests[name] = digest.digest()
        return tensor

    def content_hash(self) -> bytes:
        """Of the weights, whatever files they came in. For after loading: a tensor that was never
        read means that the model is not the one described."""
        if unused := sorted(self.headers.keys() - self._digests.keys()):
            raise StartupError(f"the checkpoint has {len(unused)} tensors that the model lacks, such as {unused[0]}")
        return hashlib.sha256(b"".join(self._digests[name] for name in sorted(self._digests))).digest()
