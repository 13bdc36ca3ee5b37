"""The data path between a gateway and a replica: length-prefixed MessagePack on a TCP socket.

It carries one message per step, at a small part of the cost of an actor call, and a replica's
death shows at once as the end of the stream. Nothing is decoded until the caller has shown the
replica's secret, which it gets from the controller.
"""

import asyncio
import contextlib
import hmac
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

import msgspec

from shoal.engine.request import Output, Request

_HANDSHAKE_SECONDS = 10


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    secret: bytes = field(repr=False)


class Submit(msgspec.Struct, tag=True):
    packed: list[Request]  # an empty prompt stands for the one before it

    @classmethod
    def of(cls, requests: list[Request]) -> Self:
        pairs = zip(requests, [None, *requests], strict=False)
        return cls([replace(r, prompt=[]) if before and before.prompt is r.prompt else r for r, before in pairs])

    def requests(self) -> list[Request]:
        whole: list[Request] = []
        for request in self.packed:
            whole.append(request if request.prompt else replace(request, prompt=whole[-1].prompt))
        return whole


class Abort(msgspec.Struct, tag=True):
    ids: list[str]


class Outputs(msgspec.Struct, tag=True):
    outputs: list[Output]


class Leaving(msgspec.Struct, tag=True):
    """The replica is shutting down in good order. Its unfinished requests are the gateway's again."""


ToReplica = Submit | Abort
ToGateway = Outputs | Leaving
In = TypeVar("In")
Out = TypeVar("Out")


class Link(Generic[In, Out]):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: object) -> None:
        self._reader, self._writer = reader, writer
        self._decoder = msgspec.msgpack.Decoder(incoming)

    def send(self, message: Out) -> None:
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode(message)
            self._writer.write(len(data).to_bytes(4, "little") + data)

    async def __aiter__(self) -> AsyncIterator[In]:
        """Ends when the connection does, however it does."""
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(4), "little")
                yield self._decoder.decode(await self._reader.readexactly(size))

    def cut(self) -> None:
        self._writer.transport.abort()


async def connect(address: Address) -> Link[ToGateway, ToReplica]:
    async with asyncio.timeout(_HANDSHAKE_SECONDS):
        reader, writer = await asyncio.open_connection(address.host, address.port)
    writer.write(address.secret)
    return Link(reader, writer, ToGateway)


async def accept(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: bytes
) -> Link[ToReplica, ToGateway] | None:
    with contextlib.suppress(asyncio.IncompleteReadError, OSError):
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            if hmac.compare_digest(await reader.readexactly(len(secret)), secret):
                return Link(reader, writer, ToReplica)
    writer.close()
    return None
