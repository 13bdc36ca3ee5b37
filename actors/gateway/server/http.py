"""HTTP plumbing: bounded bodies in, JSON and OpenAI's errors out, and the listening socket."""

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

_UNCOUNTED_BYTES = 64 << 10  # of a body. The server holds as much for a connection whether or not it is read
_DECODED_BYTES = 16  # of memory, for each byte of a small body
_SERVER_SEND = "shoal.server_send"  # these two are keys in a request's scope
_RESOURCES = "shoal.resources"

T = TypeVar("T")
RouteHandler = Callable[[Request], Awaitable[Response]]


def bind_listener(host: str, port: int, reuse_port: bool = False, flags: str = "--port or --host") -> socket.socket:
    """Listeners that are all `shared` can have one port, and the kernel deals connections out among them."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=4096, reuse_port=reuse_port)
    except (OSError, UnicodeError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise StartupError(f"cannot listen on {host}:{port}: {cause}; choose another {flags}") from None


def with_resources(app: ASGIApp, resources: GatewayResources) -> ASGIApp:
    """Wraps the outermost application, so that `resources_of` and `server_send` work within it."""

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
                visit = scope.get("state", {}).pop("visit", None)  # a connection keeps its last scope while it idles
                if visit and visit.error:
                    clear_tracebacks(visit.error)

    return run


def clear_tracebacks(error: BaseException | None) -> None:
    """Frees what a call's error holds. Its frames refer to it in turn, and may have the whole body."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def get_call_resources(scope: Scope) -> CallResources:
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
    """Runs the answer to a request whose body has been read, and cancels it if the client leaves."""
    answering = asyncio.create_task(answer)
    leaving = asyncio.ensure_future(_disconnect(receive))
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            await get_call_resources(scope).time_slicer.wait_for_turn(urgent=True)  # thousands can leave at once
    finally:
        answering.cancel()
        leaving.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await answering


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class BodyReader:
    """Reads and prepares bodies within the gateway's memory, and within their calls' timeouts."""

    def __init__(self, limit: int, client_timeout: float) -> None:
        self.max_body_bytes = limit
        self._silent_seconds = 2 * client_timeout  # behind Serve's proxy, no `Connection` ends a body that stalls

    async def read(
        self, request: Request, work: Callable[[dict[str, Any]], T], optional: bool = False, timed: bool = False
    ) -> T:
        """Returns what `work` makes of the body's JSON. If it is `timed`, its `timeout` is the call's."""
        call = get_call_resources(request.scope)
        body = await self._receive(request, call)
        if len(body) > INLINE_BYTES:
            found = await call.gateway.scan_body(body)
            call.set_timeout(found.timeout if timed else None)
            threads = call.gateway.thread_pool_for(len(body), found.has_images)
            preparing = call.run_in_thread(threads, lambda: work(_take_json(body)), found.memory_bytes)
            result = await call.run_with_deadline(preparing, lambda: _disconnect(request.receive))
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
        """Does more of a call's preparation, on that many bytes."""
        call = get_call_resources(request.scope)
        if size <= INLINE_BYTES and not (costly or fetches):
            return await call.run_inline(work, _DECODED_BYTES * size)
        memory = _DECODED_BYTES * min(size, INLINE_BYTES) + 4 * size
        preparing = call.run_in_thread(call.gateway.thread_pool_for(size, fetches), work, memory)
        return await call.run_with_deadline(preparing, lambda: _disconnect(request.receive))

    async def _receive(self, request: Request, call: CallResources) -> bytearray:
        """A large body gets all its memory before it is read on, so half-read ones never wait for each other."""
        declared = int(request.headers.get("content-length", 0))
        if declared > self.max_body_bytes:
            raise self._too_large()
        body = bytearray()
        parts = request.stream()
        while (part := await self._next_part(parts, call)) is not None:
            body += part
            if len(body) > self.max_body_bytes:
                raise self._too_large()
            if len(body) > _UNCOUNTED_BYTES and not call.body_reservation.size_bytes:
                await call.body_reservation.grow_to(declared or self.max_body_bytes)
        call.body_reservation.resize(min(call.body_reservation.size_bytes, len(body)))
        return body

    async def _next_part(self, parts: AsyncIterator[bytes], call: CallResources) -> bytes | None:
        if not call.body_reservation.size_bytes:
            return await anext(parts, None)
        try:
            async with asyncio.timeout(self._silent_seconds):
                return await anext(parts, None)
        except TimeoutError:
            raise ApiError(f"no more of the body came for {self._silent_seconds:g} s", 408) from None

    def _too_large(self) -> ApiError:
        return ApiError(f"the body is larger than the limit of {self.max_body_bytes} bytes", 413)


def _take_json(body: bytearray) -> dict[str, Any]:
    """Parses the body, and frees its bytes."""
    content = parse_json(body)
    body.clear()
    return content


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


async def error_response(request: Request, error: Exception) -> Response:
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
    if visit := getattr(request.state, "visit", None):
        visit.error = error
        if visit.end_time:  # an unforeseen error is answered outside the route
            headers = (headers or {}) | {"X-Request-Id": visit.id}
    return json_response(error.body(), error.status, headers)
