"""Finds and opens the device that `--device` names, built in or from a plug-in. Importing this does not load torch."""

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
    """A kind of device that Shoal can run on. A plug-in's entry point names one of these."""

    open: BackendFactory  # creates a rank's backend
    ray_resource: str | None = None  # each rank reserves one of these; None if the model lives in host memory


def _imported_on_use(name: str) -> BackendFactory:
    """Returns a factory that imports the function `name` only when called, since a backend's module loads torch."""
    return lambda config, model: pkgutil.resolve_name(name)(config, model)


_BUILTIN_DEVICES = {
    "cpu": Device(_imported_on_use("shoal.kernels.cpu.backend:open_cpu")),
    "cuda": Device(_imported_on_use("shoal.kernels.cuda.device:open_cuda"), "GPU"),
}


def find_device(name: str) -> Device:
    """Returns the built-in or plug-in device with this name, or raises `StartupError`."""
    if name in _BUILTIN_DEVICES:
        return _BUILTIN_DEVICES[name]
    plugins = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        choices = ", ".join([*_BUILTIN_DEVICES, *sorted(plugins.names)])
        raise StartupError(f"there is no device {name!r}; choose from: {choices}")
    try:
        device = plugins[name].load()
    except Exception as error:  # another package's code, which may need a driver that is missing
        raise StartupError(f"the plug-in for device {name!r} does not load: {error!r}") from None
    if not isinstance(device, Device):
        raise StartupError(f"the entry point {plugins[name].value} of device {name!r} is no shoal.Device")
    return device


def resolve_device_name(config: EngineConfig, has_gpu: bool) -> str:
    """Returns the name of the device to use. `auto` means CUDA if there is a GPU and the packages to drive it."""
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
    """Creates the backend for a model, and raises `StartupError` if it lacks something that the model or a flag needs.

    `extras` is the optional features that the model needs. The other arguments are as in `ModelTraits`.
    """
    import torch

    from shoal.kernels.backend import ModelTraits

    name = resolve_device_name(config, config.device == "auto" and torch.cuda.is_available())
    for flag, flag_device in config.device_flags().items():
        if flag_device != name:
            raise StartupError(f"{flag} is for --device {flag_device}, and this is {name}")
    dtype_name: str = config.dtype
    if dtype_name == "auto":
        dtype_name = checkpoint_dtype if checkpoint_dtype in ("float16", "float32") else "bfloat16"
    traits = ModelTraits(getattr(torch, dtype_name), head_size, causal, extras, draft_head_size)
    backend = find_device(name).open(config, traits)
    if missing := extras.difference(backend.extras):
        raise StartupError(
            f"this model has {' and '.join(sorted(missing))}, which device {name!r} lacks; "
            "a plug-in lists the features that it supports in its backend's `extras`"
        )
    if not (causal or backend.encodes):
        raise StartupError(
            f"device {name!r} has only causal attention, and this model is an encoder; "
            'a plug-in that supports encoders lists "encoders" in its backend\'s `extras`'
        )
    if config.deterministic and not backend.invariant:
        raise StartupError(f"--deterministic needs batch-invariant kernels, which device {name!r} does not have")
    return backend
