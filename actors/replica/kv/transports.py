"""The transports that carry a layer's KV pages from one rank to another, once both have agreed on the pages."""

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
    """The default transport, which sends the bytes over the ranks' TCP connection. Both methods raise OSError."""

    def __init__(self, host: str) -> None:
        self._host = host

    async def send(self, peer: connection.Connection[Any, Any], data: ByteArray) -> None:
        peer.send(data.data.cast("B"))
        await peer.flush()

    async def receive(self, peer: connection.Connection[bytearray, Any]) -> ByteArray:
        return np.frombuffer(await peer.receive(connection.REPLY_TIMEOUT_SECONDS), np.uint8)


class _MooncakeBuffer(msgspec.Struct):
    """Tells the receiver where in the sender's memory to read the pages."""

    session: str
    address: int
    size: int
    checksum: int  # needed because a sender that has timed out may have reused the buffer


class MooncakeKVTransport(KVTransport):
    """Copies with Mooncake's transfer engine, between registered buffers in host memory.

    The TCP connection carries only their addresses.
    """

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._engine = import_mooncake("engine").TransferEngine()
        code = self._engine.initialize(host, NO_METADATA_SERVER, "rdma", "")  # it falls back to TCP without RDMA
        if code:
            raise StartupError(f"Mooncake's transfer engine did not start on {host}: its error is {code}")

    async def send(self, peer: connection.Connection[Any, Any], data: ByteArray) -> None:
        with self._buffer(data.nbytes) as buffer:
            buffer[:] = data.reshape(-1)
            session = f"{self._host}:{self._engine.get_rpc_port()}"
            remote = _MooncakeBuffer(session, buffer.ctypes.data, data.nbytes, xxhash.xxh3_64_intdigest(buffer.data))
            peer.send(msgspec.msgpack.encode(remote))
            await peer.receive(connection.REPLY_TIMEOUT_SECONDS)

    async def receive(self, peer: connection.Connection[bytearray, Any]) -> ByteArray:
        remote = msgspec.msgpack.decode(await peer.receive(connection.REPLY_TIMEOUT_SECONDS), type=_MooncakeBuffer)
        data = await asyncio.wait_for(asyncio.to_thread(self._read, remote), connection.REPLY_TIMEOUT_SECONDS)
        peer.send(BufferReceived())
        return data

    def _read(self, remote: _MooncakeBuffer) -> ByteArray:
        with self._buffer(remote.size) as buffer:
            code = self._engine.transfer_sync_read(remote.session, buffer.ctypes.data, remote.address, remote.size)
            data = buffer.copy()
        if code or xxhash.xxh3_64_intdigest(data.data) != remote.checksum:
            raise OSError("Mooncake did not bring the pages")
        return data

    @contextlib.contextmanager
    def _buffer(self, size: int) -> Iterator[ByteArray]:
        address = self._engine.allocate_managed_buffer(size)
        if not address:
            raise OSError("Mooncake has no buffer")
        try:
            yield np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        finally:
            self._engine.free_managed_buffer(address, size)


KV_TRANSPORTS: dict[str, Callable[[str], KVTransport]] = {"tcp": KVTransport, "mooncake": MooncakeKVTransport}
