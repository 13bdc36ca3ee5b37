"""The routes of the Responses API. A stored response has its whole conversation, so it outlives those before it."""

import contextlib
import uuid
from typing import Any, Literal

from msgspec.json import encode
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.call import Call
from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.generation import Generation
from shoal.actors.gateway.http import BodyReader, json_response, resources_of
from shoal.actors.gateway.memory import Memory
from shoal.actors.gateway.sending import LargeJson
from shoal.api.errors import ApiError, quoted
from shoal.api.parsing import validate
from shoal.api.pieces import Lazy
from shoal.api.replies import Json
from shoal.api.responses.body import Reference, ResponseBody, as_chat, as_stored, read_body
from shoal.api.responses.reply import ResponseReply, item_id, response_of
from shoal.api.schemas import Schema


class Paging(Schema):
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


class ResponseRoutes:
    def __init__(self, fleet: Fleet, bodies: BodyReader, memory: Memory) -> None:
        self._fleet, self._bodies, self._memory = fleet, bodies, memory

    async def create(self, request: Request) -> Response:
        name = f"resp_{uuid.uuid4().hex}"
        body, shared = await self._bodies.read(request, read_body, timed=True)
        resources = resources_of(request.scope)
        items, size, has_images = await resources.in_time(self._conversation(request, body, name))

        def prepare() -> ResponseReply:
            content = shared | as_chat(body, items)
            frontend = self._fleet.frontend_for(content, request.state.visit.tenant)
            return ResponseReply(frontend.chat(content), body, name)

        size += len(body.instructions or "")
        reply = await self._bodies.run(request, prepare, size, fetches=has_images)

        async def keep() -> None:
            """The reply says whether it could be stored."""
            reply.settle()
            stored = False
            with contextlib.suppress(ApiError):
                record = {"response": reply.response, "input": Lazy(lambda: items)}
                stored = await self._memory.put(self._family(request, name), {"": record})
            reply.response["store"] = stored

        call = Call(self._fleet, reply, request.state.visit, resources)
        return Generation(call, self._fleet.event_pump, keep if body.store else None)

    async def retrieve(self, request: Request) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise ApiError("a stored response cannot be streamed again", param="stream")
        return LargeJson((await self._recall(request, request.path_params["id"]))["response"])

    async def delete(self, request: Request) -> Response:
        if not await self._memory.drop(self._family(request, name := request.path_params["id"])):
            raise _missing(name, None)
        return json_response({"id": name, "object": "response", "deleted": True})

    async def input_items(self, request: Request) -> Response:
        paging = validate(Paging, dict(request.query_params))
        items = (await self._recall(request, request.path_params["id"]))["input"][:: 1 if paging.order == "asc" else -1]
        ids = [None, *(item["id"] for item in items)]
        if paging.after not in ids:
            raise ApiError(f"there is no item {quoted(paging.after)}", param="after")
        rest = items[len(ids) - 1 - ids[::-1].index(paging.after) :]
        page = rest[: paging.limit]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {"first_id": None, "last_id": None}
        return LargeJson({"object": "list", "data": Lazy(lambda: page), "has_more": len(rest) > len(page)} | ends)

    async def _conversation(self, request: Request, body: ResponseBody, name: str) -> tuple[list[Json], int, bool]:
        """Returns its items, their size in bytes, and whether they have images."""
        resources = resources_of(request.scope)
        items: list[Json] = []
        if body.previous_response_id is not None:
            items += _items(await self._recall(request, body.previous_response_id, "previous_response_id"))
        known = {item["id"]: item for item in items}
        wanted = {item.id for item in body.input if isinstance(item, Reference)}
        for number, item in enumerate(body.input):
            if isinstance(item, Reference) and item.id not in known:
                record = await self._memory.get(self._family(request, response_of(item.id)), share=resources.memory)
                known |= {one["id"]: one for one in (_items(record) if record else ()) if one["id"] in wanted}
                if item.id not in known:
                    raise ApiError(f"there is no stored item {quoted(item.id)}", 404, param="input")
            items.append(
                known[item.id] if isinstance(item, Reference) else as_stored(item, item_id("in", name, number))
            )
            await resources.turns.take()
        size = 0
        has_images = False
        for stored in items:
            encoded = encode(stored)
            size += len(encoded)
            has_images = has_images or b'"input_image"' in encoded
            if size > self._bodies.limit:
                raise ApiError(f"the conversation is larger than the limit of {self._bodies.limit} bytes", 413)
            await resources.turns.take()
        return items, size, has_images

    async def _recall(self, request: Request, name: str, param: str | None = None) -> Any:
        record = await self._memory.get(self._family(request, name), share=resources_of(request.scope).memory)
        if not record:
            raise _missing(name, param)
        return record

    def _family(self, request: Request, name: str) -> str:
        return Memory.family(self._fleet.accounts[request.state.visit.tenant or ""], "response", name)


def _items(record: Json) -> list[Json]:
    return [*record["input"], *record["response"]["output"]]


def _missing(name: str, param: str | None) -> ApiError:
    message = f"there is no response {quoted(name)}: it was never stored, or has been deleted or dropped for room"
    return ApiError(message, 404, param=param, code="previous_response_not_found" if param else None)
