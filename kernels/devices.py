"""From settings to a backend."""

from collections.abc import Callable

from shoal.configs.engine import EngineConfig, StartupError
from shoal.kernels.backend import Backend
from shoal.kernels.cpu.backend import open_cpu

# Each takes the settings and the name of the checkpoint's own dtype.
DEVICES: dict[str, Callable[[EngineConfig, str], Backend]] = {"cpu": open_cpu}


def open_device(config: EngineConfig, checkpoint_dtype: str) -> Backend:
    name = "cpu" if config.device == "auto" else config.device
    if name not in DEVICES:
        raise StartupError(f"there is no device {name!r}; choose from: {', '.join(DEVICES)}")
    return DEVICES[name](config, checkpoint_dtype)
