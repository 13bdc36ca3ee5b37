"""The data paths, from gateway to replica and between replicas: length-prefixed MessagePack on a TCP socket.

A message costs a small part of an actor call, and the other side's death shows at once as the end of the
stream. Nothing is decoded until the caller has shown the listener's secret, which it gets from the controller.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Generic, TypeVar

import msgspec

REPLY_TIMEOUT_SECONDS = 10  # for a handshake, or for a reply that takes no work
_BUFFER = _PIECE = 4 << 20
_TURN_BYTES = 128 << 10  # of messages that are taken in one turn of the event loop

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    secret: bytes = field(repr=False)


class Connection(Generic[In, Out]):
    """A context manager, which cuts it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: object) -> None:
        self._reader, self._writer = reader, writer
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._taken = 0  # bytes, since other tasks last surely had a turn

    def __enter__(self) -> "Connection[In, Out]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: Out) -> None:
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode(message)
            self._writer.writelines([len(data).to_bytes(4, "little"), data])

    async def flush(self) -> None:
        """For bulk data: waits while the other side is behind."""
        await self._writer.drain()

    async def receive(self, timeout_seconds: float | None = None) -> In:
        """Raises OSError if the connection ends, or the time."""
        try:
            async with asyncio.timeout(timeout_seconds):
                size = int.from_bytes(await self._reader.readexactly(4), "little")
                self._taken += size
                message: In = self._decoder.decode(await self._reader.readexactly(size))
                return message
        except asyncio.IncompleteReadError:
            raise ConnectionError("the other side hung up") from None

    async def send_file(self, handle: int, size: int, intact: Callable[[], bool] = lambda: True) -> None:
        """Raises OSError if, after reading a piece, it is no longer `intact`."""
        peer: Connection[Any, Any] = self
        for start in range(0, size, _PIECE):
            piece = await asyncio.to_thread(os.pread, handle, _PIECE, start)
            if not intact():
                raise OSError("the file has been written over")
            peer.send(piece)
            await self.flush()

    async def receive_file(self, file: BinaryIO, size: int) -> None:
        peer: Connection[Any, Any] = self
        while file.tell() < size:
            await asyncio.to_thread(file.write, await peer.receive(6 * REPLY_TIMEOUT_SECONDS))

    async def __aiter__(self) -> AsyncIterator[In]:
        """Ends when the connection does, however it does."""
        with contextlib.suppress(OSError):
            while True:
                yield await self.receive()
                if self._taken > _TURN_BYTES:  # messages that are in the buffer already come with no wait
                    self._taken = 0
                    await asyncio.sleep(0)

    def close(self) -> None:
        self._writer.transport.abort()


async def connect(address: Address, incoming: object) -> Connection[Any, Any]:
    async with asyncio.timeout(REPLY_TIMEOUT_SECONDS):
        reader, writer = await asyncio.open_connection(address.host, address.port, limit=_BUFFER)
    writer.write(address.secret)
    return Connection(reader, writer, incoming)


async def listen(
    host: str, incoming: object, serve: Callable[[Connection[Any, Any]], Awaitable[None]]
) -> tuple[asyncio.Server, Address]:
    """On a free port. Each link is cut when `serve` is done with it."""
    secret = secrets.token_bytes(32)

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            Connection[Any, Any](reader, writer, incoming) as link,
            contextlib.suppress(asyncio.IncompleteReadError, OSError),
        ):
            async with asyncio.timeout(REPLY_TIMEOUT_SECONDS):
                shown = await reader.readexactly(len(secret))
            if hmac.compare_digest(shown, secret):
                await serve(link)

    server = await asyncio.start_server(accept, host, 0, limit=_BUFFER)
    return server, Address(host, server.sockets[0].getsockname()[1], secret)
