"""HTTP plumbing: bounded bodies in, JSON and OpenAI's errors out, and the listening socket."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.api.errors import ApiError, quoted
from shoal.api.parsing import is_costly, may_fetch, parse_json
from shoal.configs.errors import StartupError

_INLINE_BYTES = 32 << 10  # a larger body is worked on in a thread, so that streams keep flowing
_SERVER_SEND = "shoal.server_send"  # a key in a request's scope

T = TypeVar("T")
Handler = Callable[[Request], Awaitable[Response]]


def bind(host: str, port: int, shared: bool = False, flags: str = "--port or --host") -> socket.socket:
    """Listeners that are all `shared` can have one port, and the kernel deals connections out among them."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=4096, reuse_port=shared)
    except (OSError, UnicodeError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise StartupError(f"cannot listen on {host}:{port}: {cause}; choose another {flags}") from None


def keeping_server_send(app: ASGIApp) -> ASGIApp:
    """Wraps the outermost application, so that `server_send` works within it."""

    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SERVER_SEND] = send
        try:
            await app(scope, receive, send)
        finally:
            del scope[_SERVER_SEND]  # it refers to the scope, and the cycle would keep the whole call in memory

    return run


def server_send(scope: Scope) -> Send:
    """Returns the HTTP server's own `send`, for the middle of a streamed body.

    Four layers of middleware wrap the `send` that a response is given, and each would cost every token a coroutine.
    They look only at a response's first and last messages, which must still go through them.
    """
    send: Send = scope[_SERVER_SEND]
    return send


def body_part(data: bytes) -> Message:
    """Returns the ASGI message for a part of a streamed body that is not its last."""
    return {"type": "http.response.body", "body": data, "more_body": True}


class BodyReader:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        # Few, because tokenizing takes hundreds of bytes a character; and its own, so that a queue
        # of large bodies delays nothing else.
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="large-body")
        self._helpers = ThreadPoolExecutor(4, thread_name_prefix="small-body")
        self._fetchers = ThreadPoolExecutor(8, thread_name_prefix="images")

    async def read(self, request: Request, work: Callable[[dict[str, Any]], T], optional: bool = False) -> T:
        too_large = ApiError(f"the body is larger than the limit of {self.limit} bytes", 413)
        if int(request.headers.get("content-length", 0)) > self.limit:
            raise too_large
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > self.limit:
                raise too_large

        def parse() -> dict[str, Any]:
            return parse_json(bytes(body)) if body or not optional else {}

        if len(body) > _INLINE_BYTES:
            return await self.run(lambda: work(parse()), len(body), fetches=b";base64," in body)
        content = parse()
        return await self.run(lambda: work(content), len(body), is_costly(content), may_fetch(content))

    async def run(self, work: Callable[[], T], size: int, costly: bool = True, fetches: bool = False) -> T:
        """On that many bytes."""
        if size <= _INLINE_BYTES and not (costly or fetches):
            return work()
        threads = self._fetchers if fetches else self._threads if size > _INLINE_BYTES else self._helpers
        return await asyncio.wrap_future(threads.submit(work))


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


async def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {quoted(request.scope['path'])}", error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("the body was cut short")
    elif not isinstance(error, ApiError):
        error = ApiError("the server met an error of its own; its log has the details", 500)
    retry = {"Retry-After": str(error.retry_after)}
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: retry, 503: retry}.get(error.status)
    if visit := getattr(request.state, "visit", None):
        visit.error = error
        if visit.ended:  # an unforeseen error is answered outside the route
            headers = (headers or {}) | {"X-Request-Id": visit.id}
    return json_response(error.body(), error.status, headers)
