"""Serves an engine over sockets. It takes the gateways' requests, and sends each its outputs and the engine's state."""

import asyncio
import itertools
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial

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
from shoal.engine.cache.manager import KVCacheManager
from shoal.engine.cache.stores.tier_client import TierMetrics
from shoal.engine.distributed.parallel_state import Rendezvous
from shoal.engine.loop import EngineLoop
from shoal.engine.lora import LoraSlotUsage
from shoal.engine.request import Request, SamplingParams, TokenOutput

_SNAPSHOT_TTL_SECONDS = 5  # how long a copied KV snapshot waits for its request, which may have ended meanwhile


@dataclass(eq=False)
class _GatewayPeer:
    """One connected gateway: its requests, and what it has been sent so far."""

    connection: connection.Connection[engine_messages.ToEngine, engine_messages.ToGateway]
    cache_changes: dict[int, bool]  # unsent changes to the prefix cache: whether each short key is now cached
    requests: set[str] = field(default_factory=set)
    # The gateway's estimate of each stream's uncached prompt tokens. An entry is under the id of the stream's first
    # request, and is removed when that request has its first output.
    pending_tokens: dict[str, int] = field(default_factory=dict)
    outputs: list[TokenOutput] = field(default_factory=list)  # not yet sent
    # The other gateways' load, as it was last sent to this one.
    other_gateways: engine_messages.OtherGatewaysLoad = field(default_factory=engine_messages.OtherGatewaysLoad)
    num_submits: int = 0  # a running total of the `SubmitRequests` received from this gateway
    adapters: frozenset[str] = frozenset()  # the loaded adapters, as they were last sent to this gateway


class EngineServer:
    """Runs one rank's engine loop and KV page server. Only on an engine's leader does it accept gateways."""

    def __init__(
        self, config: EngineConfig, host_share: tuple[int, int] = (0, 1), rendezvous: Rendezvous | None = None
    ) -> None:
        loop = asyncio.get_running_loop()

        def emit(outputs: list[TokenOutput]) -> None:
            loop.call_soon_threadsafe(self._deliver_outputs, outputs)

        self.engine_loop = EngineLoop(config, host_share, emit, rendezvous)
        self.warnings: deque[str] = deque(maxlen=16)  # for the operator; the owner empties it
        self._config = config
        self._kv_store: WorkerKVStore | None = None
        self._offloader: KVOffloader | None = None
        self._gateways: set[_GatewayPeer] = set()
        self._owners: dict[str, _GatewayPeer] = {}  # the gateway that sent each request, by request id
        self._cached_keys: set[int] = set()  # the short key of each page in the prefix cache
        self._adapters = frozenset[str]()
        self._migration_prefills: dict[str, asyncio.Event] = {}  # by request id, what each `_prefill` waits on
        self._migration_prefill_counter = itertools.count()
        self._tasks = BackgroundTasks()
        self._listener: asyncio.Server | None = None
        self._is_draining = False

    async def listen(self, host: str) -> tuple[engine_messages.EngineInfo | None, engine_messages.KVEndpoint]:
        """Waits for the model to load, raising whatever stopped it, and starts listening.

        Returns the engine's description, or None on a rank that is not a leader, and this rank's KV endpoint.
        """
        self._runner = runner = await asyncio.wrap_future(self.engine_loop.started)
        if urls := parse_store_urls(self._config.kv_store):
            self._kv_store = WorkerKVStore(urls, runner, host, self.warnings.append)
            await self._kv_store.store.open()
        self.page_server = page_server = KVPageServer(self.engine_loop, runner, self._kv_store)
        endpoint = await page_server.listen(host, self._config.kv_transport)
        if not self.engine_loop.is_leader:
            return None, endpoint
        if urls:
            page_bytes = [pool.page_bytes for pool in runner.kv_memory.pools]
            self._offloader = KVOffloader(
                self.engine_loop, page_server, page_bytes, self._config.kv_store_write == "back"
            )
        self._peer_fetcher = PeerKVFetcher(self.engine_loop, runner, page_server)
        self._loader = KVLoader(self.engine_loop, page_server, self._peer_fetcher, self._offloader)
        await self._loader.attach()
        self._listener, address = await connection.listen(host, engine_messages.ToEngine, self._serve)
        self._keepalive_task = asyncio.create_task(self._send_keepalives())
        max_num_seqs = runner.capacity.sequences
        max_num_tokens = runner.capacity.rows  # `rows` is the most tokens in a step
        page_size = runner.backend.page_size
        info = engine_messages.EngineInfo(
            address, runner.model_hash, page_size, max_num_seqs, max_num_tokens, (endpoint,), runner.kv_compat_hash
        )
        return info, endpoint

    async def drain(self) -> None:
        """Goes on serving until every gateway has moved its requests away and hung up, then flushes to the KV store."""
        self._is_draining = True
        if self._listener:
            self._listener.close()
        for gateway in self._gateways:
            gateway.connection.send(engine_messages.EngineDraining())
        while self._gateways:
            await asyncio.sleep(0.01)
        if self._offloader:
            self._send_updates()
            await self._offloader.flush()

    def kv_store_stats(self) -> TierMetrics:
        return self._kv_store.store.metrics() if self._kv_store else {}

    def stop(self) -> None:
        """Ends the engine loop, and closes the KV store and the gateways' connections."""
        self.engine_loop.stop()
        if self._offloader:
            self._offloader.stop()
        if self._kv_store:
            self._kv_store.store.close()
        if self._listener:
            self._listener.close()
            self._keepalive_task.cancel()
        for gateway in self._gateways:
            gateway.connection.close()

    def publish_lora_slots(self, slots: dict[str, int]) -> LoraSlotUsage:
        """Tells the engine and the gateways which adapters are loaded, and returns the demand for adapters."""
        usage = self.engine_loop.lora_slots.set_slots(slots)
        if slots.keys() != self._adapters:
            self._adapters = frozenset(slots)
            self.engine_loop.wake()  # it may be asleep, with only waiting requests
            self._send_updates()
        return usage

    def fail_requests(self, ids: list[str], error: str) -> None:
        """Aborts the requests, and sends each the error as its last output."""
        self.engine_loop.abort_requests(ids)
        self._deliver_outputs([TokenOutput(request_id, None, finish_reason="error", error=error) for request_id in ids])

    async def _serve(self, peer: connection.Connection[engine_messages.ToEngine, engine_messages.ToGateway]) -> None:
        """Handles one gateway's messages until it hangs up, and then aborts its requests."""
        if self._is_draining:
            return
        gateway = _GatewayPeer(peer, dict.fromkeys(self._cached_keys, True))
        self._gateways.add(gateway)
        try:
            self._send_updates(always_to=gateway)
            async for message in peer:
                if isinstance(message, engine_messages.SubmitRequests):
                    self._add_requests(gateway, message)
                elif isinstance(message, engine_messages.AbortRequests):
                    self._abort(message.request_ids)
                elif isinstance(message, engine_messages.CloseSession):
                    self.engine_loop.call_with_cache(partial(KVCacheManager.close_session, session=message.session))
                else:
                    self._tasks.start(self._prepare_migration(gateway, message))
                self._send_updates()
        finally:
            self._gateways.remove(gateway)
            self._abort(list(gateway.requests))

    def _add_requests(self, gateway: _GatewayPeer, submit: engine_messages.SubmitRequests) -> None:
        requests = submit.unpack()
        gateway.pending_tokens[requests[0].id] = submit.num_uncached_tokens
        for request in requests:
            self._owners[request.id] = gateway
            gateway.requests.add(request.id)
        gateway.num_submits += 1
        # The requests are acknowledged before the engine sees them. If they crash it, the gateway then knows that they
        # had arrived, and can count the crash against them.
        self._send_updates(always_to=gateway)
        matches = self._loader.match_requests(
            requests, submit.kv_source, lambda size: gateway.connection.send(engine_messages.KVFetched(size))
        )
        self.engine_loop.add_requests(requests, matches)

    def _abort(self, ids: list[str]) -> None:
        self.engine_loop.abort_requests([request_id for request_id in ids if self._forget(request_id)])

    def _forget(self, request_id: str) -> bool:
        """Removes a request from its gateway's records, and returns whether it was there."""
        if owner := self._owners.pop(request_id, None):
            owner.requests.remove(request_id)
            owner.pending_tokens.pop(request_id, None)
        return owner is not None

    async def _prepare_migration(self, gateway: _GatewayPeer, migration: engine_messages.PrepareMigration) -> None:
        """Gets the KV of requests that are about to move here, and tells the gateway when that is done."""
        # The first request is prepared alone, so that the prompt that they all share is copied only once.
        first, *rest = migration.submit.unpack()
        num_pages = num_bytes = 0
        try:
            num_pages, num_bytes = await self._prepare_request(first, migration)
            results = await asyncio.gather(*(self._prepare_request(request, migration) for request in rest))
            num_bytes += sum(size for _, size in results)
        finally:  # the gateway is answered even after a failure, since the requests can move without their pages
            gateway.connection.send(engine_messages.MigrationPrepared(migration.ticket, num_bytes, num_pages))
        if migration.weights_changed:
            await asyncio.sleep(_SNAPSHOT_TTL_SECONDS)
            for request in (first, *rest):
                self._peer_fetcher.discard_snapshot(request.id)

    async def _prepare_request(self, request: Request, migration: engine_messages.PrepareMigration) -> tuple[int, int]:
        """Copies one request's KV from its source, and returns the leading pages now cached and the bytes copied.

        What cannot be copied is computed now, while the source still serves the request.
        """
        tokens = request.prompt + request.output
        source = migration.source
        if request.adapter and request.adapter not in self._adapters:
            # Running one token serves only to get the adapter loaded, so that the request need not wait for it later.
            await self._prefill(request, tokens[:1])
        if migration.weights_changed and request.output:
            snapshot_bytes = await self._peer_fetcher.fetch_snapshot(request.id, source)
            if snapshot_bytes:  # 0 if no snapshot was copied; the request's cached prefix is then copied as usual
                return 0, snapshot_bytes
        moved_request = replace(request, prefilled_by=migration.prefilled_by) if migration.prefilled_by else request
        num_pages, num_bytes = await self._peer_fetcher.fetch_prefix(request, moved_request, source)
        num_missing_pages = len(tokens) // self._runner.backend.page_size - num_pages
        if request.output and num_missing_pages > engine_messages.MAX_MIGRATION_TAIL_PAGES:
            await self._prefill(moved_request, tokens)
        return num_pages, num_bytes

    async def _prefill(self, request: Request, tokens: list[int]) -> None:
        """Runs the tokens as a prompt that generates nothing, which caches their KV and loads the request's adapter."""
        name = f"migration-prefill-{next(self._migration_prefill_counter)}"
        self._migration_prefills[name] = done = asyncio.Event()
        unconstrained = replace(request, id=name, prompt=tokens, output=[], grammar="", logits_processors=())
        requests = [replace(unconstrained, sampling=SamplingParams(max_tokens=0))]
        self.engine_loop.add_requests(requests, self._loader.match_requests(requests))
        await done.wait()

    def _deliver_outputs(self, outputs: list[TokenOutput]) -> None:
        for output in outputs:
            if owner := self._owners.get(output.id):
                owner.outputs.append(output)
                owner.pending_tokens.pop(output.id, None)
                if output.finish_reason:
                    self._forget(output.id)
            elif output.id in self._migration_prefills:
                self._migration_prefills.pop(output.id).set()
        self._send_updates()

    async def _send_keepalives(self) -> None:
        while True:
            await asyncio.sleep(engine_messages.KEEPALIVE_SECONDS)
            self._send_updates(to_all=True)

    def _send_updates(self, to_all: bool = False, always_to: _GatewayPeer | None = None) -> None:
        """Sends each gateway its outputs and the changes to the engine's state.

        A gateway for which there is nothing new is skipped, unless `to_all` is set or it is `always_to`.
        """
        cache_changes = self._take_cache_changes()
        loads = {gateway: (len(gateway.requests), sum(gateway.pending_tokens.values())) for gateway in self._gateways}
        total_requests, total_tokens = map(sum, zip((0, 0), *loads.values(), strict=True))
        for gateway, (num_requests, num_tokens) in loads.items():
            gateway.cache_changes |= cache_changes
            others = engine_messages.OtherGatewaysLoad(
                len(loads) - 1, total_requests - num_requests, total_tokens - num_tokens
            )
            adapters = None if gateway.adapters is self._adapters else self._adapters
            has_changes = gateway.outputs or cache_changes or others != gateway.other_gateways or adapters is not None
            if not (has_changes or to_all or gateway is always_to):
                continue
            message = engine_messages.EngineOutputs(
                gateway.outputs,
                gateway.cache_changes,
                others,
                gateway.num_submits,
                self._runner.model_hash,
                self._runner.kv_compat_hash,
                adapters,
                self.engine_loop.stats.kv_usage,
                self.engine_loop.weight_version,
            )
            gateway.connection.send(message.pack())
            gateway.outputs = []
            gateway.cache_changes = {}
            gateway.other_gateways = others
            gateway.adapters = self._adapters

    def _take_cache_changes(self) -> dict[int, bool]:
        """Empties the engine's queue of KV events into the offloader, and returns them in the gateways' form."""
        queue = self.engine_loop.kv_events
        events = [queue.popleft() for _ in range(len(queue))]
        if self._offloader:
            self._offloader.on_cache_events(events)
        changes = {}
        for key, is_cached in events:
            if is_hybrid_key(key):
                continue
            short_key = engine_messages.short_key(key)
            changes[short_key] = is_cached
            if is_cached:
                self._cached_keys.add(short_key)
            else:
                self._cached_keys.discard(short_key)
        return changes
