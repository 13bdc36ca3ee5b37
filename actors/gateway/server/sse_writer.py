"""Writes the server-sent events of all a gateway's streamed calls, in one batch for each engine step.

A step brings one token for each of hundreds of calls. Waking each call's task would alternate Python code with socket
system calls, and neither would stay in the CPU's caches. So the writer first encodes every call's events and then
writes them all. A call's task sleeps until the call ends or its client falls behind.
"""

import asyncio
import functools
import time
import types
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from typing import Any, Protocol, cast

from starlette.types import Send

from shoal.actors.gateway.server.http import body_chunk_message
from shoal.api.errors import ApiError
from shoal.api.outputs.output_processor import ChoiceState
from shoal.api.outputs.replies import ServerSentEvents

SendCoroutine = Coroutine[Any, Any, None]

_FLUSH_SECONDS = 0.02  # encoding time after which the remaining calls wait for the event loop's next iteration


class StreamedCall(Protocol):
    """The part of `InferenceCall` that the writer uses. That class documents the members."""

    num_unfinished: int

    @property
    def error(self) -> ApiError | None: ...

    def set_output_callback(self, callback: Callable[[], None] | None) -> None: ...

    def process_outputs(self) -> list[ChoiceState]: ...

    def encode_events(self, updated: list[ChoiceState]) -> ServerSentEvents: ...


@dataclass(frozen=True, slots=True)
class _BlockedWrite:
    """A write that found its socket full, and that the call's task must finish."""

    write: SendCoroutine


@dataclass(eq=False, slots=True)
class _SseSubscription:
    """A call whose events the writer is sending while the call's task sleeps."""

    call: StreamedCall
    send: Send
    # Wakes the task with what it must send itself: the call's last events, long events, or a blocked write.
    handed_back: "asyncio.Future[ServerSentEvents | _BlockedWrite]"


class SseWriter:
    """Batches the encoding and writing of events. One instance serves all of a gateway's calls."""

    def __init__(self) -> None:
        self._due: dict[_SseSubscription, None] = {}  # an ordered set of the calls that may have new outputs

    async def stream_events(self, call: StreamedCall, send: Send) -> ServerSentEvents:
        """Sends a call's events until it finishes, fails or has long events. Returns the events that are still unsent.

        While a write is blocked the call's outputs accumulate, so a slow client gets fewer, larger events.
        """
        try:
            while True:
                subscription = _SseSubscription(call, send, asyncio.get_running_loop().create_future())
                call.set_output_callback(functools.partial(self._mark_due, subscription))
                self._mark_due(subscription)
                result = await subscription.handed_back
                if not isinstance(result, _BlockedWrite):
                    return result
                call.set_output_callback(None)
                await result.write
        finally:
            call.set_output_callback(None)

    def _mark_due(self, subscription: _SseSubscription) -> None:
        """Adds a call to the next flush. The first call that is added schedules that flush."""
        if not self._due:
            subscription.handed_back.get_loop().call_soon(self._flush)
        self._due[subscription] = None

    def _flush(self) -> None:
        """Encodes the events of every due call, and then writes them."""
        due = self._due
        self._due = {}
        writes = []
        deadline = time.monotonic() + _FLUSH_SECONDS
        for subscription in due:
            if subscription.handed_back.done():
                continue
            if time.monotonic() > deadline:
                self._mark_due(subscription)
                continue
            call = subscription.call
            try:
                events = call.encode_events(call.process_outputs())
            except Exception as error:  # it must not affect the other calls
                subscription.handed_back.set_exception(error)
                continue
            if not call.num_unfinished or call.error or type(events) is not bytes:
                subscription.handed_back.set_result(events)
            elif events:
                writes.append((subscription, events))

        for subscription, events in writes:
            sending = cast(SendCoroutine, subscription.send(body_chunk_message(events)))
            try:
                # Step the coroutine by hand, without a task. It normally finishes at once and raises StopIteration. If
                # the socket is full, it yields what it waits for, and the call's own task finishes the write.
                awaited = sending.send(None)
            except StopIteration:
                continue
            except Exception as error:
                subscription.handed_back.set_exception(error)
            else:
                subscription.handed_back.set_result(_BlockedWrite(_resume(sending, awaited)))


@types.coroutine
def _resume(sending: SendCoroutine, awaited: object) -> Generator[Any, None, None]:
    """Lets a task finish a coroutine that was started outside any task, and has stopped at `awaited`."""
    yield awaited
    yield from sending.__await__()
