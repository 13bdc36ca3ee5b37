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

from shoal.actors.gateway.stream import Stream
from shoal.api.errors import ApiError
from shoal.api.job import Job
from shoal.api.schemas import Conversation

HUNG_UP = 499  # nginx's status for a client that left

_REQUEST_ID = re.compile(r"[!-~]{1,128}")


@dataclass(eq=False)
class Visit:
    route: str
    id: str  # the client may have chosen it, so it is no key
    headers: Mapping[str, str]
    arrived: float = field(default_factory=time.monotonic)
    began_ns: int = field(default_factory=time.time_ns)  # the same moment
    ended: float = 0.0
    tenant: str | None = None
    status: int = HUNG_UP
    error: ApiError | None = None  # its message may quote the client
    job: Job | None = None
    streams: list[Stream] = field(default_factory=list)
    trace_id: str | None = None
    unread: Sequence[str] = ()  # the options without effect, of a call that has no job

    def reply_headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(b"x-request-id", self.id.encode())]
        body = self.job.body if self.job else None
        unread = body.unread if isinstance(body, Conversation) else self.unread
        if unread:
            headers.append((b"x-shoal-unread", ", ".join(unread).encode()))
        return headers

    def usage(self) -> dict[str, int]:
        begun = [(one, one.start) for one in (self.job.choices.values() if self.job else ()) if one.start]
        return {
            "prompt_tokens": sum(len(choice.prompt.tokens) for choice, _ in begun if not choice.nth),
            "cached_tokens": sum(start.cached_tokens for choice, start in begun if not choice.nth),
            "completion_tokens": sum(choice.generated for choice, _ in begun),
        }

    def finish_reasons(self) -> list[str]:
        return sorted({one.outcome for one in (self.job.choices.values() if self.job else ()) if one.outcome})

    def time_to_first_token(self) -> float | None:
        first = min((leg.answered for stream in self.streams for leg in stream.legs if leg.answered), default=None)
        return first and first - self.arrived


class Witness(Protocol):
    def note(self, visit: Visit) -> None:
        """It must not block."""

    def close(self) -> None:
        """Passes on what it still holds."""


@contextlib.contextmanager
def visiting(witnesses: Sequence[Witness], route: str, headers: Mapping[str, str]) -> Iterator[Visit]:
    given = headers.get("x-request-id", "")
    visit = Visit(route, given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex, headers)
    try:
        yield visit
    except Exception as error:
        visit.error = error if isinstance(error, ApiError) else ApiError("", 500)
        raise
    finally:
        visit.ended, visit.status = time.monotonic(), visit.error.status if visit.error else visit.status
        for witness in witnesses:
            try:
                witness.note(visit)
            except Exception:
                logging.getLogger("shoal").exception("request %s could not be recorded", visit.id)


class Visited:
    """Middleware for one route, whose handler finds the visit in `request.state`."""

    def __init__(self, app: ASGIApp, witnesses: Sequence[Witness], path: str) -> None:
        self._app, self._witnesses, self._path = app, witnesses, path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = HUNG_UP

        async def watch(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *visit.reply_headers()]
            elif not message.get("more_body"):
                visit.status = status
            await send(message)

        with visiting(self._witnesses, f"{scope['method']} {self._path}", Headers(scope=scope)) as visit:
            scope["state"] = {**scope.get("state", {}), "visit": visit}
            await self._app(scope, receive, watch)
