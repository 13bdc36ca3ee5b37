"""One call, from its submission to its last byte."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shoal.actors.gateway.accounts import Account
from shoal.actors.gateway.dispatch import Dispatcher
from shoal.actors.gateway.http import json_response
from shoal.actors.gateway.metrics import CallMeter
from shoal.actors.gateway.stream import Stream
from shoal.api.errors import ApiError
from shoal.api.job import Choice
from shoal.api.replies import Json, Reply

_SSE_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Generation(Response):
    """Nothing is sent before the first token, so a call that fails until then gets a real status code."""

    def __init__(self, reply: Reply, dispatcher: Dispatcher, account: Account, meter: CallMeter) -> None:
        self._reply, self._dispatcher, self._account, self._meter = reply, dispatcher, account, meter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = self._dispatcher.open(self._reply.job.requests(), self._account)
        deadline = self._set_deadline(stream)
        if self._reply.job.body.stream:
            answering = asyncio.create_task(self._send_events(stream, send))
        else:
            answering = asyncio.create_task(self._send_whole(stream, scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect is left
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
            if deadline:
                deadline.cancel()
            self._dispatcher.abort(stream, list(stream.unfinished))
            self._meter.close()
        with contextlib.suppress(asyncio.CancelledError):
            await answering

    def _set_deadline(self, stream: Stream) -> asyncio.TimerHandle | None:
        if not (seconds := self._reply.job.body.timeout):
            return None
        late = ApiError(f"the call did not finish within its timeout of {seconds:g} s", 504, code="deadline_exceeded")
        return asyncio.get_running_loop().call_later(seconds, self._dispatcher.fail, stream, late)

    async def _progress(self, stream: Stream) -> AsyncIterator[list[Choice]]:
        job = self._reply.job
        left = len(job.choices)
        while left:
            moved = job.feed(await stream.outputs())
            self._meter.observe(moved)
            if finished := [choice.request.id for choice in moved if choice.finish_reason]:
                left -= len(finished)
                self._dispatcher.abort(stream, finished)  # the engine knows nothing of stop strings
            if moved:
                yield moved

    async def _send_whole(self, stream: Stream, scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in self._progress(stream):
            pass
        response = await asyncio.to_thread(lambda: json_response(self._reply.whole()))  # logprobs can be many
        await response(scope, receive, send)

    async def _send_events(self, stream: Stream, send: Send) -> None:
        started = False
        try:
            async for moved in self._progress(stream):
                if not started:
                    await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
                    started = True
                body = _events(map(self._reply.chunk, moved))
                await send({"type": "http.response.body", "body": body, "more_body": True})
            last = self._reply.last_chunks()
        except ApiError as error:
            if not started:
                raise
            last = [error.body()]
        await send({"type": "http.response.body", "body": _events(last) + b"data: [DONE]\n\n"})


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)
