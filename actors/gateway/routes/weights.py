"""The routes by which a trainer changes a model's weights, pauses it or puts it to sleep. They are SGLang's."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import FleetView
from shoal.actors.gateway.routes import uploads
from shoal.actors.gateway.server.http import BodyReader, json_response
from shoal.actors.storage.files import UploadedFile, UploadInbox
from shoal.actors.weights.staging import staging_budget_bytes
from shoal.api.errors import ApiError
from shoal.api.protocol import training as bodies
from shoal.api.protocol.openai import ModelScopedBody
from shoal.api.serialization.validation import validate_body
from shoal.configs.errors import FleetError, RefusedError, ShoalError, make_fleet_error
from shoal.engine.request import MemoryTag

TrainerReply = dict[str, Any]
B = TypeVar("B", bound=ModelScopedBody)


def with_success_field(work: Callable[[Request], Awaitable[TrainerReply]]) -> Callable[[Request], Awaitable[Response]]:
    """A reply has `success` and `message`, whether it is a refusal or not."""

    async def handle(request: Request) -> Response:
        try:
            return json_response({"success": True} | await work(request))
        except ApiError as error:
            return json_response({"success": False, "message": str(error)} | error.body(), error.status)

    return handle


class WeightRoutes:
    def __init__(self, fleet: FleetView, reader: BodyReader, inbox: UploadInbox, allowed: tuple[str, ...]) -> None:
        self._fleet, self._reader, self._inbox, self._allowed = fleet, reader, inbox, allowed

    async def begin_update(self, request: Request) -> TrainerReply:
        body = await self._read(request, bodies.BeginUpdateBody)
        shared = bool(body.shared_memory and uploads.can_open_shared_memory(body.shared_memory))
        return await self._ask(body, "transactions.begin", body) | {"shared_memory": shared}

    async def end_update(self, request: Request) -> TrainerReply:
        return await self._pass_on(request, bodies.UpdateOptions, "end")

    async def cancel_update(self, request: Request) -> TrainerReply:
        return await self._pass_on(request, bodies.UpdateOptions, "cancel")

    async def roll_back(self, request: Request) -> TrainerReply:
        return await self._pass_on(request, bodies.UpdateOptions, "roll_back")

    async def init_update_group(self, request: Request) -> TrainerReply:
        return await self._pass_on(request, bodies.InitUpdateGroupBody, "open_group")

    async def destroy_update_group(self, request: Request) -> TrainerReply:
        body = await self._read(request, bodies.UpdateGroupBody)
        return await self._ask(body, "transactions.close_group", body.group_name)

    async def update_from_distributed(self, request: Request) -> TrainerReply:
        body = await self._read_bucket(request, bodies.UpdateFromDistributedBody)
        return await self._ask(body, "transactions.broadcast", body)

    async def update_from_disk(self, request: Request) -> TrainerReply:
        body = await self._read(request, bodies.UpdateFromDiskBody)
        return await self._ask(body, "transactions.update_from_disk", body, self._allowed)

    async def update_from_tensor(self, request: Request) -> TrainerReply:
        terms = await self._read_bucket(request, bodies.UpdateOptions, in_query=True)
        return await self._upload(terms, functools.partial(uploads.save_body, request))

    async def update_from_shared_memory(self, request: Request) -> TrainerReply:
        body = await self._read_bucket(request, bodies.UpdateFromSharedMemoryBody)
        return await self._upload(
            body, lambda *to: asyncio.to_thread(uploads.save_shared_memory, body.name, body.size, *to)
        )

    async def update_weight_version(self, request: Request) -> TrainerReply:
        body = await self._read(request, bodies.UpdateWeightVersionBody)
        await self._ask(body, "coordinator.set_version_label", body.new_version, body.abort_all_requests)
        return {"message": f"The weights are labelled {body.new_version}.", "new_version": body.new_version}

    async def pause_generation(self, request: Request) -> TrainerReply:
        body = await self._read(request, bodies.PauseGenerationBody)
        return await self._ask(body, "transactions.pause", body.mode) | {"status": "ok"}

    async def continue_generation(self, request: Request) -> TrainerReply:
        return await self._ask(await self._read(request, bodies.ContinueGenerationBody), "transactions.resume") | {
            "status": "ok"
        }

    async def sleep(self, request: Request) -> TrainerReply:
        return await self._set_asleep(request, True)

    async def wake(self, request: Request) -> TrainerReply:
        return await self._set_asleep(request, False)

    async def abort_request(self, request: Request) -> TrainerReply:
        body = await self._read(request, bodies.AbortRequestBody)
        if not (body.abort_all or body.rid):
            raise ApiError("give a rid, or abort_all")
        await self._ask(body, "coordinator.abort", "all" if body.abort_all else "named", body.rid)
        return {"message": "No such request is left."}

    async def flush_cache(self, request: Request) -> TrainerReply:
        await self._ask(await self._read(request, bodies.FlushCacheBody), "coordinator.flush_cache")
        return {"message": "Cache flushed."}

    async def check_weights(self, request: Request) -> TrainerReply:
        body = await self._read(request, bodies.CheckWeightsBody)
        return await self._ask(body, "inspector.check", body.action)

    async def get_weights_by_name(self, request: Request) -> Response:
        body = await self._read(request, bodies.GetWeightsByNameBody)
        numbers = await self._ask(body, "inspector.peek", body.name, body.truncate_size)
        return await asyncio.to_thread(json_response, numbers)

    async def _set_asleep(self, request: Request, asleep: bool) -> TrainerReply:
        body = await self._read(request, bodies.MemoryOccupationBody)
        await self._ask(body, "coordinator.set_asleep", body.tags or get_args(MemoryTag), asleep)
        return {"message": "The memory is released." if asleep else "The memory is taken again."}

    async def _upload(self, terms: bodies.UpdateOptions, save: Callable[[Path, int], Awaitable[None]]) -> TrainerReply:
        model = self._fleet.get_model(terms.model)
        assert model.pause_control.target
        async with self._inbox.new_file(model.pause_control.target.store) as (path, upload):
            ticket = upload.name
            taking = asyncio.ensure_future(self._ask(terms, "transactions.begin_upload", terms, self._fleet.id, ticket))
            delivery: UploadedFile | ShoalError = FleetError("the gateway could not take a bucket")
            try:
                await save(path, staging_budget_bytes(model.frontend.model_config))
                delivery = upload
            except ApiError as error:
                delivery = make_fleet_error(str(error)) if error.status >= 500 else RefusedError(str(error))
            finally:
                await self._ask(terms, "transactions.finish_upload", ticket, delivery)
            return await taking

    async def _read_bucket(self, request: Request, schema: type[B], in_query: bool = False) -> B:
        """A call that cannot be understood spoils its update, as a bad tensor would."""
        fields: dict[str, Any] = dict(request.query_params)
        try:
            fields |= {} if in_query else await self._reader.read(request, dict)
            return validate_body(schema, fields)
        except ApiError as error:
            with contextlib.suppress(ApiError):
                terms = validate_body(bodies.UpdateOptions, {key: fields.get(key) for key in ("model", "transaction")})
                await self._ask(terms, "transactions.reject_bucket", terms, str(error))
            raise

    async def _pass_on(self, request: Request, schema: type[B], method: str) -> TrainerReply:
        body = await self._read(request, schema)
        return await self._ask(body, f"transactions.{method}", body)

    async def _read(self, request: Request, schema: type[B]) -> B:
        return await self._reader.read(
            request, lambda own: validate_body(schema, {**request.query_params, **own}), optional=True
        )

    async def _ask(self, body: ModelScopedBody, verb: str, *arguments: object) -> TrainerReply:
        answer: TrainerReply = await self._fleet.call_model_control(self._fleet.get_model(body.model), verb, *arguments)
        return answer
