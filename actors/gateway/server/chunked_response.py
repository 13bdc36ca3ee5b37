"""Sending a large reply in pieces: each is built in a turn of its own, and only once the client has room for it."""

import time
from collections.abc import Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shoal.actors.gateway.server.http import body_chunk_message, get_call_resources, run_until_disconnect
from shoal.actors.gateway.server.time_slicer import SLICE_SECONDS, TimeSlicer
from shoal.api.serialization.json_writer import iter_json_chunks

WRITE_BYTES = 256 << 10


async def collect_chunk(parts: Iterator[bytes], turns: TimeSlicer) -> tuple[bytes, bool]:
    """Builds enough parts for one write. Returns them joined, and whether they were the last."""
    gathered = []
    size = 0
    pause_at = time.monotonic() + SLICE_SECONDS
    for part in parts:
        gathered.append(part)
        size += len(part)
        if size >= WRITE_BYTES:
            return b"".join(gathered), False
        if time.monotonic() > pause_at:
            await turns.wait_for_turn()
            pause_at = time.monotonic() + SLICE_SECONDS
    return b"".join(gathered), True


async def send_parts(parts: Iterator[bytes], send: Send, turns: TimeSlicer) -> bytes:
    """Sends the parts within a body that has begun, and returns the last of them unsent."""
    while True:
        data, ended = await collect_chunk(parts, turns)
        if ended:
            return data
        await _send_in_writes(data, send, turns)


async def _send_in_writes(data: bytes, send: Send, turns: TimeSlicer) -> None:
    """One part can be many megabytes, if it is one long string."""
    for start in range(0, len(data), 2 * WRITE_BYTES):
        await send(body_chunk_message(data[start : start + 2 * WRITE_BYTES]))
        await turns.wait_for_turn()


async def send_json(content: object, scope: Scope, receive: Receive, send: Send) -> None:
    """Sends a whole response. A short one has a Content-Length, and a long one is chunked."""
    turns = get_call_resources(scope).time_slicer
    parts = iter_json_chunks(content)
    data, ended = await collect_chunk(parts, turns)
    if ended:
        await Response(data, media_type="application/json")(scope, receive, send)
        return
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
    await _send_in_writes(data, send, turns)
    await send({"type": "http.response.body", "body": await send_parts(parts, send, turns)})


class ChunkedJsonResponse(Response):
    """A response whose content may hold `Lazy` arrays."""

    def __init__(self, content: object) -> None:
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await run_until_disconnect(send_json(self._content, scope, receive, send), scope, receive)
