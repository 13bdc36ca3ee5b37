"""A lane behind a socket: takes requests from gateways' links, and sends each its own outputs and the lane's news."""

import asyncio
import itertools
from collections import deque
from dataclasses import dataclass, field, replace
from operator import methodcaller

from shoal.actors.protocol import connection, engine_messages
from shoal.actors.replica.kv.loader import KVLoader
from shoal.actors.replica.kv.offloader import KVOffloader
from shoal.actors.replica.kv.page_server import KVPageServer
from shoal.actors.replica.kv.peer_fetcher import PeerKVFetcher
from shoal.actors.replica.kv.worker_store import WorkerKVStore
from shoal.configs.engine import EngineConfig
from shoal.configs.stores import parse_store_urls
from shoal.engine.background_tasks import BackgroundTasks
from shoal.engine.cache.hybrid import is_hybrid_key
from shoal.engine.cache.stores.tier_client import TierMetrics
from shoal.engine.distributed.parallel_state import Rendezvous
from shoal.engine.loop import EngineLoop
from shoal.engine.lora import LoraSlotUsage
from shoal.engine.request import Request, SamplingParams, TokenOutput

_HEIR_SECONDS = 5  # that inexact KV waits for its request, which may have ended meanwhile


@dataclass(eq=False)
class _GatewayPeer:
    connection: connection.Connection[engine_messages.ToEngine, engine_messages.ToGateway]
    cache_changes: dict[int, bool]  # changes that it has not been told
    requests: set[str] = field(default_factory=set)
    pending_tokens: dict[str, int] = field(default_factory=dict)  # by a call's first request, until that has an output
    outputs: list[TokenOutput] = field(default_factory=list)
    other_gateways: engine_messages.OtherGatewaysLoad = field(
        default_factory=engine_messages.OtherGatewaysLoad
    )  # as it was last told
    num_submits: int = 0
    adapters: frozenset[str] = frozenset()


class EngineServer:
    """Every rank has one, for its engine and its pages. Only a lane's leader takes gateways."""

    def __init__(
        self, config: EngineConfig, place: tuple[int, int] = (0, 1), meeting: Rendezvous | None = None
    ) -> None:
        loop = asyncio.get_running_loop()

        def emit(outputs: list[TokenOutput]) -> None:
            loop.call_soon_threadsafe(self._deliver, outputs)

        self.engine_loop = EngineLoop(config, place, emit, meeting)
        self.warnings: deque[str] = deque(maxlen=16)  # for the operator; the owner empties it
        self._config = config
        self._shelf: WorkerKVStore | None = None
        self._saver: KVOffloader | None = None
        self._gateways: set[_GatewayPeer] = set()
        self._owners: dict[str, _GatewayPeer] = {}
        self._cached: set[int] = set()
        self._adapters = frozenset[str]()
        self._warming: dict[str, asyncio.Event] = {}
        self._numbers = itertools.count()
        self._tasks = BackgroundTasks()
        self._listener: asyncio.Server | None = None
        self._leaving = False

    async def listen(self, host: str) -> tuple[engine_messages.EngineInfo | None, engine_messages.KVEndpoint]:
        """Waits for the model to load, and raises what stopped it."""
        self._runner = runner = await asyncio.wrap_future(self.engine_loop.started)
        if urls := parse_store_urls(self._config.kv_store):
            self._shelf = WorkerKVStore(urls, runner, host, self.warnings.append)
            await self._shelf.store.open()
        self.page_server = pages = KVPageServer(self.engine_loop, runner, self._shelf)
        port = await pages.listen(host, self._config.kv_transport)
        if not self.engine_loop.is_leader:
            return None, port
        if urls:
            sizes = [pool.page_bytes for pool in runner.kv_memory.pools]
            self._saver = KVOffloader(self.engine_loop, pages, sizes, self._config.kv_store_write == "back")
        self._peers = PeerKVFetcher(self.engine_loop, runner, pages)
        self._supplier = KVLoader(self.engine_loop, pages, self._peers, self._saver)
        await self._supplier.attach()
        self._listener, address = await connection.listen(host, engine_messages.ToEngine, self._serve)
        self._pulsing = asyncio.create_task(self._pulse())
        seats, rows = runner.capacity.sequences, runner.capacity.rows
        return engine_messages.EngineInfo(
            address, runner.model_hash, runner.backend.page_size, seats, rows, (port,), runner.kv_compat_hash
        ), port

    async def drain(self) -> None:
        """Serves on until every gateway has moved its requests elsewhere and hung up."""
        self._leaving = True
        if self._listener:
            self._listener.close()
        for gateway in self._gateways:
            gateway.connection.send(engine_messages.EngineDraining())
        while self._gateways:
            await asyncio.sleep(0.01)
        if self._saver:
            self._tell()
            await self._saver.flush()

    def kv_store_stats(self) -> TierMetrics:
        return self._shelf.store.metrics() if self._shelf else {}

    def stop(self) -> None:
        self.engine_loop.stop()
        if self._saver:
            self._saver.stop()
        if self._shelf:
            self._shelf.store.close()
        if self._listener:
            self._listener.close()
            self._pulsing.cancel()
        for gateway in self._gateways:
            gateway.connection.close()

    def publish_lora_slots(self, slots: dict[str, int]) -> LoraSlotUsage:
        needs = self.engine_loop.lora_slots.set_slots(slots)
        if slots.keys() != self._adapters:
            self._adapters = frozenset(slots)
            self.engine_loop.wake()  # it may be asleep, with only waiting requests
            self._tell()
        return needs

    def fail_requests(self, ids: list[str], error: str) -> None:
        self.engine_loop.abort_requests(ids)
        self._deliver([TokenOutput(request_id, None, finish_reason="error", error=error) for request_id in ids])

    async def _serve(self, peer: connection.Connection[engine_messages.ToEngine, engine_messages.ToGateway]) -> None:
        if self._leaving:
            return
        self._gateways.add(gateway := _GatewayPeer(peer, dict.fromkeys(self._cached, True)))
        try:
            self._tell(surely=gateway)
            async for message in peer:
                if isinstance(message, engine_messages.SubmitRequests):
                    self._add(gateway, message)
                elif isinstance(message, engine_messages.AbortRequests):
                    self._abort(message.request_ids)
                elif isinstance(message, engine_messages.CloseSession):
                    self.engine_loop.call_with_cache(methodcaller("close_session", message.session))
                else:
                    self._tasks.start(self._prepare(gateway, message))
                self._tell()
        finally:
            self._gateways.remove(gateway)
            self._abort(list(gateway.requests))

    def _add(self, gateway: _GatewayPeer, submit: engine_messages.SubmitRequests) -> None:
        requests = submit.unpack()
        gateway.pending_tokens[requests[0].id] = submit.num_uncached_tokens
        for request in requests:
            self._owners[request.id] = gateway
            gateway.requests.add(request.id)
        gateway.num_submits += 1
        self._tell(surely=gateway)  # before they can crash the engine
        claims = self._supplier.match_requests(
            requests, submit.kv_source, lambda size: gateway.connection.send(engine_messages.KVFetched(size))
        )
        self.engine_loop.add_requests(requests, claims)

    def _abort(self, ids: list[str]) -> None:
        self.engine_loop.abort_requests([request_id for request_id in ids if self._forget(request_id)])

    def _forget(self, request_id: str) -> bool:
        if owner := self._owners.pop(request_id, None):
            owner.requests.remove(request_id)
            owner.pending_tokens.pop(request_id, None)
        return owner is not None

    async def _prepare(self, gateway: _GatewayPeer, order: engine_messages.PrepareMigration) -> None:
        first, *rest = order.submit.unpack()  # the first brings the prompt that they share
        pages = fetched = 0
        try:
            pages, fetched = await self._bring(first, order)
            fetched += sum(size for _, size in await asyncio.gather(*(self._bring(one, order) for one in rest)))
        finally:  # the requests can come without their pages
            gateway.connection.send(engine_messages.MigrationPrepared(order.ticket, fetched, pages))
        if order.maybe_inexact:
            await asyncio.sleep(_HEIR_SECONDS)
            for request in (first, *rest):
                self._peers.discard_snapshot(request.id)

    async def _bring(self, request: Request, order: engine_messages.PrepareMigration) -> tuple[int, int]:
        """As `Peers.fetch`. What cannot be copied is computed now, while the source still serves."""
        tokens, source = request.prompt + request.output, order.source
        if request.adapter and request.adapter not in self._adapters:
            await self._warm(request, tokens[:1])
        if order.maybe_inexact and request.output and (size := await self._peers.fetch_snapshot(request.id, source)):
            return 0, size
        coming = replace(request, prefilled_by=order.prefilled_by) if order.prefilled_by else request
        pages, fetched = await self._peers.fetch_prefix(request, coming, source)
        if (
            request.output
            and len(tokens) // self._runner.backend.page_size - pages > engine_messages.MAX_MIGRATION_TAIL_PAGES
        ):
            await self._warm(coming, tokens)
        return pages, fetched

    async def _warm(self, request: Request, tokens: list[int]) -> None:
        name = f"warming-{next(self._numbers)}"
        self._warming[name] = done = asyncio.Event()
        plain = replace(request, id=name, prompt=tokens, output=[], grammar="", logits_processors=())
        requests = [replace(plain, sampling=SamplingParams(max_tokens=0))]
        self.engine_loop.add_requests(requests, self._supplier.match_requests(requests))
        await done.wait()

    def _deliver(self, outputs: list[TokenOutput]) -> None:
        for output in outputs:
            if owner := self._owners.get(output.id):
                owner.outputs.append(output)
                owner.pending_tokens.pop(output.id, None)
                if output.finish_reason:
                    self._forget(output.id)
            elif output.id in self._warming:
                self._warming.pop(output.id).set()
        self._tell()

    async def _pulse(self) -> None:
        while True:
            await asyncio.sleep(engine_messages.KEEPALIVE_SECONDS)
            self._tell(everyone=True)

    def _tell(self, everyone: bool = False, surely: _GatewayPeer | None = None) -> None:
        """Otherwise only those for whom there is news."""
        journal, changes = self.engine_loop.kv_events, {}
        entries = [journal.popleft() for _ in range(len(journal))]
        if self._saver:
            self._saver.on_cache_events(entries)
        for key, present in entries:
            if not is_hybrid_key(key):
                changes[short := engine_messages.short_key(key)] = present
                (self._cached.add if present else self._cached.discard)(short)
        loads = {gateway: (len(gateway.requests), sum(gateway.pending_tokens.values())) for gateway in self._gateways}
        sequences, owed = map(sum, zip((0, 0), *loads.values(), strict=True))
        for gateway, (own_sequences, own_owed) in loads.items():
            gateway.cache_changes |= changes
            others = engine_messages.OtherGatewaysLoad(len(loads) - 1, sequences - own_sequences, owed - own_owed)
            adapters = None if gateway.adapters is self._adapters else self._adapters
            news = gateway.outputs or changes or others != gateway.other_gateways or adapters is not None
            if everyone or gateway is surely or news:
                names = self._runner.model_hash, self._runner.kv_compat_hash
                told = gateway.outputs, gateway.cache_changes, others, gateway.num_submits, *names, adapters
                gateway.connection.send(engine_messages.EngineOutputs(*told, self.engine_loop.stats.kv_usage).pack())
                gateway.outputs, gateway.cache_changes, gateway.other_gateways, gateway.adapters = (
                    [],
                    {},
                    others,
                    self._adapters,
                )
