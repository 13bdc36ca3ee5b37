"""Copying KV pages from another replica, rank to rank, while both go on stepping.

A full page never changes and is known by its key, so it can be copied at leisure. The source's leader pins
the pages, each rank here pulls its own share of them, and then our leader puts them in its index. To the
request that follows, they are an ordinary cache hit.

KV that was kept across a change of weights has no keys. It is asked for by its request, and waits for that one's heir.
"""

import asyncio
import contextlib
from typing import Any

import msgspec

from shoal.actors import link
from shoal.actors.wire import LaneInfo, PagePort
from shoal.engine.cache import PageCache
from shoal.engine.engine import Engine
from shoal.engine.loop import EngineLoop
from shoal.engine.runner import Runner

_RUN = 256  # pages of one layer in a message
_STEP_SECONDS = 30  # for an answer that must wait for the source's step


class _Pin(msgspec.Struct, tag=True):
    """To a leader, which answers with the pages of the leading keys. They stay pinned until the link ends."""

    keys: list[bytes]


class _PinInexact(msgspec.Struct, tag=True):
    """Likewise, for a request's pages. The answer begins with the number of tokens in them."""

    request: str
    model_hash: bytes


class _Read(msgspec.Struct, tag=True):
    """Answered by the bytes of each layer in turn."""

    layers: list[int]
    pages: list[int]


class _Pull(msgspec.Struct, tag=True):
    """From a leader to each of its ranks, which answers with the bytes that it got, or None."""

    sources: tuple[PagePort, ...]
    theirs: list[int]
    ours: list[int]


class PageServer:
    def __init__(self, engine: EngineLoop, runner: Runner) -> None:
        self._engine, self._pool, self._part = engine, runner.pool, runner.model.shard.seat.part

    async def listen(self, host: str) -> PagePort:
        _, address = await link.listen(host, _Pin | _PinInexact | _Read | _Pull, self._serve)
        return PagePort(address, self._part, self._pool.layers.start, len(self._pool.layers))

    async def fetch(self, keys: list[bytes], source: LaneInfo, own: LaneInfo) -> tuple[int, int]:
        """For a leader, and not to be cancelled. Gives the leading keys that are now cached, and the bytes that
        came. Whatever goes wrong, the pages are only missing."""

        def make_room(cache: PageCache) -> tuple[list[int], list[int]]:
            held = cache.pin(keys)
            return held, cache.borrow(len(keys) - len(held) if source.model_hash == own.model_hash else 0)

        held, blank = await asyncio.wrap_future(self._engine.with_cache(make_room))
        count, size = 0, 0
        if blank:
            with contextlib.suppress(OSError), await link.connect(source.ports[0].address, list[int]) as lender:
                lender.send(_Pin(keys))
                theirs = (await lender.receive(_STEP_SECONDS))[len(held) : len(held) + len(blank)]
                size = await self._copy(lender, _Pull(source.ports, theirs, blank[: len(theirs)]), own)
                count = len(theirs)
        filled = list(zip(keys[len(held) :], blank[:count], strict=False))
        self._engine.with_cache(lambda cache: cache.give_back(held + blank, filled))
        return len(held) + count, size

    async def fetch_inexact(self, request: str, source: LaneInfo, own: LaneInfo) -> int:
        """Likewise. Gives the bytes that came, which then wait for the request's heir, or for `discard`."""
        blank: list[int] = []

        def make_room(engine: Engine) -> list[int]:
            return engine.cache.borrow(len(theirs) if engine.runner.model_hash == own.model_hash else 0)

        with contextlib.suppress(OSError), await link.connect(source.ports[0].address, list[int]) as lender:
            lender.send(_PinInexact(request, own.model_hash))
            computed, *theirs = await lender.receive(_STEP_SECONDS)
            blank = await asyncio.wrap_future(self._engine.with_engine(make_room))
            if blank and len(blank) == len(theirs):
                size = await self._copy(lender, _Pull(source.ports, theirs, blank), own)
                self.discard(request)
                self._engine.with_engine(lambda engine: engine.brought.update({request: (blank, computed)}))
                return size
        self._engine.with_cache(lambda cache: cache.give_back(blank))
        return 0

    def discard(self, request: str) -> None:
        self._engine.with_engine(lambda engine: engine.cache.give_back(engine.brought.pop(request, ([], 0))[0]))

    async def _copy(self, lender: link.Link[list[int], _Pin], pull: _Pull, own: LaneInfo) -> int:
        """Of pages that are pinned by that link. Gives their bytes, or raises OSError."""
        await asyncio.to_thread(self._pool.wait)
        # No time limit: the pages must not be reused while a rank may still write to them.
        sizes = await asyncio.gather(*(_ask(port, pull) for port in own.ports))
        lender.send(_Pin([]))
        await lender.receive(_STEP_SECONDS)  # so the pins held throughout
        if None in sizes:
            raise ConnectionError("a rank did not get its pages")
        return sum(filter(None, sizes))

    async def _serve(self, peer: link.Link[_Pin | _PinInexact | _Read | _Pull, Any]) -> None:
        pinned: list[int] = []
        try:
            async for message in peer:
                if isinstance(message, _Pin):
                    pinned += (pages := await self._pin(message) if message.keys else [])
                    peer.send(pages)
                elif isinstance(message, _PinInexact):
                    pinned += (answer := await self._pin(message))[1:]
                    peer.send(answer)
                elif isinstance(message, _Read):
                    for layer in message.layers:
                        peer.send(await asyncio.to_thread(self._pool.read, layer, message.pages))
                        await peer.flush()
                else:
                    peer.send(await self._pull(message))
        finally:
            if pinned:
                self._engine.with_cache(lambda cache: cache.give_back(pinned))

    async def _pin(self, asked: _Pin | _PinInexact) -> list[int]:
        def pin(engine: Engine) -> list[int]:
            if isinstance(asked, _Pin):
                return engine.cache.pin(asked.keys)
            alike = engine.runner.model_hash == asked.model_hash
            pages, computed = engine.pin_inexact(asked.request) if alike else ([], 0)
            return [computed, *pages]

        pages = await asyncio.wrap_future(self._engine.with_engine(pin))
        await asyncio.to_thread(self._pool.wait)  # the other ranks store a page before the leader's step can end
        return pages

    async def _pull(self, pull: _Pull) -> int | None:
        """The source's pipeline stages may be cut elsewhere than ours."""
        size = 0
        try:
            for port in pull.sources:
                layers = [layer for layer in self._pool.layers if 0 <= layer - port.first_layer < port.layers]
                if layers and port.part == self._part:
                    size += await self._pull_layers(port, layers, pull)
        except OSError:
            return None
        await asyncio.to_thread(self._pool.wait)
        return size

    async def _pull_layers(self, port: PagePort, layers: list[int], pull: _Pull) -> int:
        size = 0
        with await link.connect(port.address, bytearray) as holder:
            for start in range(0, len(pull.ours), _RUN):
                holder.send(_Read(layers, pull.theirs[start : start + _RUN]))
                for layer in layers:
                    data = await holder.receive(link.PATIENCE_SECONDS)
                    await asyncio.to_thread(self._pool.write, layer, pull.ours[start : start + _RUN], data)
                    size += len(data)
        return size


async def _ask(port: PagePort, pull: _Pull) -> int | None:
    try:
        with await link.connect(port.address, int | None) as rank:
            rank.send(pull)
            size: int | None = await rank.receive()
            return size
    except OSError:
        return None
