"""Sends a large reply in chunks, each of which is built only once the client has room for it.

The event loop runs other work between chunks.
"""

import time
from collections.abc import Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shoal.actors.gateway.server.http import body_chunk_message, get_call_resources, run_until_disconnect
from shoal.actors.gateway.server.time_slicer import SLICE_SECONDS, TimeSlicer
from shoal.api.serialization.json_writer import iter_json_chunks

WRITE_BYTES = 256 << 10


async def collect_chunk(parts: Iterator[bytes], time_slicer: TimeSlicer) -> tuple[bytes, bool]:
    """Builds enough parts for one write. Returns them joined, and whether `parts` is exhausted."""
    gathered = []
    size = 0
    pause_at = time.monotonic() + SLICE_SECONDS
    for part in parts:
        gathered.append(part)
        size += len(part)
        if size >= WRITE_BYTES:
            return b"".join(gathered), False
        if time.monotonic() > pause_at:
            await time_slicer.wait_for_turn()
            pause_at = time.monotonic() + SLICE_SECONDS
    return b"".join(gathered), True


async def send_parts(parts: Iterator[bytes], send: Send, time_slicer: TimeSlicer) -> bytes:
    """Sends parts as chunks of a response that has already started. Returns the last chunk, unsent."""
    while True:
        data, is_last = await collect_chunk(parts, time_slicer)
        if is_last:
            return data
        await _send_in_writes(data, send, time_slicer)


async def _send_in_writes(data: bytes, send: Send, time_slicer: TimeSlicer) -> None:
    """Sends data in writes of bounded size. A single part can be many megabytes, if it is one long string."""
    for start in range(0, len(data), 2 * WRITE_BYTES):
        await send(body_chunk_message(data[start : start + 2 * WRITE_BYTES]))
        await time_slicer.wait_for_turn()


async def send_json(content: object, scope: Scope, receive: Receive, send: Send) -> None:
    """Sends a whole response. A short one has a Content-Length, and a long one is chunked."""
    time_slicer = get_call_resources(scope).time_slicer
    parts = iter_json_chunks(content)
    data, is_last = await collect_chunk(parts, time_slicer)
    if is_last:
        await Response(data, media_type="application/json")(scope, receive, send)
        return
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
    await _send_in_writes(data, send, time_slicer)
    await send({"type": "http.response.body", "body": await send_parts(parts, send, time_slicer)})


class ChunkedJsonResponse(Response):
    """A JSON response that is encoded as it is sent, so its content may hold lazily built arrays."""

    def __init__(self, content: object) -> None:
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await run_until_disconnect(send_json(self._content, scope, receive, send), scope, receive)
