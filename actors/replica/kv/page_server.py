"""Each rank's port for its pages. It lends them to other replicas, and fills or stores them as its own leader says."""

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

_RUN = 256  # pages of one layer in a message


class KVPageServer:
    def __init__(self, engine: EngineLoop, runner: ModelRunner, shelf: WorkerKVStore | None) -> None:
        self._engine, self._pools, self._shard, self._shelf = engine, runner.kv_memory.pools, runner.model.shard, shelf

    async def listen(self, host: str, transport: str) -> KVEndpoint:
        self._carriers = {name: KV_TRANSPORTS[name](host) for name in ("tcp", transport)}
        _, address = await connection.listen(host, PageServerMessage, self._serve)
        layers, heads = self._shard.layers, (self._shard.kv_heads.start, self._shard.kv_heads.stop)
        self._port = KVEndpoint(address, self._shard.coords.tp_rank, layers.start, len(layers), heads, transport)
        self.engine_endpoints: tuple[KVEndpoint, ...] = (self._port,)  # for a leader: its lane's ranks
        return self._port

    async def run_on_workers(self, order: PullPages | StoreCommand) -> list[Any]:
        """Each rank's answer, or None from one that is lost. There is no time limit, since pages must not be reused
        while a rank may still write to them."""

        async def ask(port: KVEndpoint) -> Any:
            if port == self._port:
                return await self._carry_out(order)
            with contextlib.suppress(OSError), await connection.connect(port.address, Any) as rank:
                rank.send(order)
                return await rank.receive()

        return await asyncio.gather(*map(ask, self.engine_endpoints))

    async def _serve(self, peer: connection.Connection[PageServerMessage, Any]) -> None:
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
                        data = await asyncio.to_thread(read, layer, message.pages, self._own(message.heads))
                        await self._carriers[message.transport].send(peer, data)
                elif isinstance(message, PullPages | StoreCommand):
                    peer.send(await self._carry_out(message))
        finally:
            if pinned.pages or pinned.hybrid_pages:
                self._engine.call_with_cache(lambda cache: cache.unpin_snapshot(pinned))

    async def _carry_out(self, order: PullPages | StoreCommand) -> object:
        try:
            if isinstance(order, PullPages):
                return await self._pull(order)
            return self._shelf and await self._shelf.execute(order)
        except OSError:
            return None

    async def _pin(self, asked: PinPages | PinKVSnapshot, pinned: KVSnapshot) -> list[int]:
        """Gives the answer, and adds its pages to `pinned`."""

        def pin(engine: Engine) -> tuple[list[int], list[int], list[int]]:
            alike, annex = engine.runner.model_hash == asked.model_hash, engine.cache.hybrid
            if isinstance(asked, PinKVSnapshot):
                estate = (engine.pin_snapshot(asked.request_id) if alike else None) or KVSnapshot(0, [], [])
                return [estate.num_computed_tokens, len(estate.pages)], estate.pages, estate.hybrid_pages
            keys = asked.keys if alike and asked.kv_compat_hash in (b"", engine.runner.kv_compat_hash) else []
            if isinstance(asked, PinHybridPages):
                count = annex.num_resumable_pages(keys, len(keys), asked.after_pages) if annex else 0
                return [count], [], annex.pin_prefix(annex.resume_keys(keys, count)) if annex else []
            return [], engine.cache.pin_prefix(keys), []

        numbers, pages, annexed = await asyncio.wrap_future(self._engine.call_with_engine(pin))
        pinned.pages.extend(pages)
        pinned.hybrid_pages.extend(annexed)
        with contextlib.suppress(OSError):  # then reading them will fail too
            await asyncio.to_thread(
                self._pools[0].synchronize
            )  # the other ranks store a page before the leader's step ends
        return numbers + pages + annexed

    async def _pull(self, pull: PullPages) -> int:
        end = pull.timeout_seconds and asyncio.get_running_loop().time() + pull.timeout_seconds
        size = sum([await self._pull_layers(port, layers, pull, end) for port, layers in self._holders(pull)])
        await asyncio.to_thread(self._pools[0].synchronize)
        return size

    def _holders(self, pull: PullPages) -> Iterator[tuple[KVEndpoint, list[int]]]:
        """The source's stages may be cut elsewhere than ours, and its heads dealt out otherwise. Several of its ranks
        may have the same head."""
        seen = set()
        for port in sorted(pull.sources, key=lambda port: port.tp_rank != self._port.tp_rank):
            layers = [
                n for n in self._pools[pull.hybrid].caches if 0 <= max(n, ~n) - port.first_layer < port.num_layers
            ]
            first, stop = self._common_heads(port)
            if layers and first < stop and (layers[0], first) not in seen:
                seen.add((layers[0], first))
                yield port, layers

    async def _pull_layers(self, port: KVEndpoint, layers: list[int], pull: PullPages, end: float | None) -> int:
        """Only the waits for the source end at that time: a write that has begun is seen through."""
        heads = None if port.kv_head_range == self._port.kv_head_range else self._common_heads(port)
        transport, size = port.transport if port.transport in self._carriers else "tcp", 0
        pool = self._pools[pull.hybrid]
        async with asyncio.timeout_at(end):
            holder = await connection.connect(port.address, bytearray)
        with holder:
            for start in range(0, len(pull.target_pages), _RUN):
                ours = pull.target_pages[start : start + _RUN]
                holder.send(ReadPages(layers, pull.source_pages[start : start + _RUN], heads, transport, pull.hybrid))
                for layer in layers:
                    async with asyncio.timeout_at(end):
                        data = await self._carriers[transport].receive(holder)
                    if pull.shareable and not await asyncio.to_thread(pool.is_finite, layer, data):
                        raise OSError("the pages have a NaN, which may be the fault of the source's machine")
                    await asyncio.to_thread(pool.write_layer, layer, ours, data, self._own(heads))
                    size += len(data)
        return size

    def _common_heads(self, port: KVEndpoint) -> tuple[int, int]:
        return max(port.kv_head_range[0], self._port.kv_head_range[0]), min(
            port.kv_head_range[1], self._port.kv_head_range[1]
        )

    def _own(self, heads: tuple[int, int] | None) -> slice | None:
        """As this rank numbers them."""
        return heads and slice(heads[0] - self._port.kv_head_range[0], heads[1] - self._port.kv_head_range[0])
