"""One call to a client route, as the log and the traces tell of it. They are told at its end, and of no text."""

import contextlib
import logging
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.actors.gateway.routing.stream import RequestStream
from shoal.api.errors import ApiError
from shoal.api.outputs.output_processor import OutputProcessor
from shoal.api.protocol.openai import Conversation

CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that left

_REQUEST_ID = re.compile(r"[!-~]{1,128}")


@dataclass(eq=False)
class RequestContext:
    route: str
    id: str  # the client may have chosen it, so it is no key
    headers: Mapping[str, str]
    arrival_time: float = field(default_factory=time.monotonic)
    arrival_unix_ns: int = field(default_factory=time.time_ns)  # the same moment
    end_time: float = 0.0
    tenant: str | None = None
    status: int = CLIENT_CLOSED_REQUEST
    error: ApiError | None = None  # its message may quote the client
    job: OutputProcessor | None = None
    streams: list[RequestStream] = field(default_factory=list)
    trace_id: str | None = None
    ignored_options: Sequence[str] = ()  # the options without effect, of a call that has no job

    def reply_headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(b"x-request-id", self.id.encode())]
        body = self.job.body if self.job else None
        unread = body.ignored_options if isinstance(body, Conversation) else self.ignored_options
        if unread:
            headers.append((b"x-shoal-unread", ", ".join(unread).encode()))
        return headers

    def usage(self) -> dict[str, int]:
        begun = [(one, one.start_info) for one in (self.job.choices.values() if self.job else ()) if one.start_info]
        return {
            "prompt_tokens": sum(len(choice.prompt.tokens) for choice, _ in begun if not choice.sample_index),
            "cached_tokens": sum(start.cached_tokens for choice, start in begun if not choice.sample_index),
            "completion_tokens": sum(choice.num_output_tokens for choice, _ in begun),
        }

    def finish_reasons(self) -> list[str]:
        return sorted(
            {
                one.chat_finish_reason
                for one in (self.job.choices.values() if self.job else ())
                if one.chat_finish_reason
            }
        )

    def time_to_first_token(self) -> float | None:
        first = min(
            (leg.first_output_time for stream in self.streams for leg in stream.attempts if leg.first_output_time),
            default=None,
        )
        return first and first - self.arrival_time


class RequestObserver(Protocol):
    def on_request_end(self, visit: RequestContext) -> None:
        """It must not block."""

    def close(self) -> None:
        """Passes on what it still holds."""


@contextlib.contextmanager
def track_request(
    witnesses: Sequence[RequestObserver], route: str, headers: Mapping[str, str]
) -> Iterator[RequestContext]:
    given = headers.get("x-request-id", "")
    visit = RequestContext(route, given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex, headers)
    try:
        yield visit
    except Exception as error:
        visit.error = error if isinstance(error, ApiError) else ApiError("", 500)
        raise
    finally:
        visit.end_time, visit.status = time.monotonic(), visit.error.status if visit.error else visit.status
        for witness in witnesses:
            try:
                witness.on_request_end(visit)
            except Exception:
                logging.getLogger("shoal").exception("request %s could not be recorded", visit.id)


class RequestContextMiddleware:
    """Middleware for one route, whose handler finds the visit in `request.state`."""

    def __init__(self, app: ASGIApp, witnesses: Sequence[RequestObserver], path: str) -> None:
        self._app, self._witnesses, self._path = app, witnesses, path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = CLIENT_CLOSED_REQUEST

        async def watch(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *visit.reply_headers()]
            elif not message.get("more_body"):
                visit.status = status
            await send(message)

        with track_request(self._witnesses, f"{scope['method']} {self._path}", Headers(scope=scope)) as visit:
            scope["state"] = {**scope.get("state", {}), "visit": visit}
            await self._app(scope, receive, watch)
