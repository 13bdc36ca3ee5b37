"""Carries data from gateways to replicas and between nodes, as length-prefixed MessagePack on a TCP socket.

A message costs a small fraction of a Ray actor call, and the peer's death shows at once as the end of the stream. A
listener decodes nothing until the caller has presented its secret, which callers get from the controller.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Generic, Self, TypeVar

import msgspec

REPLY_TIMEOUT_SECONDS = 10  # for a handshake, or for a reply that takes no work
FILE_CHUNK_TIMEOUT_SECONDS = 60  # for each chunk of a file, which the sender must read from its disk
_BUFFER_BYTES = 4 << 20
_FILE_CHUNK_BYTES = 2 << 20
_MAX_BYTES_BETWEEN_YIELDS = 128 << 10  # how much is received before the event loop's other tasks get to run

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class Address:
    """Where a listener is, and the secret that it requires of callers."""

    host: str
    port: int
    secret: bytes = field(repr=False)


class Connection(Generic[In, Out]):
    """A socket that receives messages of type `In` and sends those of type `Out`. Leaving a `with` block closes it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming_type: object) -> None:
        self._reader = reader
        self._writer = writer
        self._decoder = msgspec.msgpack.Decoder(incoming_type)
        self._bytes_since_yield = 0

    def __enter__(self) -> "Connection[In, Out]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: Out) -> None:
        """Queues a message without waiting. It is dropped if the connection has closed."""
        if not self._writer.is_closing():
            self._writer.writelines(_frame(message))

    async def flush(self) -> None:
        """Waits while the peer is behind in reading. A sender of bulk data calls it to bound its memory."""
        await self._writer.drain()

    async def receive(self, timeout_seconds: float | None = None) -> In:
        """Returns the next message. Raises OSError if the connection ends or the timeout passes."""
        try:
            async with asyncio.timeout(timeout_seconds):
                size = int.from_bytes(await self._reader.readexactly(4), "little")
                self._bytes_since_yield += size
                message: In = self._decoder.decode(await self._reader.readexactly(size))
                return message
        except asyncio.IncompleteReadError:
            raise ConnectionError("the other side hung up") from None

    async def send_bytes(self, data: bytes | memoryview) -> None:
        """Sends bytes as they are, after a message from which the peer knows their number."""
        for start in range(0, len(data), _FILE_CHUNK_BYTES):
            if self._writer.is_closing():
                raise ConnectionError("the other side hung up")
            self._writer.write(data[start : start + _FILE_CHUNK_BYTES])
            await self.flush()

    async def send_file(self, descriptor: int, size_bytes: int, is_intact: Callable[[], bool]) -> None:
        """Sends an open file's bytes. Raises OSError, instead of sending a chunk, if `is_intact` has become false."""
        for offset in range(0, size_bytes, _FILE_CHUNK_BYTES):
            count = min(_FILE_CHUNK_BYTES, size_bytes - offset)
            chunk = await asyncio.to_thread(os.pread, descriptor, count, offset)
            if len(chunk) < count or not is_intact():
                raise OSError("the file has been written over")
            await self.send_bytes(chunk)

    async def __aiter__(self) -> AsyncIterator[In]:
        """Yields messages until the connection ends, whether cleanly or with an error."""
        with contextlib.suppress(OSError):
            while True:
                yield await self.receive()
                # Receiving a message that is already buffered never suspends, so a fast peer could starve other tasks.
                if self._bytes_since_yield > _MAX_BYTES_BETWEEN_YIELDS:
                    self._bytes_since_yield = 0
                    await asyncio.sleep(0)

    def close(self) -> None:
        """Closes the socket at once, and drops whatever has not been sent."""
        self._writer.transport.abort()


class BlockingConnection:
    """A caller's socket for bulk data, which a thread receives straight into its own buffers. Errors are OSErrors."""

    def __init__(self, address: Address) -> None:
        """Connects to a listener and presents its secret."""
        self._socket = socket.create_connection((address.host, address.port), REPLY_TIMEOUT_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(address.secret)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def send(self, message: object) -> None:
        """Sends a message."""
        self._socket.sendall(b"".join(_frame(message)))

    def receive(self, incoming_type: object, timeout_seconds: float) -> Any:
        """Returns the next message."""
        size = bytearray(4)
        self.receive_into(memoryview(size), timeout_seconds)
        data = bytearray(int.from_bytes(size, "little"))
        self.receive_into(memoryview(data), timeout_seconds)
        return msgspec.msgpack.decode(data, type=incoming_type)

    def receive_into(self, buffer: memoryview, timeout_seconds: float = FILE_CHUNK_TIMEOUT_SECONDS) -> None:
        """Fills a buffer with what the peer has given to `send_bytes`."""
        self._socket.settimeout(timeout_seconds)
        while len(buffer):
            count = self._socket.recv_into(buffer)
            if not count:
                raise ConnectionError("the other side hung up")
            buffer = buffer[count:]

    def receive_file(self, file: BinaryIO, size_bytes: int) -> None:
        """Writes what the peer has given to `send_file` to a file."""
        chunk = memoryview(bytearray(min(size_bytes, _FILE_CHUNK_BYTES)))
        while missing := size_bytes - file.tell():
            self.receive_into(chunk[:missing])
            file.write(chunk[:missing])


def _frame(message: object) -> list[bytes]:
    data = msgspec.msgpack.encode(message)
    return [len(data).to_bytes(4, "little"), data]


async def connect(address: Address, incoming_type: object) -> Connection[Any, Any]:
    """Connects to a listener and presents its secret. Replies are decoded as `incoming_type`."""
    async with asyncio.timeout(REPLY_TIMEOUT_SECONDS):
        reader, writer = await asyncio.open_connection(address.host, address.port, limit=_BUFFER_BYTES)
    writer.write(address.secret)
    return Connection(reader, writer, incoming_type)


async def listen(
    host: str, incoming_type: object, serve: Callable[[Connection[Any, Any]], Awaitable[None]]
) -> tuple[asyncio.Server, Address]:
    """Listens on a free port with a new secret, and calls `serve` for each caller that presents the secret.

    A connection is closed when `serve` returns or raises.
    """
    secret = secrets.token_bytes(32)

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            Connection[Any, Any](reader, writer, incoming_type) as connection,
            contextlib.suppress(asyncio.IncompleteReadError, OSError),
        ):
            async with asyncio.timeout(REPLY_TIMEOUT_SECONDS):
                presented = await reader.readexactly(len(secret))
            if hmac.compare_digest(presented, secret):
                await serve(connection)

    server = await asyncio.start_server(accept, host, 0, limit=_BUFFER_BYTES)
    return server, Address(host, server.sockets[0].getsockname()[1], secret)
