"""Shoal: an LLM serving fleet on Ray. Importing it loads neither Ray nor torch."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.client.async_client import AsyncClient
    from shoal.client.http_client import ClientError
    from shoal.client.rollouts import Rollout
    from shoal.client.sync_client import Client, WeightUpdate
    from shoal.cluster.builder import build_app
    from shoal.configs.errors import StartupError
    from shoal.kernels.devices import Device
    from shoal.kernels.reference.backend import ReferenceBackend
    from shoal.ops.colocation import ColocatedFleet, colocate
    from shoal.ops.offline import LLM, Completion

__all__ = [
    "LLM",
    "AsyncClient",
    "Client",
    "ClientError",
    "ColocatedFleet",
    "Completion",
    "Device",
    "ReferenceBackend",
    "Rollout",
    "StartupError",
    "WeightUpdate",
    "build_app",
    "colocate",
]

_MODULE_BY_EXPORT = {
    "Client": "client.sync_client",
    "AsyncClient": "client.async_client",
    "ClientError": "client.http_client",
    "Rollout": "client.rollouts",
    "WeightUpdate": "client.sync_client",
    "LLM": "ops.offline",
    "Completion": "ops.offline",
    "StartupError": "configs.errors",
    "build_app": "cluster.builder",
    "colocate": "ops.colocation",
    "ColocatedFleet": "ops.colocation",
    "Device": "kernels.devices",
    "ReferenceBackend": "kernels.reference.backend",
}


def __getattr__(name: str) -> object:
    """Imports an exported name's module when the name is first used."""
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    layer = _MODULE_BY_EXPORT[name].partition(".")[0]
    if not importlib.util.find_spec(f"shoal.{layer}"):
        raise ImportError(f"shoal.{name} needs the full package, and only the client is installed")
    return getattr(importlib.import_module(f"shoal.{_MODULE_BY_EXPORT[name]}"), name)
