"""The program that writes files of `torch.save` as safetensors. Its arguments are pairs of a source and a target.

torch's restricted reader, `weights_only`, takes tensors and runs no code from the file.
"""

import os
import sys
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from shoal.configs import private_files
from shoal.configs.errors import StartupError
from shoal.models.loading.headers import encode_header
from shoal.models.loading.normalization import normalize_tensors

_DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
}


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Returns a file's tensors, which are mapped unless it has the format from before torch 1.6."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # the reader raises whatever a damaged pickle leads it to
        content = None
    if not isinstance(content, dict) or not all(isinstance(name, str) for name in content):
        raise StartupError(f"{path} is torn, or holds more than tensors")
    tensors = normalize_tensors(content)
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise StartupError(f"{path} holds more than tensors, such as {name!r}; save the model's state_dict alone")
        if tensor.dtype not in _DTYPE_NAMES:
            raise StartupError(f"{name} in {path} has type {tensor.dtype}, which is not supported")
    return tensors


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Writes a safetensors file, with at most one tensor copied at a time. The file appears only once it is whole."""
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # so that every tensor is aligned
    shapes = {name: (_DTYPE_NAMES[tensors[name].dtype], tuple(tensors[name].shape)) for name in names}
    partial = path.with_suffix(".partial")
    try:
        with private_files.open_file(partial) as file:
            file.write(encode_header(shapes))
            for name in names:
                file.write(tensors[name].detach().contiguous().view(-1).view(torch.uint8).numpy().data)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(path)
    except OSError as error:
        private_files.remove_quietly(partial)
        raise StartupError(f"cannot write the model's safetensors in {path.parent}: {error.strerror}") from None


if __name__ == "__main__":
    try:
        for source, target in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
            write_tensors(read_tensors(Path(source)), Path(target))
    except StartupError as error:
        sys.exit(str(error))
