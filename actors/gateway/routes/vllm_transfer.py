"""vLLM's weight transfer backends, each of which brings a trainer's tensors into the open update in its own way."""

import functools
import math
from typing import Any, Protocol

from shoal.actors.gateway.fleet import FleetView, ServedModel, controller_result
from shoal.actors.gateway.routes.weights import WeightRoutes
from shoal.actors.weights.handles.formats import PACKED_IPC_REFUSAL, read_vllm_handles
from shoal.api.errors import ApiError
from shoal.api.protocol.training import UpdateOptions
from shoal.api.protocol.vllm_training import UNKNOWN_PACKING, VLLM_GROUP, VllmBroadcastBody, VllmGroupBody, VllmIpcBody
from shoal.api.serialization.validation import validate_body
from shoal.models.config import dtype_itemsize

Json = dict[str, Any]


class WeightTransferBackend(Protocol):
    """Carries out the two calls whose fields differ by backend. Each raises ApiError for a refusal or a failure."""

    async def init(self, model: ServedModel, init_info: Json) -> None:
        """Prepares for a trainer's updates."""

    async def update(self, model: ServedModel, update_info: Json) -> None:
        """Stages the tensors that a call brings."""


def backend_of_init(init_info: Json) -> str:
    """Returns the backend that an `init_info` is for. vLLM's calls do not name it."""
    return "ipc" if init_info.keys() <= {"packed", "packed_buffer_size_bytes"} else "nccl"


def backend_of_update(update_info: Json) -> str:
    """Returns the backend that an `update_info` is for."""
    return "ipc" if any(key.startswith("ipc_handle") for key in update_info) or "last" in update_info else "nccl"


def group_backend(model: ServedModel) -> str:
    """Returns the `backend` of a model's stateless group, which decides whether the fleet's member gets a GPU."""
    return "nccl" if model.router.settings.device == "cuda" else "gloo"


class NcclTransferBackend:
    """Has the fleet join the trainer's stateless group, and receive its broadcasts."""

    def __init__(self, fleet: FleetView, trainer_vllm_version: str | None) -> None:
        self._controller = fleet.controller
        self._trainer_vllm_version = trainer_vllm_version

    async def init(self, model: ServedModel, init_info: Json) -> None:
        defaults = {"vllm_version": self._trainer_vllm_version}
        body = validate_body(
            VllmGroupBody, defaults | init_info | {"group_name": VLLM_GROUP, "backend": group_backend(model)}
        )
        # The first update would be refused, and NCCL would then leave the trainer waiting for ever. A trainer that
        # waits for this call times out, but may not show the reply, so the operator is told too.
        if body.packed and body.packs_in_chunks is None and _weight_bytes(model) > body.packed_buffer_size_bytes:
            await controller_result(self._controller.emit_event.remote(f"{model.name}: {UNKNOWN_PACKING}"))
            raise ApiError(UNKNOWN_PACKING)
        await controller_result(self._controller.open_update_group.remote(model.name, body), timeout_seconds=None)

    async def update(self, model: ServedModel, update_info: Json) -> None:
        body = validate_body(VllmBroadcastBody, update_info | {"group_name": VLLM_GROUP})
        await controller_result(self._controller.update_from_broadcast.remote(model.name, body), timeout_seconds=None)


class IpcTransferBackend:
    """Has the fleet read the tensors from the trainer's GPUs, by their handles."""

    def __init__(self, weight_routes: WeightRoutes) -> None:
        self._weight_routes = weight_routes

    async def init(self, model: ServedModel, init_info: Json) -> None:
        if init_info.get("packed"):
            raise ApiError(PACKED_IPC_REFUSAL)

    async def update(self, model: ServedModel, update_info: Json) -> None:
        body = validate_body(VllmIpcBody, update_info)
        read = functools.partial(read_vllm_handles, body.names, body.ipc_handles_pickled)
        await self._weight_routes.stage_handles(UpdateOptions(model=model.name), read)


def _weight_bytes(model: ServedModel) -> int:
    model_config = model.frontend.model_config
    num_params = sum(math.prod(header.shape) for header in model_config.headers.values())
    return num_params * dtype_itemsize(model.router.settings, model_config.spec)
