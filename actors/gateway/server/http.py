"""HTTP plumbing: the listening socket, reading request bodies within limits, and JSON and OpenAI-style errors."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.actors.gateway.server.resources import INLINE_BYTES, CallResources, GatewayResources
from shoal.api.errors import ApiError, quote_for_error
from shoal.api.serialization.validation import is_costly_to_prepare, may_fetch_images, parse_json
from shoal.configs.errors import StartupError

# A body up to this size reserves no memory, since the server buffers as much for a connection in any case.
_UNCOUNTED_BYTES = 64 << 10
_MEMORY_PER_BODY_BYTE = 16  # estimated bytes of memory for each byte of a small body, once it is parsed

# Keys in a request's ASGI scope.
_SERVER_SEND = "shoal.server_send"
_RESOURCES = "shoal.resources"

T = TypeVar("T")
RouteHandler = Callable[[Request], Awaitable[Response]]


def bind_listener(host: str, port: int, reuse_port: bool = False, flags: str = "--port or --host") -> socket.socket:
    """Returns a listening socket, or raises a StartupError that tells the user to change `flags`.

    Listeners that all set `reuse_port` can share one port, and the kernel distributes connections among them.
    """
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=4096, reuse_port=reuse_port)
    except (OSError, UnicodeError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise StartupError(f"cannot listen on {host}:{port}: {cause}; choose another {flags}") from None


def with_resources(app: ASGIApp, resources: GatewayResources) -> ASGIApp:
    """Wraps the outermost application, so that `get_call_resources` and `get_raw_send` work within it."""

    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        with resources.open_call() as call:
            if scope["path"] != "/health":
                await resources.time_slicer.wait_for_turn()
            scope[_RESOURCES] = call
            scope[_SERVER_SEND] = send
            try:
                await app(scope, receive, send)
            finally:
                del scope[_SERVER_SEND]  # it refers to the scope, and the cycle would keep the whole call in memory
                # An idle connection keeps its last scope, which must not keep the context alive.
                context = scope.get("state", {}).pop("context", None)
                if context and context.error:
                    clear_tracebacks(context.error)

    return run


def clear_tracebacks(error: BaseException | None) -> None:
    """Drops an error's tracebacks. Their frames refer back to the error, and may hold the whole request body."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def get_call_resources(scope: Scope) -> CallResources:
    """Returns the resources that `with_resources` opened for this request."""
    resources: CallResources = scope[_RESOURCES]
    return resources


def get_raw_send(scope: Scope) -> Send:
    """Returns the HTTP server's own `send`, for the middle of a streamed body.

    Four layers of middleware wrap the `send` that a response is given, and each would cost every token a coroutine.
    They look only at a response's first and last messages, which must still go through them.
    """
    send: Send = scope[_SERVER_SEND]
    return send


def body_chunk_message(data: bytes) -> Message:
    """Returns the ASGI message for a part of a streamed body that is not its last."""
    return {"type": "http.response.body", "body": data, "more_body": True}


async def run_until_disconnect(answer: Coroutine[Any, Any, None], scope: Scope, receive: Receive) -> None:
    """Runs the coroutine that answers a request, and cancels it if the client disconnects.

    The request's body must have been read already.
    """
    answering = asyncio.create_task(answer)
    disconnect = asyncio.ensure_future(_wait_for_disconnect(receive))
    try:
        await asyncio.wait([answering, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            await get_call_resources(scope).time_slicer.wait_for_turn(urgent=True)  # thousands can leave at once
    finally:
        answering.cancel()
        disconnect.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await answering


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class BodyReader:
    """Reads and preprocesses request bodies, within the gateway's memory budget and each call's timeout."""

    def __init__(self, limit: int, client_timeout: float) -> None:
        self.max_body_bytes = limit
        # Behind Serve's proxy there is no `HttpConnection` to end a body that stalls, so the reader has a timeout too.
        self._stall_timeout_seconds = 2 * client_timeout

    async def read(
        self, request: Request, work: Callable[[dict[str, Any]], T], optional: bool = False, timed: bool = False
    ) -> T:
        """Reads a JSON body, and returns the result of calling `work` on it. Large or costly bodies use a thread.

        If `optional`, an empty body counts as `{}`. If `timed`, the body's `timeout` field becomes the call's timeout.
        """
        call = get_call_resources(request.scope)
        body = await self._receive(request, call)
        if len(body) > INLINE_BYTES:
            scan = await call.gateway.scan_body(body)
            call.set_timeout(scan.timeout if timed else None)
            pool = call.gateway.thread_pool_for(len(body), scan.has_images)
            preparing = call.run_in_thread(pool, lambda: work(_parse_and_free(body)), scan.memory_bytes)
            result = await call.run_with_deadline(preparing, lambda: _wait_for_disconnect(request.receive))
            call.body_reservation.resize(0)
            return result
        content = parse_json(body) if body or not optional else {}
        call.set_timeout(content.get("timeout") if timed else None)
        return await self.run_preprocessing(
            request, lambda: work(content), len(body), is_costly_to_prepare(content), may_fetch_images(content)
        )

    async def run_preprocessing(
        self, request: Request, work: Callable[[], T], size: int, costly: bool = True, fetches: bool = False
    ) -> T:
        """Runs preprocessing `work` on `size` bytes of input, and returns its result.

        The work runs on the event loop if the input is small, unless it is `costly` or `fetches` images.
        """
        call = get_call_resources(request.scope)
        if size <= INLINE_BYTES and not (costly or fetches):
            return await call.run_inline(work, _MEMORY_PER_BODY_BYTE * size)
        memory = _MEMORY_PER_BODY_BYTE * min(size, INLINE_BYTES) + 4 * size
        preparing = call.run_in_thread(call.gateway.thread_pool_for(size, fetches), work, memory)
        return await call.run_with_deadline(preparing, lambda: _wait_for_disconnect(request.receive))

    async def _receive(self, request: Request, call: CallResources) -> bytearray:
        """Reads the whole body.

        A large body reserves all its memory before more is read, so half-read bodies never wait for each other.
        """
        declared_bytes = int(request.headers.get("content-length", 0))
        if declared_bytes > self.max_body_bytes:
            raise self._too_large()
        body = bytearray()
        parts = request.stream()
        while True:
            part = await self._next_part(parts, call)
            if part is None:
                break
            body += part
            if len(body) > self.max_body_bytes:
                raise self._too_large()
            if len(body) > _UNCOUNTED_BYTES and not call.body_reservation.size_bytes:
                await call.body_reservation.grow_to(declared_bytes or self.max_body_bytes)
        call.body_reservation.resize(min(call.body_reservation.size_bytes, len(body)))
        return body

    async def _next_part(self, parts: AsyncIterator[bytes], call: CallResources) -> bytes | None:
        """Returns the body's next part, or None at its end. A body that holds memory gets a 408 if it stalls."""
        if not call.body_reservation.size_bytes:
            return await anext(parts, None)
        try:
            async with asyncio.timeout(self._stall_timeout_seconds):
                return await anext(parts, None)
        except TimeoutError:
            raise ApiError(f"no more of the body came for {self._stall_timeout_seconds:g} s", 408) from None

    def _too_large(self) -> ApiError:
        return ApiError(f"the body is larger than the limit of {self.max_body_bytes} bytes", 413)


def _parse_and_free(body: bytearray) -> dict[str, Any]:
    """Parses the body, and frees its bytes."""
    content = parse_json(body)
    body.clear()
    return content


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Returns a response whose content is encoded as JSON at once."""
    return Response(msgspec.json.encode(content), status, headers, "application/json")


async def error_response(request: Request, error: Exception) -> Response:
    """Turns any exception into an OpenAI-style error response, and records it in the request's context."""
    if isinstance(error, HTTPException):
        error = ApiError(
            f"{error.detail}: {request.method} {quote_for_error(request.scope['path'])}", error.status_code
        )
    elif isinstance(error, ClientDisconnect):
        error = ApiError("the body was cut short")
    elif not isinstance(error, ApiError):
        error = ApiError("the server met an error of its own; its log has the details", 500)
    retry = {"Retry-After": str(error.retry_after)}
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: retry, 503: retry}.get(error.status)
    if context := getattr(request.state, "context", None):
        context.error = error
        if context.end_time:  # an unforeseen error is answered outside the route
            headers = (headers or {}) | {"X-Request-Id": context.id}
    return json_response(error.body(), error.status, headers)
