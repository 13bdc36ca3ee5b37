"""Collects the facts about one call to a client route, for the metrics, the request log and the traces.

Observers receive the context when the call ends. They record no prompt or output text.
"""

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
from shoal.api.outputs.output_processor import ChoiceState, OutputProcessor
from shoal.api.protocol.openai import Conversation

CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that left

_REQUEST_ID = re.compile(r"[!-~]{1,128}")


@dataclass(eq=False)
class RequestContext:
    """What is known about one call. The middleware creates it, and the route and the `InferenceCall` fill it in."""

    route: str
    id: str  # the client may have chosen it, so it need not be unique
    headers: Mapping[str, str]
    arrival_time: float = field(default_factory=time.monotonic)
    arrival_unix_ns: int = field(default_factory=time.time_ns)  # the same moment, by the wall clock
    end_time: float = 0.0
    tenant: str | None = None
    status: int = CLIENT_CLOSED_REQUEST
    error: ApiError | None = None  # its message may quote the client
    output_processor: OutputProcessor | None = None  # None unless the call runs inference
    streams: list[RequestStream] = field(default_factory=list)
    trace_id: str | None = None
    ignored_options: Sequence[str] = ()  # options that had no effect, for a call without an output processor

    def reply_headers(self) -> list[tuple[bytes, bytes]]:
        """Returns the headers that give the client its request id and the options that were ignored."""
        headers = [(b"x-request-id", self.id.encode())]
        body = self.output_processor.body if self.output_processor else None
        ignored = body.ignored_options if isinstance(body, Conversation) else self.ignored_options
        if ignored:
            headers.append((b"x-shoal-unread", ", ".join(ignored).encode()))
        return headers

    def choices(self) -> list[ChoiceState]:
        """Returns the call's choices, of which there are none unless it runs inference."""
        return list(self.output_processor.choices.values()) if self.output_processor else []

    def usage(self) -> dict[str, int]:
        """Returns the token counts of the choices that started. A prompt with several samples counts once."""
        usage = {"prompt_tokens": 0, "cached_tokens": 0, "completion_tokens": 0}
        for choice in self.choices():
            if not choice.prefill_result:
                continue
            usage["completion_tokens"] += choice.num_output_tokens
            if not choice.sample_index:
                usage["prompt_tokens"] += len(choice.prompt.tokens)
                usage["cached_tokens"] += choice.prefill_result.cached_tokens
        return usage

    def finish_reasons(self) -> list[str]:
        """Returns the distinct finish reasons of the call's choices, sorted."""
        return sorted({choice.chat_finish_reason for choice in self.choices() if choice.chat_finish_reason})

    def time_to_first_token(self) -> float | None:
        """Returns the seconds from the call's arrival to its first output, or None if it had none."""
        attempts = (attempt for stream in self.streams for attempt in stream.attempts)
        times = [attempt.first_output_time for attempt in attempts if attempt.first_output_time]
        return min(times) - self.arrival_time if times else None


class RequestObserver(Protocol):
    """Receives every finished call. The metrics, the request log and the tracer implement this."""

    def on_request_end(self, context: RequestContext) -> None:
        """Records a finished call. It runs on the event loop, so it must not block."""

    def close(self) -> None:
        """Flushes any buffered records."""


@contextlib.contextmanager
def track_request(
    observers: Sequence[RequestObserver], route: str, headers: Mapping[str, str]
) -> Iterator[RequestContext]:
    """Provides a new call's context, and passes it to each observer on exit."""
    client_id = headers.get("x-request-id", "")
    request_id = client_id if _REQUEST_ID.fullmatch(client_id) else uuid.uuid4().hex
    context = RequestContext(route, request_id, headers)
    try:
        yield context
    except Exception as error:
        context.error = error if isinstance(error, ApiError) else ApiError("", 500)
        raise
    finally:
        context.end_time = time.monotonic()
        if context.error:
            context.status = context.error.status
        for observer in observers:
            try:
                observer.on_request_end(context)
            except Exception:
                logging.getLogger("shoal").exception("request %s could not be recorded", context.id)


class RequestContextMiddleware:
    """Tracks each call to one route, and puts its `RequestContext` in `request.state` for the handler."""

    def __init__(self, app: ASGIApp, observers: Sequence[RequestObserver], path: str) -> None:
        self._app = app
        self._observers = observers
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = CLIENT_CLOSED_REQUEST

        async def send_and_record(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *context.reply_headers()]
            elif not message.get("more_body"):
                context.status = status
            await send(message)

        with track_request(self._observers, f"{scope['method']} {self._path}", Headers(scope=scope)) as context:
            scope["state"] = {**scope.get("state", {}), "context": context}
            await self._app(scope, receive, send_and_record)
