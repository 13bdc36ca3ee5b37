"""Sends an `InferenceCall`'s result over HTTP, as one JSON body or as server-sent events."""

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
    """The response that runs a call, and aborts it if the client disconnects.

    Nothing is sent before the first token, so a call that fails before then gets a real status code. `on_finished` is
    awaited once all choices have finished, before the client can know that. Routes use it to store the conversation.
    """

    def __init__(
        self, call: InferenceCall, sse_writer: SseWriter, on_finished: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self._call = call
        self._reply = call.reply
        self._on_finished = on_finished
        self._sse_writer = sse_writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self._send_events if self._reply.output_processor.body.stream else self._send_whole
        await run_until_disconnect(respond(scope, receive, send), scope, receive)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the call to its end, and sends one JSON body."""
        async for _ in self._call.iter_updates():
            pass
        if self._on_finished:
            await self._on_finished()
        await send_json(self._reply.build_body(), scope, receive, send)

    async def _send_events(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Streams the call. This task sends the first, the last and any long events; `SseWriter` sends the rest.

        Long events are those that are too large to encode at once, and so come as an iterator rather than as bytes.
        """
        call = self._call
        reply = self._reply
        # Whether the status line has been sent, after which an error can only be reported as an event.
        started = False
        unsent = b""
        try:
            async with call.running():
                events = call.encode_events(await call.wait_for_outputs())
                await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
                started = True
                unsent = await self._send_long_events(events, send)
                while call.num_unfinished and not call.error:
                    await send(body_chunk_message(unsent))
                    unsent = b""
                    events = await self._sse_writer.stream_events(call, get_raw_send(scope))
                    await call.time_slicer.wait_for_turn(urgent=isinstance(events, bytes))
                    unsent = await self._send_long_events(events, send)
                if call.error and (call.num_unfinished or call.is_truncated):
                    raise call.error
                if self._on_finished:
                    await self._on_finished()
            final_chunks = reply.build_final_chunks()
        except ApiError as error:
            if not started:
                raise
            final_chunks = [reply.build_error_chunk(error)]
        events = reply.encode_events(final_chunks)
        if not isinstance(events, bytes):
            await send(body_chunk_message(unsent))
            unsent = b""
        unsent += await self._send_long_events(events, send)
        terminator = b"" if reply.has_named_events else b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": unsent + terminator})

    async def _send_long_events(self, events: ServerSentEvents, send: Send) -> bytes:
        """Sends long events in chunks, and returns the unsent remainder, which fits in one write."""
        return events if isinstance(events, bytes) else await send_parts(events, send, self._call.time_slicer)
