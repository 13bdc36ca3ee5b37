"""One scheduler of a replica, as a gateway knows it. A replica has just one, unless attention is data-parallel."""

import asyncio
import bisect
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from shoal.actors.gateway.routing.stream import Attempt, AttemptOutcome, RequestStream
from shoal.actors.policies.routing import (
    MAX_PENDING_RECOMPUTE_STEPS,
    RouteCandidate,
    admission_limit,
    has_enough_prefill_work,
)
from shoal.actors.protocol import connection, engine_messages
from shoal.actors.protocol.control import Heartbeat
from shoal.engine.request import TokenOutput


@dataclass(frozen=True, slots=True)
class InFlightRequest:
    """A request in a lane, with all that its outputs are added to."""

    id: str  # its own, not the one on the wire
    stream: RequestStream
    attempt: Attempt
    output_tokens: list[int]  # the request's


class EngineClient:
    def __init__(
        self,
        report: Heartbeat,
        number: int,
        peer: connection.Connection[engine_messages.ToGateway, engine_messages.ToEngine],
    ) -> None:
        self.replica_id, self.is_prefill, self.dp_rank, self.connection = report.id, report.is_prefill, number, peer
        self.info = info = report.engines[number]
        self.cached_page_keys: set[int] = set()
        self.cache_revision = 0  # of that, and of its hash
        self.outputs_received = asyncio.Event()  # it wakes those who wait, and is never left set
        self.streams: dict[RequestStream, int] = {}  # each with the number of its submission
        self.pending_tokens: dict[
            RequestStream, int
        ] = {}  # those that have had no output here, with their uncached tokens
        self.num_incoming_sequences = 0  # sequences whose pages are on their way here
        self.last_used = -1
        self.silent_ticks = 0
        self.is_draining = False
        self._pace = math.ceil(MAX_PENDING_RECOMPUTE_STEPS * info.max_num_batched_tokens)
        self._requests: dict[str, InFlightRequest] = {}  # by wire id
        self._kinds = Counter[tuple[int, str]]()  # of those, by priority and adapter
        self.loaded_adapters = frozenset[str]()  # that it has ready
        self._others, self.kv_usage = engine_messages.OtherGatewaysLoad(), 0.0
        self._submitted = self._taken = 0
        self._tickets = itertools.count()
        self._preparing: dict[int, asyncio.Future[engine_messages.MigrationPrepared | None]] = {}

    def has_capacity(self, priority: int, adapter: str = "") -> bool:
        """Sequences of a worse priority do not count: the engine puts them behind, or preempts them. Those that wait
        for an adapter have as many seats again, which only they need."""
        ready, waiting = self.num_incoming_sequences, 0
        for (level, theirs), count in self._kinds.items():
            if level <= priority:
                ready, waiting = (ready + count, waiting) if self.is_adapter_ready(theirs) else (ready, waiting + count)
        own = ready if self.is_adapter_ready(adapter) else max(ready, waiting)
        seats = admission_limit(self.info.max_num_seqs)
        return own + self._others.num_sequences < seats or own < seats / (1 + self._others.num_gateways)

    def has_prefill_capacity(self, stream: RequestStream) -> bool:
        """Calls that wait for an adapter take no rows, so they hold back no other."""
        owed = [
            n
            for one, n in self.pending_tokens.items()
            if one.priority <= stream.priority and self.is_adapter_ready(one.adapter)
        ]
        if stream.num_attempts:
            return sum(owed) < self._pace
        return not has_enough_prefill_work(owed, self.info.max_num_batched_tokens)

    def num_cached_pages(self, stream: RequestStream) -> int:
        return bisect.bisect_left(
            stream.short_page_keys(self.info), True, key=lambda key: key not in self.cached_page_keys
        )

    def num_uncached_tokens(self, stream: RequestStream) -> int:
        """Pages that calls ahead of it are about to compute count as cached."""
        keys, pages = stream.short_page_keys(self.info), self.num_cached_pages(stream)
        for other in self.pending_tokens:
            theirs = other.short_page_keys(self.info)
            while pages < min(len(keys), len(theirs)) and keys[pages] == theirs[pages]:
                pages += 1
        return stream.num_tokens - pages * self.info.page_size

    def make_candidate(self, number: int, stream: RequestStream) -> RouteCandidate:
        sequences = len(self._requests) + self.num_incoming_sequences + self._others.num_sequences
        owed = sum(self.pending_tokens.values()) + self._others.pending_tokens
        lacks = not (
            self.is_adapter_ready(stream.adapter)
            or any(other.adapter == stream.adapter for other in self.pending_tokens)
        )
        return RouteCandidate(
            number, sequences, owed, self.num_uncached_tokens(stream), self.last_used, lacks, self.kv_usage
        )

    def is_adapter_ready(self, adapter: str) -> bool:
        return not adapter or adapter in self.loaded_adapters

    def submit(self, stream: RequestStream, uncached: int, donor: engine_messages.KVSource | None) -> None:
        moving = stream.num_attempts > 0
        leg = Attempt(self.replica_id, self.info.address.host, time.monotonic())
        stream.attempts.append(leg)
        stream.model_hash = stream.model_hash or self.info.model_hash
        stream.is_disaggregated |= stream.needs_prefill and self.is_prefill
        self._submitted += 1
        self.streams[stream], self.pending_tokens[stream] = self._submitted, uncached
        for request in stream.unfinished.values():
            self._requests[stream.wire_id(request.id)] = InFlightRequest(request.id, stream, leg, request.output)
        self._kinds[stream.priority, stream.adapter] += len(stream.unfinished)
        self.connection.send(
            engine_messages.SubmitRequests.from_requests(
                stream.build_engine_requests(self._pace if moving else None), uncached, donor
            )
        )

    def has_acknowledged(self, stream: RequestStream) -> bool:
        """Not if the lane was dead already when the stream was sent, as when a node takes several with it."""
        return self.streams[stream] <= self._taken

    def release(self, stream: RequestStream, ids: list[str], outcome: AttemptOutcome) -> None:
        """Of requests that are still among the stream's unfinished."""
        sent = [stream.wire_id(request_id) for request_id in ids]
        for wire_id in sent:
            del self._requests[wire_id]
        kind = stream.priority, stream.adapter
        self._kinds[kind] -= len(ids)
        if self._kinds[kind] <= 0:
            del self._kinds[kind]
        if len(ids) == len(stream.unfinished):
            del self.streams[stream]
            self.pending_tokens.pop(stream, None)
            stream.attempts[-1].end_time, stream.attempts[-1].outcome = time.monotonic(), outcome
        if outcome != "finished":
            self.connection.send(engine_messages.AbortRequests(sent))

    def match_output(self, output: TokenOutput) -> InFlightRequest | None:
        """Finds an output's request, and gives the output that one's own id. None if it has been aborted or moved."""
        sent = self._requests.get(output.id)
        if sent:
            output.id = sent.id
            self.pending_tokens.pop(sent.stream, None)
        return sent

    def update_state(self, news: engine_messages.EngineOutputs) -> None:
        self._others, self._taken, self.kv_usage = news.other_gateways, news.num_submits, news.kv_usage
        self.loaded_adapters = self.loaded_adapters if news.adapters is None else news.adapters
        self.cache_revision += bool(news.cache_changes) or news.model_hash != self.info.model_hash
        if news.model_hash != self.info.model_hash:
            self.info = replace(self.info, model_hash=news.model_hash, kv_compat_hash=news.kv_compat_hash)
            for stream in self.streams:
                stream.model_hash, stream.weights_changed = (
                    stream.model_hash if stream.nan_retry else news.model_hash,
                    True,
                )
        for key, present in news.cache_changes.items():
            (self.cached_page_keys.add if present else self.cached_page_keys.discard)(key)
        self.outputs_received.set()
        self.outputs_received.clear()

    def reserve_capacity(self, stream: RequestStream) -> Callable[..., None]:
        """Keeps seats for it, until the result is called."""
        count = len(stream.unfinished)

        def release(*_: object) -> None:
            self.num_incoming_sequences -= count

        self.num_incoming_sequences += count
        return release

    async def prefetch_kv(
        self, stream: RequestStream, source: "EngineClient", prefilled_by: bytes = b"", prompt_only: bool = False
    ) -> engine_messages.MigrationPrepared | None:
        """Has the stream's KV brought here. Gives None if this lane was lost."""
        ticket, requests = next(self._tickets), stream.build_engine_requests(self._pace)
        self._preparing[ticket] = done = asyncio.Future[engine_messages.MigrationPrepared | None]()
        if prompt_only:  # with no output, nothing that is missing is computed
            requests = [replace(requests[0], prompt=requests[0].prompt + requests[0].output, output=[])]
        self.connection.send(
            engine_messages.PrepareMigration(
                ticket,
                engine_messages.SubmitRequests.from_requests(requests),
                source.info,
                stream.weights_changed,
                prefilled_by,
            )
        )
        try:
            return await done
        finally:
            del self._preparing[ticket]

    def on_kv_prefetched(self, ticket: int, answer: engine_messages.MigrationPrepared | None) -> None:
        if (done := self._preparing.get(ticket)) and not done.done():
            done.set_result(answer)

    def cancel_prefetches(self) -> None:
        for ticket in self._preparing:
            self.on_kv_prefetched(ticket, None)

    def is_unresponsive(self, rank_timeout: float) -> bool:
        """Moving a stream needlessly costs only time, so a gateway waits less than the controller does."""
        return self.silent_ticks > math.ceil(max(1, rank_timeout / 4) / engine_messages.KEEPALIVE_SECONDS)
