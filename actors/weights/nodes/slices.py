"""Sends a rank only its slices of a version's tensors, into its host memory.

A replica that spans nodes takes its weights in this way, since each of its nodes needs only a part of most files.
"""

import asyncio
import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np

from shoal.actors.protocol import connection
from shoal.api.protocol.weight_buckets import compute_checksum, matches_checksum
from shoal.configs.errors import FleetError
from shoal.models.loading.headers import ITEM_BYTES, MappedFiles, RawBits, TensorHeader

_NUM_CONNECTIONS = 4  # of one rank to one node
_MAX_REMEMBERED_CHECKS = 1 << 18  # above the number of tensors in two versions of any model

TensorSlice = tuple[TensorHeader, Sequence[range]]  # a tensor, with a span for each of its leading dimensions


class _SliceRequest(msgspec.Struct, frozen=True):
    """Asks for a slice of the tensor that these fields describe, as a `TensorHeader`'s do."""

    file_name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    checksum: str
    bounds: tuple[tuple[int, int], ...]  # the start and stop in each dimension

    @classmethod
    def of(cls, header: TensorHeader, spans: Sequence[range]) -> "_SliceRequest":
        bounds = tuple((span.start, span.stop) for span in (*spans, *map(range, header.shape[len(spans) :])))
        return cls(header.file.name, header.dtype, header.shape, header.offset, header.checksum, bounds)


class _SliceReply(msgspec.Struct):
    """Comes before a slice's bytes. It has no checksum if the node has no intact copy, and then no bytes follow."""

    checksum: str = ""


class SliceServer:
    """Serves slices of the tensors in a folder. It checks each whole tensor before it first sends a part."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._server: asyncio.Server | None = None
        self._is_intact = functools.lru_cache(_MAX_REMEMBERED_CHECKS)(matches_checksum)

    async def listen(self, host: str) -> connection.Address:
        """Starts serving on a free port."""
        self._server, address = await connection.listen(host, _SliceRequest, self._serve)
        return address

    def close(self) -> None:
        """Stops listening."""
        if self._server:
            self._server.close()

    async def _serve(self, client: connection.Connection[_SliceRequest, _SliceReply]) -> None:
        files = MappedFiles()
        async for request in client:
            try:
                bits, checksum = await asyncio.to_thread(self._read, request, files)
            except (OSError, TypeError, ValueError):  # numpy raises the last two for a file that is too short
                client.send(_SliceReply())
                continue
            client.send(_SliceReply(checksum))
            await client.send_bytes(bits.reshape(-1).view(np.uint8).data)

    def _read(self, request: _SliceRequest, files: MappedFiles) -> tuple[RawBits, str]:
        path = self._folder / Path(request.file_name).name
        header = TensorHeader(path, request.dtype, request.shape, request.offset, request.checksum)
        if not self._is_intact(header):
            raise ValueError("the tensor is damaged")
        bits = files.read_slice(header, [range(*bounds) for bounds in request.bounds])
        return bits, compute_checksum(bits)


class RemoteSlices(MappedFiles):
    """Reads tensors from this node's files where it has them, and otherwise from other nodes' slice servers."""

    def __init__(self, servers: Sequence[connection.Address]) -> None:
        super().__init__()
        self._servers = servers
        self._fetched: dict[_SliceRequest, RawBits] = {}
        self._sources: dict[str, connection.Address] = {}  # the server that last had each file
        self._unreachable: set[connection.Address] = set()

    def prefetch(self, slices: Iterable[TensorSlice]) -> None:
        """Brings slices into memory, so that reading them later cannot fail. It blocks, and raises FleetError."""
        requests = [_SliceRequest.of(*wanted) for wanted in slices if not wanted[0].file.exists()]
        missing = [request for request in dict.fromkeys(requests) if request not in self._fetched]
        parts = [missing[start::_NUM_CONNECTIONS] for start in range(_NUM_CONNECTIONS)]
        with ThreadPoolExecutor(_NUM_CONNECTIONS, "shoal-slices") as threads:
            list(threads.map(self._fetch_all, parts))

    def read_slice(self, header: TensorHeader, spans: Sequence[range]) -> RawBits:
        """Returns a slice. One that was not prefetched, as of an expert that has just moved, is fetched now."""
        request = _SliceRequest.of(header, spans)
        if request in self._fetched:
            return self._fetched[request]
        whole = self._fetched.get(_SliceRequest.of(header, ()))
        if whole is not None:
            return np.ascontiguousarray(whole[tuple(slice(*bounds) for bounds in request.bounds)])
        if header.file.exists():
            return super().read_slice(header, spans)
        self._fetch_all([request])
        return self._fetched[request]

    def _fetch_all(self, requests: Sequence[_SliceRequest]) -> None:
        with contextlib.ExitStack() as stack:

            @functools.cache
            def connect(address: connection.Address) -> connection.BlockingConnection:
                return stack.enter_context(connection.BlockingConnection(address))

            for request in requests:
                source = self._sources.get(request.file_name)
                for address in sorted(self._servers, key=lambda address: address != source):
                    if address in self._unreachable:
                        continue
                    try:
                        bits = _receive_slice(connect(address), request)
                    except OSError:
                        self._unreachable.add(address)
                        continue
                    if bits is not None:
                        self._sources[request.file_name] = address
                        self._fetched[request] = bits
                        break
                else:
                    raise FleetError(f"no node could send an intact tensor from {request.file_name}")


def _receive_slice(server: connection.BlockingConnection, request: _SliceRequest) -> RawBits | None:
    """Returns a slice from one server, or None if that has no intact copy. Raises OSError."""
    server.send(request)
    reply = server.receive(_SliceReply, connection.FILE_CHUNK_TIMEOUT_SECONDS)
    if not reply.checksum:
        return None
    shape = [stop - start for start, stop in request.bounds]
    data = np.empty(math.prod(shape) * ITEM_BYTES[request.dtype], np.uint8)
    server.receive_into(data.data)
    if compute_checksum(data) != reply.checksum:
        return None
    return data.view(f"<u{ITEM_BYTES[request.dtype]}").reshape(shape or [1])
