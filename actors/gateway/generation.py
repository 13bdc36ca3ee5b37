"""A call as an HTTP response."""

from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shoal.actors.gateway.call import Call
from shoal.actors.gateway.event_pump import EventPump
from shoal.actors.gateway.http import body_part, server_send, until_disconnect
from shoal.actors.gateway.sending import send_json, send_parts
from shoal.api.errors import ApiError
from shoal.api.replies import Events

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
        await until_disconnect(answer(scope, receive, send), scope, receive)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in self._call.progress():
            pass
        if self._keep:
            await self._keep()
        await send_json(self._reply.content(), scope, receive, send)

    async def _send_events(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = self._call
        reply = self._reply
        started = False
        unsent = b""
        try:
            async with call.running():
                events = call.events(await call.next_news())
                await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
                started = True
                unsent = await self._send_most(events, send)
                while call.left and not call.error:
                    await send(body_part(unsent))
                    unsent = b""
                    events = await self._pump.relay(call, server_send(scope))
                    await call.turns.take(urgent=isinstance(events, bytes))
                    unsent = await self._send_most(events, send)
                if call.error and (call.left or call.cut_short):
                    raise call.error
                if self._keep:
                    await self._keep()
            last = reply.last_chunks()
        except ApiError as error:
            if not started:
                raise
            last = [reply.failure(error)]
        events = reply.as_events(last)
        if not isinstance(events, bytes):
            await send(body_part(unsent))
            unsent = b""
        unsent += await self._send_most(events, send)
        end = b"" if reply.names_events else b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": unsent + end})

    async def _send_most(self, events: Events, send: Send) -> bytes:
        """Sends long events in pieces, and returns what is left, which is enough for one write at most."""
        return events if isinstance(events, bytes) else await send_parts(events, send, self._call.turns)
