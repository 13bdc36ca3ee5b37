"""What carries a layer's pages from one rank to another, once they have agreed on them over a link."""

import asyncio
import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
import xxhash

from shoal.actors.protocol import connection
from shoal.actors.replica.kv.messages import BufferReceived
from shoal.configs.errors import StartupError
from shoal.engine.cache.stores.mooncake import NO_METADATA_SERVER, import_mooncake
from shoal.engine.worker.kv_pool import ByteArray


class KVTransport:
    """The link itself. Both methods raise OSError."""

    def __init__(self, host: str) -> None:
        self._host = host

    async def send(self, peer: connection.Connection[Any, Any], data: ByteArray) -> None:
        peer.send(data.data.cast("B"))
        await peer.flush()

    async def receive(self, peer: connection.Connection[bytearray, Any]) -> ByteArray:
        return np.frombuffer(await peer.receive(connection.REPLY_TIMEOUT_SECONDS), np.uint8)


class _MooncakeBuffer(msgspec.Struct):
    session: str
    address: int
    size: int
    checksum: int  # a sender that has given up may have used the buffer again


class MooncakeKVTransport(KVTransport):
    """Mooncake's transfer engine, between registered buffers in host memory. The link says where they are."""

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._engine = import_mooncake("engine").TransferEngine()
        if code := self._engine.initialize(host, NO_METADATA_SERVER, "rdma", ""):  # it takes TCP where there is no RDMA
            raise StartupError(f"Mooncake's transfer engine did not start on {host}: its error is {code}")

    async def send(self, peer: connection.Connection[Any, Any], data: ByteArray) -> None:
        with self._buffer(data.nbytes) as buffer:
            buffer[:] = data.reshape(-1)
            session = f"{self._host}:{self._engine.get_rpc_port()}"
            parcel = _MooncakeBuffer(session, buffer.ctypes.data, data.nbytes, xxhash.xxh3_64_intdigest(buffer.data))
            peer.send(msgspec.msgpack.encode(parcel))
            await peer.receive(connection.REPLY_TIMEOUT_SECONDS)

    async def receive(self, peer: connection.Connection[bytearray, Any]) -> ByteArray:
        parcel = msgspec.msgpack.decode(await peer.receive(connection.REPLY_TIMEOUT_SECONDS), type=_MooncakeBuffer)
        data = await asyncio.wait_for(asyncio.to_thread(self._read, parcel), connection.REPLY_TIMEOUT_SECONDS)
        peer.send(BufferReceived())
        return data

    def _read(self, parcel: _MooncakeBuffer) -> ByteArray:
        with self._buffer(parcel.size) as buffer:
            code = self._engine.transfer_sync_read(parcel.session, buffer.ctypes.data, parcel.address, parcel.size)
            data = buffer.copy()
        if code or xxhash.xxh3_64_intdigest(data.data) != parcel.checksum:
            raise OSError("Mooncake did not bring the pages")
        return data

    @contextlib.contextmanager
    def _buffer(self, size: int) -> Iterator[ByteArray]:
        if not (address := self._engine.allocate_managed_buffer(size)):
            raise OSError("Mooncake has no buffer")
        try:
            yield np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        finally:
            self._engine.free_managed_buffer(address, size)


KV_TRANSPORTS: dict[str, Callable[[str], KVTransport]] = {"tcp": KVTransport, "mooncake": MooncakeKVTransport}
