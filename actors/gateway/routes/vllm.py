"""vLLM's routes for trainers, with those that SkyRL and prime-rl add. They use the same transactions as SGLang's.

To a trainer the fleet is one server with one GPU, so that the size of its group never has to change.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, get_args

from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import FleetView, ServedModel, wait_for_controller
from shoal.actors.gateway.routes.vllm_transfer import (
    WeightTransferBackend,
    backend_of_init,
    backend_of_update,
    group_backend,
)
from shoal.actors.gateway.server.http import BodyReader, RouteHandler, json_response
from shoal.api.errors import ApiError, quote_for_error
from shoal.api.protocol import vllm_training as bodies
from shoal.api.protocol.openai import ModelScopedBody
from shoal.api.protocol.training import BeginUpdateBody, FleetPauseMode, UpdateFromDiskBody, UpdateOptions
from shoal.api.serialization.validation import validate_body
from shoal.engine.request import MemoryTag
from shoal.models.config import resolve_dtype

Json = dict[str, Any]
# Carries out a call, given its model and its fields, and returns the reply.
VllmOperation = Callable[[ServedModel, Json], Awaitable[Json]]

_ANY_LORA_RANK = 1 << 16  # trainers compare their adapter's rank with the server's limit, and the fleet has none
_SLEEP_TAGS: tuple[MemoryTag, ...] = ("weights", "kv_cache")


class VllmRoutes:
    """The operations behind vLLM's routes. Each public coroutine is a `VllmOperation`."""

    def __init__(
        self,
        fleet: FleetView,
        body_reader: BodyReader,
        backends: Mapping[str, WeightTransferBackend],
        allowed_folders: tuple[str, ...],
    ) -> None:
        self._fleet = fleet
        self._body_reader = body_reader
        self._backends = backends
        self._allowed_folders = allowed_folders
        self._controller = fleet.controller

    def make_handler(self, operation: VllmOperation) -> RouteHandler:
        """Returns the handler of a route, whose fields may be in its query or in its optional JSON body."""

        async def handle(request: Request) -> Response:
            query: Json = dict(request.query_params)
            if "tags" in query:
                query["tags"] = request.query_params.getlist("tags")
            try:
                fields = query | await self._body_reader.read(request, dict, optional=True)
            except ApiError as error:
                if operation in (self.update_weights, self.collective_rpc):
                    await self._drop_open_update(query.get("model"), error)
                raise
            scope = validate_body(ModelScopedBody, {"model": fields.get("model")})
            return json_response(await operation(self._fleet.get_model(scope.model), fields))

        return handle

    # What trainers ask about the server

    async def world_size(self, model: ServedModel, fields: Json) -> Json:
        return {"world_size": 1}

    async def weight_info(self, model: ServedModel, fields: Json) -> Json:
        return {"weight_version": model.pause_control.weight_version}

    async def is_paused(self, model: ServedModel, fields: Json) -> Json:
        return {"is_paused": _is_held(model)}

    async def is_sleeping(self, model: ServedModel, fields: Json) -> Json:
        return {"is_sleeping": _is_asleep(model)}

    async def server_info(self, model: ServedModel, fields: Json) -> Json:
        """Returns the parts of vLLM's config that TRL reads."""
        settings = model.router.settings
        model_config = model.frontend.model_config
        # TRL sends adapters as folders if the server takes them, and otherwise merges them into the weights.
        takes_adapters = settings.max_loras and self._allowed_folders
        lora_config = {"max_loras": settings.max_loras, "max_lora_rank": _ANY_LORA_RANK} if takes_adapters else None
        return {
            "vllm_config": {
                "model_config": {
                    "model": settings.model,
                    "dtype": f"torch.{resolve_dtype(settings, model_config.spec)}",
                    "max_model_len": model_config.max_model_len,
                    # TRL would send no weights to a quantized model, but the fleet quantizes them as they come.
                    "quantization": None,
                    "logprobs_mode": settings.logprobs_mode,
                    "return_sampling_mask": model.frontend.reports_processed_logprobs,
                },
                "parallel_config": {"data_parallel_size": 1, "tensor_parallel_size": 1, "world_size": 1},
                "lora_config": lora_config,
                "weight_transfer_config": {"backend": "nccl"},
            }
        }

    # Weight updates

    async def init_weight_transfer(self, model: ServedModel, fields: Json) -> Json:
        init_info = validate_body(bodies.InitWeightTransferBody, fields).init_info
        await self._backends[backend_of_init(init_info)].init(model, init_info)
        return {"message": "The fleet is ready for the trainer's weights."}

    async def shut_down_weight_transfer(self, model: ServedModel, fields: Json) -> Json:
        validate_body(ModelScopedBody, fields)
        try:
            await wait_for_controller(self._controller.close_update_group.remote(model.name, bodies.VLLM_GROUP))
        except ApiError as error:
            if error.status != 400:  # a refusal means only that the group has ended already
                raise
        return {"message": "The fleet has left the group."}

    async def start_update(self, model: ServedModel, fields: Json) -> Json:
        validate_body(bodies.StartWeightUpdateBody, fields)
        reply = await wait_for_controller(
            self._controller.begin_update.remote(model.name, BeginUpdateBody(shared_memory=None))
        )
        return {"message": reply["message"]}

    async def update_weights(self, model: ServedModel, fields: Json) -> Json:
        """Stages a call's tensors. If that fails for any reason, the open update cannot commit without them."""
        if "weight_dir" in fields:
            return await self._update_from_prime_rl(model, validate_body(bodies.PrimeRlUpdateBody, fields))
        try:
            given = validate_body(bodies.UpdateWeightsBody, fields).update_info
            update_info = given[0] if isinstance(given, list) else given
            await self._backends[backend_of_update(update_info)].update(model, update_info)
        except ApiError as error:
            await self._drop_open_update(model.name, error)
            raise
        return {"message": "The tensors are staged."}

    async def _drop_open_update(self, model_name: str | None, error: ApiError) -> None:
        """Keeps the open update from committing without the tensors of a call that was refused."""
        with contextlib.suppress(ApiError):
            name = self._fleet.get_model(model_name).name
            await wait_for_controller(self._controller.reject_bucket.remote(name, UpdateOptions(), str(error)))

    async def finish_update(self, model: ServedModel, fields: Json) -> Json:
        options = UpdateOptions(weight_version=validate_body(bodies.FinishWeightUpdateBody, fields).weight_version)
        reply = await wait_for_controller(self._controller.end_update.remote(model.name, options))
        return {"message": reply["message"], "weight_version": model.pause_control.weight_version}

    async def init_broadcaster(self, model: ServedModel, fields: Json) -> Json:
        """Has the fleet join a prime-rl trainer's group."""
        body = validate_body(bodies.InitBroadcasterBody, fields)
        group_fields = {
            "group_name": bodies.PRIME_RL_GROUP,
            "backend": group_backend(model),
            "master_address": body.host,
            "master_port": body.port,
            "rank_offset": body.rank_offset + 1,
            "world_size": body.inference_world_size + 1,
        }
        group = validate_body(bodies.PrimeRlGroupBody, group_fields)
        await wait_for_controller(self._controller.open_update_group.remote(model.name, group))
        return {"status": "ok"}

    async def _update_from_prime_rl(self, model: ServedModel, body: bodies.PrimeRlUpdateBody) -> Json:
        """Commits a whole model, from the trainer's group if it has one, and otherwise from its folder."""
        beginning = BeginUpdateBody(exclusive=True, shared_memory=None)
        begun = await wait_for_controller(self._controller.begin_update.remote(model.name, beginning))
        options = UpdateOptions(transaction=begun["transaction"])
        if bodies.PRIME_RL_GROUP in begun["groups"]:
            broadcast = bodies.PrimeRlBroadcastBody(
                transaction=options.transaction, group_name=bodies.PRIME_RL_GROUP, names=[], dtypes=[], shapes=[]
            )
            await wait_for_controller(self._controller.update_from_broadcast.remote(model.name, broadcast))
            await wait_for_controller(self._controller.end_update.remote(model.name, options))
        else:
            await wait_for_controller(self._controller.cancel_update.remote(model.name, options))
            from_disk = validate_body(UpdateFromDiskBody, {"model_path": body.weight_dir})
            await wait_for_controller(
                self._controller.update_from_disk.remote(model.name, from_disk, self._allowed_folders)
            )
        return {"status": "ok"}

    # Pausing, sleeping and the caches

    async def pause(self, model: ServedModel, fields: Json) -> Json:
        body = validate_body(bodies.VllmPauseBody, fields)
        await self._pause(model, body.mode, body.clear_cache)
        return {"status": "paused"}

    async def resume(self, model: ServedModel, fields: Json) -> Json:
        validate_body(ModelScopedBody, fields)
        await wait_for_controller(self._controller.continue_generation.remote(model.name))
        return {"status": "resumed"}

    async def sleep(self, model: ServedModel, fields: Json) -> Json:
        body = validate_body(bodies.SleepBody, fields)
        if body.level == 0 or body.mode == "wait":
            await self._pause(model, body.mode, clear_cache=False)
        if body.level:
            await wait_for_controller(self._controller.set_asleep.remote(model.name, _SLEEP_TAGS, True))
            if body.mode == "abort":
                await wait_for_controller(self._controller.abort_requests.remote(model.name, "all", ""))
        return {"status": "sleeping", "level": body.level}

    async def wake_up(self, model: ServedModel, fields: Json) -> Json:
        """Takes memory again. As in vLLM, any pause ends once the model is wholly awake."""
        body = validate_body(bodies.WakeUpBody, fields)
        await self._wake(model, body)
        if _is_held(model) and not _is_asleep(model):
            await wait_for_controller(self._controller.continue_generation.remote(model.name))
        return {"status": "sleeping" if _is_asleep(model) else "awake", "tags": body.tags or None}

    async def abort_requests(self, model: ServedModel, fields: Json) -> Json:
        request_ids = validate_body(bodies.AbortRequestsBody, fields).request_ids
        abort = self._controller.abort_requests
        calls = [abort.remote(model.name, "named", request_id) for request_id in request_ids]
        await asyncio.gather(*map(wait_for_controller, calls or [abort.remote(model.name, "all", "")]))
        return {"status": "aborted"}

    async def reset_prefix_cache(self, model: ServedModel, fields: Json) -> Json:
        """Empties the prefix cache. With `reset_running_requests`, those compute their KV again."""
        if validate_body(bodies.ResetPrefixCacheBody, fields).reset_running_requests and not _is_asleep(model):
            counts = await wait_for_controller(self._controller.count_requests.remote(model.name))
            if counts.num_started:
                was_paused = _is_held(model)
                await self._pause(model, "keep", clear_cache=True)
                if not was_paused:
                    await wait_for_controller(self._controller.continue_generation.remote(model.name))
                return {"success": True}
        await wait_for_controller(self._controller.flush_cache.remote(model.name))
        return {"success": True}

    async def reset_encoder_cache(self, model: ServedModel, fields: Json) -> Json:
        """Confirms what TRL wants after an update: no image's features are left from earlier weights."""
        validate_body(ModelScopedBody, fields)
        return {"message": "Each update has emptied the cache of image features."}

    async def _pause(self, model: ServedModel, mode: bodies.VllmPauseMode, clear_cache: bool) -> None:
        fleet_mode: FleetPauseMode = mode if mode != "keep" else "retract" if clear_cache else "in_place"
        await wait_for_controller(self._controller.pause_generation.remote(model.name, fleet_mode))
        if clear_cache:
            await wait_for_controller(self._controller.flush_cache.remote(model.name))

    async def _wake(self, model: ServedModel, body: bodies.WakeUpBody) -> None:
        tags = [tag for tag in get_args(MemoryTag) if tag in body.tags or not body.tags]
        await wait_for_controller(self._controller.set_asleep.remote(model.name, tags, False))

    # SkyRL's methods of vLLM's workers

    async def collective_rpc(self, model: ServedModel, fields: Json) -> Json:
        """Carries out one of the methods that SkyRL calls. The name only selects an entry of this table."""
        operations: dict[str, VllmOperation] = {
            "skyrl_start_weight_update": self.start_update,
            "update_weights_nccl": self.update_weights,
            "update_weights_ipc": self.update_weights,
            "skyrl_finish_weight_update": self.finish_update,
            "skyrl_sleep_for_weight_sync": self._sleep_for_weight_sync,
            "skyrl_wake_for_weight_sync": self._wake_for_weight_sync,
        }
        try:
            body = validate_body(bodies.CollectiveRpcBody, fields)
        except ApiError as error:
            if str(fields.get("method")).startswith("update_weights"):
                await self._drop_open_update(model.name, error)
            raise
        if body.method not in operations:
            raise ApiError(
                f"there is no method {quote_for_error(body.method)}, only {', '.join(operations)}", param="method"
            )
        return {"results": [await operations[body.method](model, body.kwargs)]}

    async def _sleep_for_weight_sync(self, model: ServedModel, fields: Json) -> Json:
        validate_body(bodies.SleepForWeightSyncBody, fields)
        return await self.sleep(model, {"mode": "keep"})

    async def _wake_for_weight_sync(self, model: ServedModel, fields: Json) -> Json:
        await self._wake(model, validate_body(bodies.WakeUpBody, fields))
        return {"status": "sleeping" if _is_asleep(model) else "awake"}


async def finish_session(request: Request) -> Response:
    """Answers SkyRL's note to its router that a trajectory has ended. The fleet keeps nothing for one."""
    return json_response({"status": "ok"})


def _is_held(model: ServedModel) -> bool:
    """Returns whether a pause or a sleep keeps new requests from the model."""
    target = model.pause_control.target
    return bool(target and (target.paused or target.asleep))


def _is_asleep(model: ServedModel) -> bool:
    target = model.pause_control.target
    return bool(target and target.asleep)
