"""The table of devices: ours, and those that other packages add. Importing it does not load torch."""

import importlib.metadata
import importlib.util
import logging
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError

if TYPE_CHECKING:
    from shoal.kernels.backend import Backend, ModelTraits

ENTRY_POINT_GROUP = "shoal.devices"

BackendFactory = Callable[[EngineConfig, "ModelTraits"], "Backend"]


@dataclass(frozen=True)
class Device:
    open: BackendFactory
    ray_resource: str | None = None  # a replica reserves one of these; None if the model lives in host memory


def _imported_on_use(name: str) -> BackendFactory:
    return lambda config, model: pkgutil.resolve_name(name)(config, model)


_OWN = {
    "cpu": Device(_imported_on_use("shoal.kernels.cpu.backend:open_cpu")),
    "cuda": Device(_imported_on_use("shoal.kernels.cuda.device:open_cuda"), "GPU"),
}


def find_device(name: str) -> Device:
    if name in _OWN:
        return _OWN[name]
    plugins = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        raise StartupError(f"there is no device {name!r}; choose from: {', '.join([*_OWN, *sorted(plugins.names)])}")
    try:
        device = plugins[name].load()
    except Exception as error:  # another package's code, which may need a driver that is missing
        raise StartupError(f"the plug-in for device {name!r} does not load: {error!r}") from None
    if not isinstance(device, Device):
        raise StartupError(f"the entry point {plugins[name].value} of device {name!r} is no shoal.Device")
    return device


def resolve_device_name(config: EngineConfig, has_gpu: bool) -> str:
    """Settles `auto`."""
    if config.device != "auto":
        return config.device
    if not has_gpu:
        return "cpu"
    if importlib.metadata.version("torch").endswith("+cpu") or not importlib.util.find_spec("triton"):
        logging.getLogger("shoal").warning(
            "shoal: warning: using the CPU, since a GPU needs Triton and a CUDA build of torch"
        )
        return "cpu"
    return "cuda"


def open_device(
    config: EngineConfig,
    checkpoint_dtype: str,
    head_size: int,
    causal: bool = True,
    extras: frozenset[str] = frozenset(),
    draft_head_size: int = 0,
) -> "Backend":
    import torch

    from shoal.kernels.backend import ModelTraits

    name = resolve_device_name(config, config.device == "auto" and torch.cuda.is_available())
    for flag, owner in config.device_flags().items():
        if owner != name:
            raise StartupError(f"{flag} is for --device {owner}, and this is {name}")
    known = checkpoint_dtype if checkpoint_dtype in ("float16", "float32") else "bfloat16"
    dtype = getattr(torch, known if config.dtype == "auto" else config.dtype)
    ops = find_device(name).open(config, ModelTraits(dtype, head_size, causal, extras, draft_head_size))
    if lacking := extras - ops.extras:
        raise StartupError(f"this model has {' and '.join(sorted(lacking))}, which device {name!r} lacks")
    if not (causal or ops.encodes):
        raise StartupError(f"device {name!r} has only causal attention, and this model is an encoder")
    if config.deterministic and not ops.invariant:
        raise StartupError(f"--deterministic needs batch-invariant kernels, which device {name!r} does not have")
    return ops
