"""Sends the events of all a gateway's streamed calls, in one go for each step of an engine.

A step brings one token for each of hundreds of calls. Waking each call's task would alternate Python with a socket's
system call, and neither would stay in the processor's caches. So the pump first encodes every call's events and then
writes them all, and a call's task sleeps until the call ends or its client falls behind.
"""

import asyncio
import functools
import time
import types
from collections.abc import Coroutine, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from starlette.types import Send

from shoal.actors.gateway.server.http import body_chunk_message
from shoal.api.outputs.replies import ServerSentEvents

if TYPE_CHECKING:
    from shoal.actors.gateway.call import InferenceCall

SendCoroutine = Coroutine[Any, Any, None]

_FLUSH_SECONDS = 0.02  # of encoding, after which the other calls wait for the loop's next turn


@dataclass(frozen=True, slots=True)
class _BlockedWrite:
    write: SendCoroutine


@dataclass(eq=False, slots=True)
class _SseSubscription:
    call: "InferenceCall"
    send: Send
    # What its task awaits: the call's last events, long ones, or a write that has blocked.
    handed_back: "asyncio.Future[ServerSentEvents | _BlockedWrite]"


class SseWriter:
    def __init__(self) -> None:
        self._due: dict[_SseSubscription, None] = {}  # in order; each may have news

    async def stream_events(self, call: "InferenceCall", send: Send) -> ServerSentEvents:
        """Sends a call's events until it finishes, fails or has long ones, and returns those unsent.

        While a write is blocked the call's outputs wait, so a slow client gets fewer, larger events.
        """
        try:
            while True:
                outlet = _SseSubscription(call, send, asyncio.get_running_loop().create_future())
                call.set_output_callback(functools.partial(self._note, outlet))
                self._note(outlet)
                result = await outlet.handed_back
                if not isinstance(result, _BlockedWrite):
                    return result
                call.set_output_callback(None)
                await result.write
        finally:
            call.set_output_callback(None)

    def _note(self, outlet: _SseSubscription) -> None:
        if not self._due:
            outlet.handed_back.get_loop().call_soon(self._flush)
        self._due[outlet] = None

    def _flush(self) -> None:
        due = self._due
        self._due = {}
        writes = []
        postpone_at = time.monotonic() + _FLUSH_SECONDS
        for outlet in due:
            if outlet.handed_back.done():
                continue
            if time.monotonic() > postpone_at:
                self._note(outlet)
                continue
            call = outlet.call
            try:
                events = call.encode_events(call.process_outputs())
            except Exception as error:  # it is this call's alone
                outlet.handed_back.set_exception(error)
                continue
            if not call.num_unfinished or call.error or type(events) is not bytes:
                outlet.handed_back.set_result(events)
            elif events:
                writes.append((outlet, events))

        for outlet, events in writes:
            sending = cast(SendCoroutine, outlet.send(body_chunk_message(events)))
            try:
                awaited = sending.send(None)  # this runs the whole write, unless the socket is full
            except StopIteration:
                continue
            except Exception as error:
                outlet.handed_back.set_exception(error)
            else:
                outlet.handed_back.set_result(_BlockedWrite(_resume(sending, awaited)))


@types.coroutine
def _resume(sending: SendCoroutine, awaited: object) -> Generator[Any, None, None]:
    """Lets a task finish a coroutine that was started outside any task, and has stopped at `awaited`."""
    yield awaited
    yield from sending.__await__()
