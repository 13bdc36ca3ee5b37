"""A call as an HTTP response."""

from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shoal.actors.gateway.call import InferenceCall
from shoal.actors.gateway.server.chunked_response import send_json, send_parts
from shoal.actors.gateway.server.http import body_chunk_message, get_raw_send, run_until_disconnect
from shoal.actors.gateway.server.sse_writer import SseWriter
from shoal.api.errors import ApiError
from shoal.api.outputs.replies import ServerSentEvents

_SSE_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class GenerationResponse(Response):
    """Nothing is sent before the first token, so a call that fails until then gets a real status code.

    `keep` is awaited when all choices have finished, before the client can know that.
    """

    def __init__(self, call: InferenceCall, pump: SseWriter, keep: Callable[[], Awaitable[None]] | None = None) -> None:
        self._call, self._reply, self._keep = call, call.reply, keep
        self._pump = pump

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._send_events if self._reply.output_processor.body.stream else self._send_whole
        await run_until_disconnect(answer(scope, receive, send), scope, receive)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in self._call.iter_updates():
            pass
        if self._keep:
            await self._keep()
        await send_json(self._reply.build_body(), scope, receive, send)

    async def _send_events(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = self._call
        reply = self._reply
        started = False
        unsent = b""
        try:
            async with call.running():
                events = call.encode_events(await call.wait_for_outputs())
                await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
                started = True
                unsent = await self._send_most(events, send)
                while call.num_unfinished and not call.error:
                    await send(body_chunk_message(unsent))
                    unsent = b""
                    events = await self._pump.stream_events(call, get_raw_send(scope))
                    await call.time_slicer.wait_for_turn(urgent=isinstance(events, bytes))
                    unsent = await self._send_most(events, send)
                if call.error and (call.num_unfinished or call.is_truncated):
                    raise call.error
                if self._keep:
                    await self._keep()
            last = reply.build_final_chunks()
        except ApiError as error:
            if not started:
                raise
            last = [reply.build_error_chunk(error)]
        events = reply.encode_events(last)
        if not isinstance(events, bytes):
            await send(body_chunk_message(unsent))
            unsent = b""
        unsent += await self._send_most(events, send)
        end = b"" if reply.has_named_events else b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": unsent + end})

    async def _send_most(self, events: ServerSentEvents, send: Send) -> bytes:
        """Sends long events in pieces, and returns what is left, which is enough for one write at most."""
        return events if isinstance(events, bytes) else await send_parts(events, send, self._call.time_slicer)
