"""What carries a layer's pages from one rank to another, once they have agreed on them over a link."""

import asyncio
import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
import xxhash

from shoal.actors import link
from shoal.actors.kv.messages import Taken
from shoal.configs.errors import StartupError
from shoal.engine.pool import Bytes
from shoal.engine.stores.mooncake import NO_METADATA_SERVER, import_mooncake


class Carrier:
    """The link itself. Both methods raise OSError."""

    def __init__(self, host: str) -> None:
        self._host = host

    async def send(self, peer: link.Link[Any, Any], data: Bytes) -> None:
        peer.send(data.data.cast("B"))
        await peer.flush()

    async def receive(self, peer: link.Link[bytearray, Any]) -> Bytes:
        return np.frombuffer(await peer.receive(link.PATIENCE_SECONDS), np.uint8)


class _Parcel(msgspec.Struct):
    session: str
    address: int
    size: int
    checksum: int  # a sender that has given up may have used the buffer again


class MooncakeCarrier(Carrier):
    """Mooncake's transfer engine, between registered buffers in host memory. The link says where they are."""

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._engine = import_mooncake("engine").TransferEngine()
        if code := self._engine.initialize(host, NO_METADATA_SERVER, "rdma", ""):  # it takes TCP where there is no RDMA
            raise StartupError(f"Mooncake's transfer engine did not start on {host}: its error is {code}")

    async def send(self, peer: link.Link[Any, Any], data: Bytes) -> None:
        with self._buffer(data.nbytes) as buffer:
            buffer[:] = data.reshape(-1)
            session = f"{self._host}:{self._engine.get_rpc_port()}"
            parcel = _Parcel(session, buffer.ctypes.data, data.nbytes, xxhash.xxh3_64_intdigest(buffer.data))
            peer.send(msgspec.msgpack.encode(parcel))
            await peer.receive(link.PATIENCE_SECONDS)

    async def receive(self, peer: link.Link[bytearray, Any]) -> Bytes:
        parcel = msgspec.msgpack.decode(await peer.receive(link.PATIENCE_SECONDS), type=_Parcel)
        data = await asyncio.wait_for(asyncio.to_thread(self._read, parcel), link.PATIENCE_SECONDS)
        peer.send(Taken())
        return data

    def _read(self, parcel: _Parcel) -> Bytes:
        with self._buffer(parcel.size) as buffer:
            code = self._engine.transfer_sync_read(parcel.session, buffer.ctypes.data, parcel.address, parcel.size)
            data = buffer.copy()
        if code or xxhash.xxh3_64_intdigest(data.data) != parcel.checksum:
            raise OSError("Mooncake did not bring the pages")
        return data

    @contextlib.contextmanager
    def _buffer(self, size: int) -> Iterator[Bytes]:
        if not (address := self._engine.allocate_managed_buffer(size)):
            raise OSError("Mooncake has no buffer")
        try:
            yield np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        finally:
            self._engine.free_managed_buffer(address, size)


CARRIERS: dict[str, Callable[[str], Carrier]] = {"tcp": Carrier, "mooncake": MooncakeCarrier}
