"""Shoal: an LLM serving fleet on Ray. Importing it loads neither Ray nor torch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.cluster.builder import build_app
    from shoal.configs.engine import StartupError
    from shoal.kernels.devices import Device
    from shoal.kernels.reference.backend import ReferenceBackend
    from shoal.ops.offline import LLM, Completion

__all__ = ["LLM", "Completion", "Device", "ReferenceBackend", "StartupError", "build_app"]

_HOMES = {
    "LLM": "ops.offline",
    "Completion": "ops.offline",
    "StartupError": "configs.engine",
    "build_app": "cluster.builder",
    "Device": "kernels.devices",
    "ReferenceBackend": "kernels.reference.backend",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shoal.{_HOMES[name]}"), name)
