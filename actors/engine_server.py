"""A lane behind a socket: takes requests from gateways' links, and sends each its own outputs and the lane's news."""

import asyncio
import itertools
from collections import deque
from dataclasses import dataclass, field, replace
from operator import methodcaller

from shoal.actors import link, wire
from shoal.actors.kv.pages import PageServer
from shoal.actors.kv.peers import Peers
from shoal.actors.kv.saver import Saver
from shoal.actors.kv.shelf import Shelf
from shoal.actors.kv.supplier import Supplier
from shoal.configs.engine import EngineConfig
from shoal.configs.stores import read_store_urls
from shoal.engine.annex import in_annex
from shoal.engine.group import Meeting
from shoal.engine.lodging import Needs
from shoal.engine.loop import EngineLoop
from shoal.engine.request import Output, Request, SamplingParams
from shoal.engine.stores.level import Readings
from shoal.engine.tasks import Tasks

_HEIR_SECONDS = 5  # that inexact KV waits for its request, which may have ended meanwhile


@dataclass(eq=False)
class _Gateway:
    link: link.Link[wire.ToLane, wire.ToGateway]
    cache: dict[int, bool]  # changes that it has not been told
    requests: set[str] = field(default_factory=set)
    owed: dict[str, int] = field(default_factory=dict)  # by a call's first request, until that has an output
    outputs: list[Output] = field(default_factory=list)
    others: wire.Others = field(default_factory=wire.Others)  # as it was last told
    taken: int = 0
    adapters: frozenset[str] = frozenset()


class EngineServer:
    """Every rank has one, for its engine and its pages. Only a lane's leader takes gateways."""

    def __init__(self, config: EngineConfig, place: tuple[int, int] = (0, 1), meeting: Meeting | None = None) -> None:
        loop = asyncio.get_running_loop()

        def emit(outputs: list[Output]) -> None:
            loop.call_soon_threadsafe(self._deliver, outputs)

        self.engine = EngineLoop(config, place, emit, meeting)
        self.warnings: deque[str] = deque(maxlen=16)  # for the operator; the owner empties it
        self._config = config
        self._shelf: Shelf | None = None
        self._saver: Saver | None = None
        self._gateways: set[_Gateway] = set()
        self._owners: dict[str, _Gateway] = {}
        self._cached: set[int] = set()
        self._adapters = frozenset[str]()
        self._warming: dict[str, asyncio.Event] = {}
        self._numbers = itertools.count()
        self._tasks = Tasks()
        self._listener: asyncio.Server | None = None
        self._leaving = False

    async def listen(self, host: str) -> tuple[wire.LaneInfo | None, wire.PagePort]:
        """Waits for the model to load, and raises what stopped it."""
        self._runner = runner = await asyncio.wrap_future(self.engine.started)
        if urls := read_store_urls(self._config.kv_store):
            self._shelf = Shelf(urls, runner, host, self.warnings.append)
            await self._shelf.store.open()
        self.pages = pages = PageServer(self.engine, runner, self._shelf)
        port = await pages.listen(host, self._config.kv_transport)
        if not self.engine.leads:
            return None, port
        if urls:
            sizes = [pool.page_bytes for pool in runner.kv.pools]
            self._saver = Saver(self.engine, pages, sizes, self._config.kv_store_write == "back")
        self._peers = Peers(self.engine, runner, pages)
        self._supplier = Supplier(self.engine, pages, self._peers, self._saver)
        await self._supplier.attach()
        self._listener, address = await link.listen(host, wire.ToLane, self._serve)
        self._pulsing = asyncio.create_task(self._pulse())
        seats, rows = runner.capacity.sequences, runner.capacity.rows
        return wire.LaneInfo(address, runner.model_hash, runner.ops.page_size, seats, rows, (port,), runner.kin), port

    async def leave(self) -> None:
        """Serves on until every gateway has moved its requests elsewhere and hung up."""
        self._leaving = True
        if self._listener:
            self._listener.close()
        for gateway in self._gateways:
            gateway.link.send(wire.Leaving())
        while self._gateways:
            await asyncio.sleep(0.01)
        if self._saver:
            self._tell()
            await self._saver.finish()

    def store_readings(self) -> Readings:
        return self._shelf.store.readings() if self._shelf else {}

    def stop(self) -> None:
        self.engine.stop()
        if self._saver:
            self._saver.stop()
        if self._shelf:
            self._shelf.store.close()
        if self._listener:
            self._listener.close()
            self._pulsing.cancel()
        for gateway in self._gateways:
            gateway.link.cut()

    def offer_adapters(self, slots: dict[str, int]) -> Needs:
        needs = self.engine.lodging.offer(slots)
        if slots.keys() != self._adapters:
            self._adapters = frozenset(slots)
            self.engine.wake()  # it may be asleep, with only waiting requests
            self._tell()
        return needs

    def fail(self, ids: list[str], error: str) -> None:
        self.engine.abort(ids)
        self._deliver([Output(request_id, None, finish="error", error=error) for request_id in ids])

    async def _serve(self, peer: link.Link[wire.ToLane, wire.ToGateway]) -> None:
        if self._leaving:
            return
        self._gateways.add(gateway := _Gateway(peer, dict.fromkeys(self._cached, True)))
        try:
            self._tell(surely=gateway)
            async for message in peer:
                if isinstance(message, wire.Submit):
                    self._add(gateway, message)
                elif isinstance(message, wire.Abort):
                    self._abort(message.ids)
                elif isinstance(message, wire.Forget):
                    self.engine.with_cache(methodcaller("forget", message.session))
                else:
                    self._tasks.start(self._prepare(gateway, message))
                self._tell()
        finally:
            self._gateways.remove(gateway)
            self._abort(list(gateway.requests))

    def _add(self, gateway: _Gateway, submit: wire.Submit) -> None:
        requests = submit.requests()
        gateway.owed[requests[0].id] = submit.uncached
        for request in requests:
            self._owners[request.id] = gateway
            gateway.requests.add(request.id)
        gateway.taken += 1
        self._tell(surely=gateway)  # before they can crash the engine
        claims = self._supplier.claim(requests, submit.donor, lambda size: gateway.link.send(wire.Fetched(size)))
        self.engine.add(requests, claims)

    def _abort(self, ids: list[str]) -> None:
        self.engine.abort([request_id for request_id in ids if self._forget(request_id)])

    def _forget(self, request_id: str) -> bool:
        if owner := self._owners.pop(request_id, None):
            owner.requests.remove(request_id)
            owner.owed.pop(request_id, None)
        return owner is not None

    async def _prepare(self, gateway: _Gateway, order: wire.Prepare) -> None:
        first, *rest = order.coming.requests()  # the first brings the prompt that they share
        pages = fetched = 0
        try:
            pages, fetched = await self._bring(first, order)
            fetched += sum(size for _, size in await asyncio.gather(*(self._bring(one, order) for one in rest)))
        finally:  # the requests can come without their pages
            gateway.link.send(wire.Prepared(order.ticket, fetched, pages))
        if order.maybe_inexact:
            await asyncio.sleep(_HEIR_SECONDS)
            for request in (first, *rest):
                self._peers.discard(request.id)

    async def _bring(self, request: Request, order: wire.Prepare) -> tuple[int, int]:
        """As `Peers.fetch`. What cannot be copied is computed now, while the source still serves."""
        tokens, source = request.prompt + request.output, order.source
        if request.adapter and request.adapter not in self._adapters:
            await self._warm(request, tokens[:1])
        if order.maybe_inexact and request.output and (size := await self._peers.fetch_inexact(request.id, source)):
            return 0, size
        coming = replace(request, prefilled_by=order.prefilled_by) if order.prefilled_by else request
        pages, fetched = await self._peers.fetch(request, coming, source)
        if request.output and len(tokens) // self._runner.ops.page_size - pages > wire.TAIL_PAGES:
            await self._warm(coming, tokens)
        return pages, fetched

    async def _warm(self, request: Request, tokens: list[int]) -> None:
        name = f"warming-{next(self._numbers)}"
        self._warming[name] = done = asyncio.Event()
        plain = replace(request, id=name, prompt=tokens, output=[], grammar="", processors=())
        requests = [replace(plain, sampling=SamplingParams(max_tokens=0))]
        self.engine.add(requests, self._supplier.claim(requests))
        await done.wait()

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if owner := self._owners.get(output.id):
                owner.outputs.append(output)
                owner.owed.pop(output.id, None)
                if output.finish:
                    self._forget(output.id)
            elif output.id in self._warming:
                self._warming.pop(output.id).set()
        self._tell()

    async def _pulse(self) -> None:
        while True:
            await asyncio.sleep(wire.PULSE_SECONDS)
            self._tell(everyone=True)

    def _tell(self, everyone: bool = False, surely: _Gateway | None = None) -> None:
        """Otherwise only those for whom there is news."""
        journal, changes = self.engine.journal, {}
        entries = [journal.popleft() for _ in range(len(journal))]
        if self._saver:
            self._saver.note(entries)
        for key, present in entries:
            if not in_annex(key):
                changes[short := wire.short_key(key)] = present
                (self._cached.add if present else self._cached.discard)(short)
        loads = {gateway: (len(gateway.requests), sum(gateway.owed.values())) for gateway in self._gateways}
        sequences, owed = map(sum, zip((0, 0), *loads.values(), strict=True))
        for gateway, (own_sequences, own_owed) in loads.items():
            gateway.cache |= changes
            others = wire.Others(len(loads) - 1, sequences - own_sequences, owed - own_owed)
            adapters = None if gateway.adapters is self._adapters else self._adapters
            news = gateway.outputs or changes or others != gateway.others or adapters is not None
            if everyone or gateway is surely or news:
                names = self._runner.model_hash, self._runner.kin
                told = gateway.outputs, gateway.cache, others, gateway.taken, *names, adapters
                gateway.link.send(wire.News(*told, self.engine.stats.kv_usage).packed())
                gateway.outputs, gateway.cache, gateway.others, gateway.adapters = [], {}, others, self._adapters
