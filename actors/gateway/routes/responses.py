"""The routes of the Responses API. A stored response has its whole conversation, so it outlives those before it."""

import contextlib
import uuid
from typing import Any, Literal

from msgspec.json import encode
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.call import InferenceCall
from shoal.actors.gateway.conversation_client import ConversationClient
from shoal.actors.gateway.fleet import FleetView
from shoal.actors.gateway.server.chunked_response import ChunkedJsonResponse
from shoal.actors.gateway.server.generation_response import GenerationResponse
from shoal.actors.gateway.server.http import BodyReader, get_call_resources, json_response
from shoal.api.errors import ApiError, quote_for_error
from shoal.api.outputs.replies import Json
from shoal.api.protocol.openai import StrictSchema
from shoal.api.responses.protocol import (
    ItemReference,
    ResponsesBody,
    parse_responses_body,
    to_chat_body,
    to_stored_item,
)
from shoal.api.responses.reply import ResponsesReply, get_response_id, make_item_id
from shoal.api.serialization.json_writer import LazyArray
from shoal.api.serialization.validation import validate_body


class InputItemsQuery(StrictSchema):
    """The paging options of /v1/responses/{id}/input_items."""

    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


class ResponseRoutes:
    """The handlers that create, retrieve and delete responses."""

    def __init__(self, fleet: FleetView, body_reader: BodyReader, conversations: ConversationClient) -> None:
        self._fleet = fleet
        self._body_reader = body_reader
        self._conversations = conversations

    async def create(self, request: Request) -> Response:
        """Runs the model on the whole conversation, and stores the response unless `store` is false."""
        name = f"resp_{uuid.uuid4().hex}"
        body, shared = await self._body_reader.read(request, parse_responses_body, timed=True)
        resources = get_call_resources(request.scope)
        items, size, has_images = await resources.run_with_deadline(self._conversation(request, body, name))

        def prepare() -> ResponsesReply:
            content = shared | to_chat_body(body, items)
            frontend = self._fleet.frontend_for(content, request.state.context.tenant)
            return ResponsesReply(frontend.prepare_chat(content), body, name)

        size += len(body.instructions or "")
        reply = await self._body_reader.run_preprocessing(request, prepare, size, fetches=has_images)

        async def store_response() -> None:
            """Stores the finished response. The reply says whether it could be stored."""
            reply.finalize()
            stored = False
            with contextlib.suppress(ApiError):
                record = {"response": reply.response, "input": LazyArray(lambda: items)}
                stored = await self._conversations.put(self._key(request, name), {"": record})
            reply.response["store"] = stored

        call = InferenceCall(self._fleet, reply, request.state.context, resources)
        return GenerationResponse(call, self._fleet.sse_writer, store_response if body.store else None)

    async def retrieve(self, request: Request) -> Response:
        """Returns a stored response."""
        if request.query_params.get("stream", "false") != "false":
            raise ApiError("a stored response cannot be streamed again", param="stream")
        return ChunkedJsonResponse((await self._load_record(request, request.path_params["id"]))["response"])

    async def delete(self, request: Request) -> Response:
        """Deletes a stored response."""
        name = request.path_params["id"]
        if not await self._conversations.delete(self._key(request, name)):
            raise _not_found(name, None)
        return json_response({"id": name, "object": "response", "deleted": True})

    async def input_items(self, request: Request) -> Response:
        """Returns one page of a stored response's input items."""
        paging = validate_body(InputItemsQuery, dict(request.query_params))
        record = await self._load_record(request, request.path_params["id"])
        items = record["input"] if paging.order == "asc" else record["input"][::-1]
        ids = [None, *(item["id"] for item in items)]
        if paging.after not in ids:
            raise ApiError(f"there is no item {quote_for_error(paging.after)}", param="after")
        start = len(ids) - 1 - ids[::-1].index(paging.after)  # just after the last item with that id
        rest = items[start:]
        page = rest[: paging.limit]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {"first_id": None, "last_id": None}
        return ChunkedJsonResponse(
            {"object": "list", "data": LazyArray(lambda: page), "has_more": len(rest) > len(page)} | ends
        )

    async def _conversation(self, request: Request, body: ResponsesBody, name: str) -> tuple[list[Json], int, bool]:
        """Returns the earlier and the new input items, their size in bytes, and whether they have images."""
        resources = get_call_resources(request.scope)
        items: list[Json] = []
        if body.previous_response_id is not None:
            items += _items(await self._load_record(request, body.previous_response_id, "previous_response_id"))
        known = {item["id"]: item for item in items}
        wanted = {item.id for item in body.input if isinstance(item, ItemReference)}
        for number, item in enumerate(body.input):
            if isinstance(item, ItemReference) and item.id not in known:
                record = await self._conversations.get(
                    self._key(request, get_response_id(item.id)), reservation=resources.memory_reservation
                )
                known |= {entry["id"]: entry for entry in (_items(record) if record else ()) if entry["id"] in wanted}
                if item.id not in known:
                    raise ApiError(f"there is no stored item {quote_for_error(item.id)}", 404, param="input")
            if isinstance(item, ItemReference):
                items.append(known[item.id])
            else:
                items.append(to_stored_item(item, make_item_id("in", name, number)))
            await resources.time_slicer.wait_for_turn()
        size = 0
        has_images = False
        for stored in items:
            encoded = encode(stored)
            size += len(encoded)
            has_images = has_images or b'"input_image"' in encoded
            if size > self._body_reader.max_body_bytes:
                raise ApiError(
                    f"the conversation is larger than the limit of {self._body_reader.max_body_bytes} bytes", 413
                )
            await resources.time_slicer.wait_for_turn()
        return items, size, has_images

    async def _load_record(self, request: Request, name: str, param: str | None = None) -> Any:
        record = await self._conversations.get(
            self._key(request, name), reservation=get_call_resources(request.scope).memory_reservation
        )
        if not record:
            raise _not_found(name, param)
        return record

    def _key(self, request: Request, name: str) -> str:
        return ConversationClient.conversation_key(
            self._fleet.accounts[request.state.context.tenant or ""], "response", name
        )


def _items(record: Json) -> list[Json]:
    return [*record["input"], *record["response"]["output"]]


def _not_found(name: str, param: str | None) -> ApiError:
    message = (
        f"there is no response {quote_for_error(name)}: it was never stored, or has been deleted or dropped for room"
    )
    return ApiError(message, 404, param=param, code="previous_response_not_found" if param else None)
