"""Serves one rank's KV pages. Other replicas read them, and the rank's leader has them filled or stored."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from shoal.actors.protocol import connection
from shoal.actors.protocol.engine_messages import KVEndpoint
from shoal.actors.replica.kv.messages import (
    PageServerMessage,
    PinHybridPages,
    PinKVSnapshot,
    PinPages,
    PullPages,
    ReadPages,
    StoreCommand,
)
from shoal.actors.replica.kv.transports import KV_TRANSPORTS
from shoal.actors.replica.kv.worker_store import WorkerKVStore
from shoal.engine.cache.manager import KVSnapshot
from shoal.engine.engine import Engine
from shoal.engine.loop import EngineLoop
from shoal.engine.worker.runner import ModelRunner

_PAGES_PER_MESSAGE = 256  # the most pages of one layer in a message


class KVPageServer:
    """Answers the messages in `messages.py` on one rank."""

    def __init__(self, engine_loop: EngineLoop, runner: ModelRunner, kv_store: WorkerKVStore | None) -> None:
        self._engine_loop = engine_loop
        self._pools = runner.kv_memory.pools
        self._shard = runner.model.shard
        self._kv_store = kv_store

    async def listen(self, host: str, transport: str) -> KVEndpoint:
        """Starts listening, and returns the endpoint that says which layers and heads this rank has."""
        self._transports = {name: KV_TRANSPORTS[name](host) for name in ("tcp", transport)}
        _, address = await connection.listen(host, PageServerMessage, self._serve)
        layers = self._shard.layers
        heads = (self._shard.kv_page_heads.start, self._shard.kv_page_heads.stop)
        self._endpoint = KVEndpoint(address, self._shard.coords.tp_rank, layers.start, len(layers), heads, transport)
        # On a leader, this is later set to the endpoints of all its engine's ranks.
        self.engine_endpoints: tuple[KVEndpoint, ...] = (self._endpoint,)
        return self._endpoint

    async def run_on_workers(self, command: PullPages | StoreCommand) -> list[Any]:
        """Runs a command on all the engine's ranks, and returns each one's reply, or None from one that is lost.

        There is no time limit, since pages must not be reused while a rank may still write to them.
        """

        async def run_on_worker(endpoint: KVEndpoint) -> Any:
            if endpoint == self._endpoint:
                return await self._execute(command)
            with contextlib.suppress(OSError), await connection.connect(endpoint.address, Any) as rank:
                rank.send(command)
                return await rank.receive()

        return await asyncio.gather(*map(run_on_worker, self.engine_endpoints))

    async def _serve(self, peer: connection.Connection[PageServerMessage, Any]) -> None:
        """Handles one connection's messages. The pages that it pins stay pinned until it ends."""
        pinned = KVSnapshot(0, [], [])
        try:
            async for message in peer:
                if isinstance(message, PinPages) and not message.keys:
                    peer.send([])
                elif isinstance(message, PinPages | PinKVSnapshot):
                    peer.send(await self._pin(message, pinned))
                elif isinstance(message, ReadPages):
                    read = self._pools[message.hybrid].read_layer
                    for layer in message.layers:
                        data = await asyncio.to_thread(read, layer, message.pages, self._local_heads(message.heads))
                        await self._transports[message.transport].send(peer, data)
                elif isinstance(message, PullPages | StoreCommand):
                    peer.send(await self._execute(message))
        finally:
            if pinned.pages or pinned.hybrid_pages:
                self._engine_loop.call_with_cache(lambda cache: cache.unpin_snapshot(pinned))

    async def _execute(self, command: PullPages | StoreCommand) -> object:
        try:
            if isinstance(command, PullPages):
                return await self._pull(command)
            return await self._kv_store.execute(command) if self._kv_store else None
        except OSError:
            return None

    async def _pin(self, message: PinPages | PinKVSnapshot, pinned: KVSnapshot) -> list[int]:
        """Pins the pages that the message asks for, adds them to `pinned`, and returns the reply."""

        def pin(engine: Engine) -> tuple[list[int], list[int], list[int]]:
            """Returns the reply's leading numbers, its full-attention pages and its hybrid pages."""
            is_same_model = engine.runner.model_hash == message.model_hash
            if isinstance(message, PinKVSnapshot):
                snapshot = engine.pin_snapshot(message.request_id) if is_same_model else None
                if not snapshot:
                    return [0, 0], [], []
                return [snapshot.num_computed_tokens, len(snapshot.pages)], snapshot.pages, snapshot.hybrid_pages
            is_compatible = is_same_model and message.kv_compat_hash in (b"", engine.runner.kv_compat_hash)
            keys = message.keys if is_compatible else []
            if not isinstance(message, PinHybridPages):
                return [], engine.cache.pin_prefix(keys), []
            hybrid = engine.cache.hybrid
            if not hybrid:
                return [0], [], []
            num_resumable = hybrid.num_resumable_pages(keys, len(keys), message.after_pages)
            return [num_resumable], [], hybrid.pin_prefix(hybrid.resume_keys(keys, num_resumable))

        header, pages, hybrid_pages = await asyncio.wrap_future(self._engine_loop.call_with_engine(pin))
        pinned.pages.extend(pages)
        pinned.hybrid_pages.extend(hybrid_pages)
        # The other ranks write a page before the leader's step ends, so waiting for the leader's device is enough.
        with contextlib.suppress(OSError):  # if the pool is asleep, reading the pages will fail too
            await asyncio.to_thread(self._pools[0].synchronize)
        return header + pages + hybrid_pages

    async def _pull(self, pull: PullPages) -> int:
        """Copies this rank's share of the pages from the source's ranks, and returns the bytes copied."""
        deadline = pull.timeout_seconds
        if deadline:
            deadline += asyncio.get_running_loop().time()
        size = sum(
            [
                await self._pull_layers(endpoint, layers, pull, deadline)
                for endpoint, layers in self._source_layers(pull)
            ]
        )
        await asyncio.to_thread(self._pools[0].synchronize)
        return size

    def _source_layers(self, pull: PullPages) -> Iterator[tuple[KVEndpoint, list[int]]]:
        """Yields each source rank to read from, with the layers to read from it.

        The source may split its pipeline stages and its KV heads differently, and several of its ranks may have the
        same head.
        """
        seen = set()
        for endpoint in sorted(pull.sources, key=lambda endpoint: endpoint.tp_rank != self._endpoint.tp_rank):
            # A layer's key in the pool is its index, or the bitwise inverse of that.
            keys = self._pools[pull.hybrid].caches
            layers = [key for key in keys if 0 <= max(key, ~key) - endpoint.first_layer < endpoint.num_layers]
            first, stop = self._common_heads(endpoint)
            if layers and first < stop and (layers[0], first) not in seen:
                seen.add((layers[0], first))
                yield endpoint, layers

    async def _pull_layers(
        self, endpoint: KVEndpoint, layers: list[int], pull: PullPages, deadline: float | None
    ) -> int:
        """Copies those layers from one source rank, and returns the bytes copied.

        The deadline ends only the waits for the source. A write to the pool that has begun is finished.
        """
        heads = None if endpoint.kv_head_range == self._endpoint.kv_head_range else self._common_heads(endpoint)
        transport = endpoint.transport if endpoint.transport in self._transports else "tcp"
        size = 0
        pool = self._pools[pull.hybrid]
        async with asyncio.timeout_at(deadline):
            source = await connection.connect(endpoint.address, bytearray)
        with source:
            for start in range(0, len(pull.target_pages), _PAGES_PER_MESSAGE):
                target_pages = pull.target_pages[start : start + _PAGES_PER_MESSAGE]
                source.send(
                    ReadPages(
                        layers, pull.source_pages[start : start + _PAGES_PER_MESSAGE], heads, transport, pull.hybrid
                    )
                )
                for layer in layers:
                    async with asyncio.timeout_at(deadline):
                        data = await self._transports[transport].receive(source)
                    if pull.shareable and not await asyncio.to_thread(pool.is_finite, layer, data):
                        raise OSError("the pages have a NaN, which may be the fault of the source's machine")
                    await asyncio.to_thread(pool.write_layer, layer, target_pages, data, self._local_heads(heads))
                    size += len(data)
        return size

    def _common_heads(self, endpoint: KVEndpoint) -> tuple[int, int]:
        """Returns the range of KV heads that both this rank and the endpoint's have."""
        first, stop = self._endpoint.kv_head_range
        other_first, other_stop = endpoint.kv_head_range
        return max(first, other_first), min(stop, other_stop)

    def _local_heads(self, heads: tuple[int, int] | None) -> slice | None:
        """Converts a range of the model's KV heads to a slice of this rank's."""
        if not heads:
            return None
        first = self._endpoint.kv_head_range[0]
        return slice(heads[0] - first, heads[1] - first)
