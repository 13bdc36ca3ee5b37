"""The headers of a checkpoint's files, which are enough to find a missing or torn one."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from shoal.configs.engine import StartupError
from shoal.models.hub import weight_files

_FLOAT_TYPES = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class Header:
    file: Path
    shape: tuple[int, ...]


def read_headers(folder: Path) -> dict[str, Header]:
    headers = {}
    for path in weight_files(folder):
        if not path.exists():
            raise StartupError(f"{folder} has no {path.name}; weights are read from safetensors only")
        try:
            with safe_open(path, "numpy") as file:
                views = {name: file.get_slice(name) for name in file.offset_keys()}
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is torn or is no safetensors file ({error}); fetch it again") from None
        for name, view in views.items():
            if name.endswith(".inv_freq"):  # old checkpoints saved this derived table
                continue
            if view.get_dtype() not in _FLOAT_TYPES:
                raise StartupError(f"{name} in {path} has type {view.get_dtype()}, which is not supported")
            headers[name] = Header(path, tuple(view.get_shape()))
    return headers
