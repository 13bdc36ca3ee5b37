"""Converts between the gRPC service's messages and the HTTP API's bodies, and registers the service with Serve."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf import json_format
from google.protobuf.message import DecodeError

from shoal.api.errors import ApiError
from shoal.api.outputs.output_processor import ChoiceState
from shoal.api.rpc import shoal_pb2
from shoal.api.serialization.validation import parse_json

Json = dict[str, Any]

pb: Any = shoal_pb2  # typed as Any, since its classes are made when it is imported

_GRPC_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_UNSUPPORTED_EXTRA_FIELDS = {
    "stream_options",
    "top_logprobs",
    "prompt_logprobs",
    "logprob_token_ids",
    "echo",
    "include_reasoning",
}
_LARGE_BYTES = 1 << 20
_PACED_BYTES_PER_SECOND = 32 << 20
_CHECK_METHOD = "CheckMessage"  # a method of the gateway that only the proxy calls

_Handler = Callable[[Any, Any], Awaitable[Any]]


@dataclass(frozen=True)
class PendingMessage:
    """Describes a large message that waits in Serve's proxy, for a gateway to accept or refuse."""

    method: str
    size_bytes: int


def add_to_server(servicer: Any, server: Any) -> None:
    """Registers the service, for Serve's `grpc_servicer_functions`.

    A request reaches the gateway as bytes, for `parse_message` to read.
    """
    service = pb.DESCRIPTOR.services_by_name["Shoal"]
    handlers: dict[str, Any] = {}
    for method in service.methods:
        handler = (
            grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
        )
        response_class = getattr(pb, method.output_type.name)
        handlers[method.name] = handler(getattr(servicer, method.name), None, response_class.SerializeToString)
    handlers[_CHECK_METHOD] = grpc.unary_unary_rpc_method_handler(getattr(servicer, _CHECK_METHOD))
    generic: Any = grpc.method_handlers_generic_handler(service.full_name, handlers)
    server.add_generic_rpc_handlers([generic])  # Serve replaces the handlers here with its own
    serve_handlers = generic._method_handlers
    check = serve_handlers.pop(f"/{service.full_name}/{_CHECK_METHOD}")  # so that no client can call it
    pacer = _Pacer(check.unary_unary)
    for method in service.methods:
        path = f"/{service.full_name}/{method.name}"
        serve_handler = serve_handlers[path]
        serve_handlers[path] = serve_handler._replace(
            unary_unary=pacer.wrap(method.name, serve_handler.unary_unary),
            unary_stream=pacer.wrap(method.name, _read_ahead(serve_handler.unary_stream)),
        )


class _Pacer:
    """Spaces out in time the large messages that Serve's proxy passes to the gateways.

    Ray copies each one into the gateway with the GIL held, so several in a row would halt its streams. The proxy knows
    neither the keys nor the size limit, so it first has a gateway check the call's metadata and the message's length. A
    message that is refused is never copied, and delays no other.
    """

    def __init__(self, check: _Handler) -> None:
        """`check` is Serve's handler for the gateway's `CheckMessage`."""
        self._check = check
        self._lock = asyncio.Lock()

    def wrap(self, method: str, handler: _Handler) -> _Handler:
        """Returns a handler that checks and paces a large message before it calls Serve's."""

        async def handle(request: bytes, context: Any) -> Any:
            if len(request) > _LARGE_BYTES:
                check_context = _CheckContext(context)
                await self._check(PendingMessage(method, len(request)), check_context)
                if check_context.code() != grpc.StatusCode.OK:
                    await context.abort(check_context.code(), check_context.details())
                await self._lock.acquire()
                asyncio.get_running_loop().call_later(len(request) / _PACED_BYTES_PER_SECOND, self._lock.release)
            return await handler(request, context)

        return handle


class _CheckContext:
    """A call's context with a status of its own, since Serve keeps the first status that a context is given."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._code: grpc.StatusCode | None = None
        self._details = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def code(self) -> grpc.StatusCode | None:
        return self._code

    def set_code(self, code: grpc.StatusCode) -> None:
        self._code = code

    def details(self) -> str:
        return self._details

    def set_details(self, details: str) -> None:
        self._details = details

    def set_trailing_metadata(self, metadata: object) -> None:
        """Drops the request id that Serve gives the check, since the call gets its own."""


def _read_ahead(streamer: Callable[[Any, Any], AsyncIterator[bytes]]) -> _Handler:
    """Wraps a streaming handler so that a separate task always waits on Serve.

    Serve passes a cancellation on only if it comes while Serve waits for a reply, and not while gRPC writes one.
    """

    async def relay(request: Any, context: Any) -> None:
        replies: asyncio.Queue[bytes | None] = asyncio.Queue()

        async def read() -> None:
            try:
                async for reply in streamer(request, context):
                    replies.put_nowait(reply)
            finally:
                replies.put_nowait(None)

        reader = asyncio.create_task(read())
        try:
            while (reply := await replies.get()) is not None:
                await context.write(reply)
        except BaseException:
            reader.cancel()
            raise
        finally:  # Serve uses the context as it ends, which would crash the proxy once this has returned
            while not reader.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([reader])
        reader.result()

    return relay


def to_grpc_status(error: ApiError) -> grpc.StatusCode:
    """Returns the gRPC code for an error's HTTP status."""
    return _GRPC_CODES.get(error.status, grpc.StatusCode.INTERNAL)


def parse_message(message_class: Any, data: bytes) -> Any:
    """Decodes a message of that class, or raises ApiError."""
    try:
        return message_class.FromString(data)
    except DecodeError:
        raise ApiError(f"the message is no {message_class.DESCRIPTOR.name}") from None


def message_to_body(message: Any) -> Json:
    """Returns a message as a JSON body, with the proto file's field names."""
    body: Json = json_format.MessageToDict(message, preserving_proto_field_name=True)
    return body


def to_generation_body(request: Any) -> Json:
    """Returns the body for a generate request: a chat's if it has messages, or else a completion's."""
    body = message_to_body(request)
    body.pop("request_id", None)
    extra = parse_json(body.pop("extra_json").encode()) if request.extra_json else {}
    if refused := extra.keys() & _UNSUPPORTED_EXTRA_FIELDS:
        raise ApiError(f"the replies have no place for what {min(refused)} asks")
    if len((body | extra).keys() & {"prompt", "prompt_token_ids", "messages"}) != 1:
        raise ApiError("give one of prompt, prompt_token_ids and messages")
    if "prompt_token_ids" in body:
        body["prompt"] = body.pop("prompt_token_ids")
    for message in body.get("messages", ()):
        calls = message.get("tool_calls", ())
        message["tool_calls"] = [{"id": call.get("id"), "function": call} for call in calls] or None
    if request.logprobs and "messages" not in body | extra:
        body["logprobs"] = 0
    return body | extra


def build_generate_response(choice: ChoiceState) -> Any:
    """Takes a choice's new output, and returns it as a `GenerateResponse`."""
    delta = choice.take_delta()
    return pb.GenerateResponse(
        index=choice.index,
        text=delta.text,
        reasoning=delta.reasoning,
        tool_calls=[
            pb.ToolCall(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
            for call in delta.tool_calls
        ],
        token_ids=delta.tokens,
        logprobs=[score.logprob for score in delta.logprobs],
        finish_reason=choice.chat_finish_reason or "",
        prompt_tokens=len(choice.prompt.tokens),
        cached_tokens=choice.prefill_result.cached_tokens if choice.prefill_result else 0,
        completion_tokens=choice.num_output_tokens,
        weight_version=choice.weight_versions[-1]["version"],
    )
