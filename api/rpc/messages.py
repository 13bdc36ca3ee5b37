"""Converts between the gRPC service's messages and the HTTP API's bodies, and registers the service with Serve."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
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
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_UNSUPPORTED_EXTRA_FIELDS = {"stream_options", "top_logprobs", "prompt_logprobs", "echo", "include_reasoning"}
_LARGE_BYTES = 1 << 20
_PACED_BYTES_PER_SECOND = 32 << 20

_Handler = Callable[[Any, Any], Awaitable[Any]]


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
    generic: Any = grpc.method_handlers_generic_handler(service.full_name, handlers)
    server.add_generic_rpc_handlers([generic])  # Serve replaces the handlers here with its own
    pacing = asyncio.Lock()
    for path, serve_handler in generic._method_handlers.items():
        generic._method_handlers[path] = serve_handler._replace(
            unary_unary=_paced(serve_handler.unary_unary, pacing),
            unary_stream=_paced(_read_ahead(serve_handler.unary_stream), pacing),
        )


def _paced(handler: _Handler, pacing: asyncio.Lock) -> _Handler:
    """Wraps a handler so that large messages are spaced out in time.

    Ray copies each one into the gateway with the GIL held, so several in a row would halt its streams.
    """

    async def handle(request: bytes, context: Any) -> Any:
        if len(request) > _LARGE_BYTES:
            await pacing.acquire()
            asyncio.get_running_loop().call_later(len(request) / _PACED_BYTES_PER_SECOND, pacing.release)
        return await handler(request, context)

    return handle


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
