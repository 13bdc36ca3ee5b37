"""A call as an HTTP response."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shoal.actors.gateway.call import Call
from shoal.actors.gateway.event_pump import EventPump
from shoal.actors.gateway.http import body_part, json_response, server_send
from shoal.api.errors import ApiError

_SSE_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Generation(Response):
    """Nothing is sent before the first token, so a call that fails until then gets a real status code.

    `keep` is awaited when all choices have finished, before the client can know that.
    """

    def __init__(self, call: Call, pump: EventPump, keep: Callable[[], Awaitable[None]] | None = None) -> None:
        self._call, self._reply, self._keep = call, call.reply, keep
        self._pump = pump

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._send_events if self._reply.job.body.stream else self._send_whole
        answering = asyncio.create_task(answer(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect is left
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await answering

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in self._call.progress():
            pass
        if self._keep:
            await self._keep()
        response = await asyncio.to_thread(lambda: json_response(self._reply.whole()))  # logprobs can be many
        await response(scope, receive, send)

    async def _send_events(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = self._call
        reply = self._reply
        started = False
        try:
            async with call.running():
                moved = await call.next_news()
                await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
                started = True
                events = b"".join(map(reply.events, moved))
                if call.left:
                    await send(body_part(events))
                    events = await self._pump.relay(call, server_send(scope))
                if call.left and call.error:
                    await send(body_part(events))
                    raise call.error
                if self._keep:
                    await self._keep()
            events += b"".join(map(reply.event, reply.last_chunks()))
        except ApiError as error:
            if not started:
                raise
            events = reply.event(reply.failure(error))
        end = b"" if reply.names_events else b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": events + end})
