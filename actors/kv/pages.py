"""Each rank's port for its pages. It lends them to other replicas, and fills or stores them as its own leader says."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from shoal.actors import link
from shoal.actors.kv.carriers import CARRIERS
from shoal.actors.kv.messages import ForStore, Pin, PinAnnex, PinInexact, Pull, Read, ToRank
from shoal.actors.kv.shelf import Shelf
from shoal.actors.wire import PagePort
from shoal.engine.cache import Estate
from shoal.engine.engine import Engine
from shoal.engine.loop import EngineLoop
from shoal.engine.runner import Runner

_RUN = 256  # pages of one layer in a message


class PageServer:
    def __init__(self, engine: EngineLoop, runner: Runner, shelf: Shelf | None) -> None:
        self._engine, self._pools, self._shard, self._shelf = engine, runner.kv.pools, runner.model.shard, shelf

    async def listen(self, host: str, transport: str) -> PagePort:
        self._carriers = {name: CARRIERS[name](host) for name in ("tcp", transport)}
        _, address = await link.listen(host, ToRank, self._serve)
        layers, heads = self._shard.layers, (self._shard.kv.start, self._shard.kv.stop)
        self._port = PagePort(address, self._shard.seat.part, layers.start, len(layers), heads, transport)
        self.team: tuple[PagePort, ...] = (self._port,)  # for a leader: its lane's ranks
        return self._port

    async def ask_team(self, order: Pull | ForStore) -> list[Any]:
        """Each rank's answer, or None from one that is lost. There is no time limit, since pages must not be reused
        while a rank may still write to them."""

        async def ask(port: PagePort) -> Any:
            if port == self._port:
                return await self._carry_out(order)
            with contextlib.suppress(OSError), await link.connect(port.address, Any) as rank:
                rank.send(order)
                return await rank.receive()

        return await asyncio.gather(*map(ask, self.team))

    async def _serve(self, peer: link.Link[ToRank, Any]) -> None:
        pinned = Estate(0, [], [])
        try:
            async for message in peer:
                if isinstance(message, Pin) and not message.keys:
                    peer.send([])
                elif isinstance(message, Pin | PinInexact):
                    peer.send(await self._pin(message, pinned))
                elif isinstance(message, Read):
                    read = self._pools[message.annex].read
                    for layer in message.layers:
                        data = await asyncio.to_thread(read, layer, message.pages, self._own(message.heads))
                        await self._carriers[message.transport].send(peer, data)
                elif isinstance(message, Pull | ForStore):
                    peer.send(await self._carry_out(message))
        finally:
            if pinned.pages or pinned.annex:
                self._engine.with_cache(lambda cache: cache.give_back_estate(pinned))

    async def _carry_out(self, order: Pull | ForStore) -> object:
        try:
            if isinstance(order, Pull):
                return await self._pull(order)
            return self._shelf and await self._shelf.carry_out(order)
        except OSError:
            return None

    async def _pin(self, asked: Pin | PinInexact, pinned: Estate) -> list[int]:
        """Gives the answer, and adds its pages to `pinned`."""

        def pin(engine: Engine) -> tuple[list[int], list[int], list[int]]:
            alike, annex = engine.runner.model_hash == asked.model_hash, engine.cache.annex
            if isinstance(asked, PinInexact):
                estate = (engine.pin_inexact(asked.request) if alike else None) or Estate(0, [], [])
                return [estate.computed, len(estate.pages)], estate.pages, estate.annex
            keys = asked.keys if alike and asked.kin in (b"", engine.runner.kin) else []
            if isinstance(asked, PinAnnex):
                count = annex.resumable(keys, len(keys), asked.after) if annex else 0
                return [count], [], annex.pin(annex.keys_at(keys, count)) if annex else []
            return [], engine.cache.pin(keys), []

        numbers, pages, annexed = await asyncio.wrap_future(self._engine.with_engine(pin))
        pinned.pages.extend(pages)
        pinned.annex.extend(annexed)
        with contextlib.suppress(OSError):  # then reading them will fail too
            await asyncio.to_thread(self._pools[0].wait)  # the other ranks store a page before the leader's step ends
        return numbers + pages + annexed

    async def _pull(self, pull: Pull) -> int:
        end = pull.seconds and asyncio.get_running_loop().time() + pull.seconds
        size = sum([await self._pull_layers(port, layers, pull, end) for port, layers in self._holders(pull)])
        await asyncio.to_thread(self._pools[0].wait)
        return size

    def _holders(self, pull: Pull) -> Iterator[tuple[PagePort, list[int]]]:
        """The source's stages may be cut elsewhere than ours, and its heads dealt out otherwise. Several of its ranks
        may have the same head."""
        seen = set()
        for port in sorted(pull.sources, key=lambda port: port.part != self._port.part):
            layers = [n for n in self._pools[pull.annex].caches if 0 <= max(n, ~n) - port.first_layer < port.layers]
            first, stop = self._common_heads(port)
            if layers and first < stop and (layers[0], first) not in seen:
                seen.add((layers[0], first))
                yield port, layers

    async def _pull_layers(self, port: PagePort, layers: list[int], pull: Pull, end: float | None) -> int:
        """Only the waits for the source end at that time: a write that has begun is seen through."""
        heads = None if port.heads == self._port.heads else self._common_heads(port)
        transport, size = port.transport if port.transport in self._carriers else "tcp", 0
        pool = self._pools[pull.annex]
        async with asyncio.timeout_at(end):
            holder = await link.connect(port.address, bytearray)
        with holder:
            for start in range(0, len(pull.ours), _RUN):
                ours = pull.ours[start : start + _RUN]
                holder.send(Read(layers, pull.theirs[start : start + _RUN], heads, transport, pull.annex))
                for layer in layers:
                    async with asyncio.timeout_at(end):
                        data = await self._carriers[transport].receive(holder)
                    if pull.keyed and not await asyncio.to_thread(pool.is_finite, layer, data):
                        raise OSError("the pages have a NaN, which may be the fault of the source's machine")
                    await asyncio.to_thread(pool.write, layer, ours, data, self._own(heads))
                    size += len(data)
        return size

    def _common_heads(self, port: PagePort) -> tuple[int, int]:
        return max(port.heads[0], self._port.heads[0]), min(port.heads[1], self._port.heads[1])

    def _own(self, heads: tuple[int, int] | None) -> slice | None:
        """As this rank numbers them."""
        return heads and slice(heads[0] - self._port.heads[0], heads[1] - self._port.heads[0])
