"""The routes by which a trainer changes a model's weights, pauses it or puts it to sleep. They are SGLang's."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway import uploads
from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.http import BodyReader, json_response
from shoal.actors.weights.depot import Inbox, Upload
from shoal.actors.weights.staging import staging_budget
from shoal.api import training as bodies
from shoal.api.errors import ApiError
from shoal.api.parsing import validate
from shoal.api.schemas import ForModel
from shoal.configs.errors import FleetError, RefusedError, ShoalError, fleet_error
from shoal.engine.request import Part

Answer = dict[str, Any]
B = TypeVar("B", bound=ForModel)


def with_success(work: Callable[[Request], Awaitable[Answer]]) -> Callable[[Request], Awaitable[Response]]:
    """A reply has `success` and `message`, whether it is a refusal or not."""

    async def handle(request: Request) -> Response:
        try:
            return json_response({"success": True} | await work(request))
        except ApiError as error:
            return json_response({"success": False, "message": str(error)} | error.body(), error.status)

    return handle


class TrainingRoutes:
    def __init__(self, fleet: Fleet, reader: BodyReader, inbox: Inbox, allowed: tuple[str, ...]) -> None:
        self._fleet, self._reader, self._inbox, self._allowed = fleet, reader, inbox, allowed

    async def begin(self, request: Request) -> Answer:
        body = await self._read(request, bodies.BeginBody)
        shared = bool(body.shared_memory and uploads.sees_shared(body.shared_memory))
        return await self._ask(body, "transactions.begin", body) | {"shared_memory": shared}

    async def end(self, request: Request) -> Answer:
        return await self._pass_on(request, bodies.Terms, "end")

    async def cancel(self, request: Request) -> Answer:
        return await self._pass_on(request, bodies.Terms, "cancel")

    async def roll_back(self, request: Request) -> Answer:
        return await self._pass_on(request, bodies.Terms, "roll_back")

    async def open_group(self, request: Request) -> Answer:
        return await self._pass_on(request, bodies.GroupBody, "open_group")

    async def close_group(self, request: Request) -> Answer:
        body = await self._read(request, bodies.GroupName)
        return await self._ask(body, "transactions.close_group", body.group_name)

    async def from_broadcast(self, request: Request) -> Answer:
        body = await self._read_bucket(request, bodies.BroadcastBody)
        return await self._ask(body, "transactions.broadcast", body)

    async def from_disk(self, request: Request) -> Answer:
        body = await self._read(request, bodies.DiskBody)
        return await self._ask(body, "transactions.from_disk", body, self._allowed)

    async def from_body(self, request: Request) -> Answer:
        terms = await self._read_bucket(request, bodies.Terms, in_query=True)
        return await self._upload(terms, functools.partial(uploads.save_body, request))

    async def from_shared_memory(self, request: Request) -> Answer:
        body = await self._read_bucket(request, bodies.SharedBody)
        return await self._upload(body, lambda *to: asyncio.to_thread(uploads.save_shared, body.name, body.size, *to))

    async def relabel(self, request: Request) -> Answer:
        body = await self._read(request, bodies.RelabelBody)
        await self._ask(body, "conductor.relabel", body.new_version, body.abort_all_requests)
        return {"message": f"The weights are labelled {body.new_version}.", "new_version": body.new_version}

    async def pause(self, request: Request) -> Answer:
        body = await self._read(request, bodies.PauseBody)
        return await self._ask(body, "transactions.pause", body.mode) | {"status": "ok"}

    async def proceed(self, request: Request) -> Answer:
        return await self._ask(await self._read(request, bodies.ContinueBody), "transactions.proceed") | {
            "status": "ok"
        }

    async def sleep(self, request: Request) -> Answer:
        return await self._set_asleep(request, True)

    async def wake(self, request: Request) -> Answer:
        return await self._set_asleep(request, False)

    async def abort(self, request: Request) -> Answer:
        body = await self._read(request, bodies.AbortBody)
        if not (body.abort_all or body.rid):
            raise ApiError("give a rid, or abort_all")
        await self._ask(body, "conductor.abort", "all" if body.abort_all else "named", body.rid)
        return {"message": "No such request is left."}

    async def flush(self, request: Request) -> Answer:
        await self._ask(await self._read(request, bodies.FlushBody), "conductor.flush")
        return {"message": "Cache flushed."}

    async def check(self, request: Request) -> Answer:
        body = await self._read(request, bodies.CheckBody)
        return await self._ask(body, "inspector.check", body.action)

    async def peek(self, request: Request) -> Response:
        body = await self._read(request, bodies.PeekBody)
        numbers = await self._ask(body, "inspector.peek", body.name, body.truncate_size)
        return await asyncio.to_thread(json_response, numbers)

    async def _set_asleep(self, request: Request, asleep: bool) -> Answer:
        body = await self._read(request, bodies.MemoryBody)
        await self._ask(body, "conductor.sleep", body.tags or get_args(Part), asleep)
        return {"message": "The memory is released." if asleep else "The memory is taken again."}

    async def _upload(self, terms: bodies.Terms, save: Callable[[Path, int], Awaitable[None]]) -> Answer:
        model = self._fleet.model(terms.model)
        assert model.gatekeeper.gate
        async with self._inbox.new_file(model.gatekeeper.gate.store) as (path, upload):
            ticket = upload.name
            taking = asyncio.ensure_future(self._ask(terms, "transactions.upload", terms, self._fleet.id, ticket))
            delivery: Upload | ShoalError = FleetError("the gateway could not take a bucket")
            try:
                await save(path, staging_budget(model.frontend.card))
                delivery = upload
            except ApiError as error:
                delivery = fleet_error(str(error)) if error.status >= 500 else RefusedError(str(error))
            finally:
                await self._ask(terms, "transactions.deliver", ticket, delivery)
            return await taking

    async def _read_bucket(self, request: Request, schema: type[B], in_query: bool = False) -> B:
        """A call that cannot be understood spoils its update, as a bad tensor would."""
        fields: dict[str, Any] = dict(request.query_params)
        try:
            fields |= {} if in_query else await self._reader.read(request, dict)
            return validate(schema, fields)
        except ApiError as error:
            with contextlib.suppress(ApiError):
                terms = validate(bodies.Terms, {key: fields.get(key) for key in ("model", "transaction")})
                await self._ask(terms, "transactions.refuse", terms, str(error))
            raise

    async def _pass_on(self, request: Request, schema: type[B], method: str) -> Answer:
        body = await self._read(request, schema)
        return await self._ask(body, f"transactions.{method}", body)

    async def _read(self, request: Request, schema: type[B]) -> B:
        return await self._reader.read(
            request, lambda own: validate(schema, {**request.query_params, **own}), optional=True
        )

    async def _ask(self, body: ForModel, verb: str, *arguments: object) -> Answer:
        answer: Answer = await self._fleet.ask_desk(self._fleet.model(body.model), verb, *arguments)
        return answer
