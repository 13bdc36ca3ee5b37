"""The gateway's side of its connection to one engine.

An engine is one scheduler and its ranks. A replica has a single engine, unless its attention is data-parallel.
"""

import asyncio
import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from shoal.actors.gateway.routing.stream import AttemptOutcome, InFlightRequest, RequestStream
from shoal.actors.policies.routing import (
    MAX_PENDING_RECOMPUTE_STEPS,
    RouteCandidate,
    admission_limit,
    has_enough_prefill_work,
)
from shoal.actors.protocol import engine_messages
from shoal.actors.protocol.connection import Connection
from shoal.actors.protocol.control import Heartbeat
from shoal.engine.request import TokenOutput


class EngineClient:
    """Sends streams to one engine, and tracks that engine's load, prefix cache and loaded adapters."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        dp_rank: int,
        connection: Connection[engine_messages.ToGateway, engine_messages.ToEngine],
    ) -> None:
        self.replica_id = heartbeat.id
        self.is_prefill = heartbeat.is_prefill
        self.dp_rank = dp_rank
        self.connection = connection
        self.info = heartbeat.engines[dp_rank]
        # The gateway numbers its routing choices. This is the last that picked this engine, or -1 if none has.
        self.last_used = -1
        self.silent_ticks = 0  # router ticks since the engine's last message
        self.is_draining = False
        self.outputs_received = asyncio.Event()  # pulsed for each `EngineOutputs`, and never left set
        # This limits resumed streams (those that have been on an engine before) in two ways. The engine computes at
        # most this many tokens of each of their requests in one step. And a resumed stream is sent here only while
        # fewer tokens than this are pending. Both keep recomputation from slowing the engine's other streams.
        self._max_recompute_tokens = math.ceil(MAX_PENDING_RECOMPUTE_STEPS * self.info.max_num_batched_tokens)

        # What the engine has reported.
        self.cached_page_keys: set[int] = set()
        self.cache_revision = 0  # rises whenever the cached pages or the model hash change
        self.ready_adapters = frozenset[str]()  # the ids of those in a device slot, and open to new requests
        self.kv_usage = 0.0
        self.weight_version = ""
        self._other_gateways = engine_messages.OtherGatewaysLoad()
        # A running total of this gateway's submissions that the engine has received.
        self._num_acknowledged = 0

        # What this gateway has sent.
        # The streams on this engine, each with the value that `_num_submitted` had once it was sent.
        self.streams: dict[RequestStream, int] = {}
        # The uncached tokens of each stream that has had no output here yet.
        self.prefill_tokens_by_stream: dict[RequestStream, int] = {}
        self.num_incoming_sequences = 0  # sequences whose KV pages are being copied here
        self._requests: dict[str, InFlightRequest] = {}  # by wire id
        self._request_counts = Counter[tuple[int, str]]()  # by priority and adapter
        # A running total of the submissions. Each `submit` makes one.
        self._num_submitted = 0
        # A ticket is a number that pairs a `PrepareMigration` message with its reply.
        self._tickets = itertools.count()
        self._prefetches: dict[int, asyncio.Future[engine_messages.MigrationPrepared | None]] = {}  # by ticket

    # Load and cache

    def has_capacity(self, priority: int, adapter: str = "") -> bool:
        """Returns whether the engine may be sent more sequences with this priority and adapter.

        Sequences of a worse (numerically higher) priority do not count, since the engine queues them last or preempts
        them. Sequences that wait for an adapter to load are counted separately against the same limit, and hold back
        only new sequences whose adapter is not loaded either. A gateway may always use its equal share of the limit,
        whatever the other gateways have sent.
        """
        num_runnable = self.num_incoming_sequences
        num_awaiting_adapter = 0
        for (other_priority, other_adapter), count in self._request_counts.items():
            if other_priority > priority:
                continue
            if self.is_adapter_ready(other_adapter):
                num_runnable += count
            else:
                num_awaiting_adapter += count
        num_local = num_runnable if self.is_adapter_ready(adapter) else max(num_runnable, num_awaiting_adapter)
        limit = admission_limit(self.info.max_num_seqs)
        others = self._other_gateways
        return num_local + others.num_sequences < limit or num_local < limit / (1 + others.num_gateways)

    def has_prefill_capacity(self, stream: RequestStream) -> bool:
        """Returns whether few enough prompt tokens are pending ahead of the stream for it to be sent now.

        Streams that wait for an adapter use none of a step's tokens, so they do not count.
        """
        tokens_ahead = [
            num_tokens
            for other, num_tokens in self.prefill_tokens_by_stream.items()
            if other.priority <= stream.priority and self.is_adapter_ready(other.adapter)
        ]
        # A stream that is being resumed has a tighter limit than a new stream.
        if stream.num_attempts:
            return sum(tokens_ahead) < self._max_recompute_tokens
        return not has_enough_prefill_work(tokens_ahead, self.info.max_num_batched_tokens)

    def num_cached_pages(self, stream: RequestStream) -> int:
        """Returns how many of the stream's leading pages are in the engine's prefix cache."""
        keys = stream.short_page_keys(self.info)
        return bisect.bisect_left(keys, True, key=lambda key: key not in self.cached_page_keys)

    def num_uncached_tokens(self, stream: RequestStream) -> int:
        """Returns the tokens that the engine would compute. Pages that pending streams will compute count as cached.

        A pending stream is one that has been sent to this engine and has had no output from it yet.
        """
        keys = stream.short_page_keys(self.info)
        num_pages = self.num_cached_pages(stream)
        for other in self.prefill_tokens_by_stream:
            other_keys = other.short_page_keys(self.info)
            while num_pages < min(len(keys), len(other_keys)) and keys[num_pages] == other_keys[num_pages]:
                num_pages += 1
        return stream.num_tokens - num_pages * self.info.page_size

    def make_candidate(self, index: int, stream: RequestStream) -> RouteCandidate:
        """Returns the snapshot by which a routing policy judges this engine for the stream."""
        will_have_adapter = self.is_adapter_ready(stream.adapter) or any(
            other.adapter == stream.adapter for other in self.prefill_tokens_by_stream
        )
        num_sequences = len(self._requests) + self.num_incoming_sequences + self._other_gateways.num_sequences
        pending_tokens = sum(self.prefill_tokens_by_stream.values()) + self._other_gateways.pending_tokens
        uncached_tokens = self.num_uncached_tokens(stream)
        return RouteCandidate(
            index, num_sequences, pending_tokens, uncached_tokens, self.last_used, not will_have_adapter, self.kv_usage
        )

    def is_adapter_ready(self, adapter: str) -> bool:
        """Returns whether the adapter is in a device slot there. The base model, "", always is."""
        return not adapter or adapter in self.ready_adapters

    def is_unresponsive(self, rank_timeout: float) -> bool:
        """Returns whether the engine has been silent for a quarter of `rank_timeout`, and at least a second.

        Moving a stream needlessly costs only time, so a gateway gives up sooner than the controller does.
        """
        return self.silent_ticks > math.ceil(max(1, rank_timeout / 4) / engine_messages.KEEPALIVE_SECONDS)

    # Requests and outputs

    def submit(
        self, stream: RequestStream, num_uncached_tokens: int, kv_source: engine_messages.KVSource | None
    ) -> None:
        """Sends a stream's unfinished requests. `kv_source` is a peer from which the engine may copy their prefix."""
        max_chunk_tokens = self._max_recompute_tokens if stream.num_attempts else None
        self._requests.update(stream.start_attempt(self.replica_id, self.info, self.is_prefill))
        self._num_submitted += 1
        self.streams[stream] = self._num_submitted
        self.prefill_tokens_by_stream[stream] = num_uncached_tokens
        self._request_counts[stream.priority, stream.adapter] += len(stream.unfinished)
        requests = stream.build_engine_requests(max_chunk_tokens)
        self.connection.send(engine_messages.SubmitRequests.from_requests(requests, num_uncached_tokens, kv_source))

    def has_acknowledged(self, stream: RequestStream) -> bool:
        """Returns whether the engine has confirmed that it received the stream.

        Only then does the engine's crash count against the stream. Otherwise the engine may have been dead already when
        the stream was sent, as when a node fails with several replicas.
        """
        return self.streams[stream] <= self._num_acknowledged

    def release(self, stream: RequestStream, request_ids: list[str], outcome: AttemptOutcome) -> None:
        """Forgets requests, and aborts them on the engine unless they finished there.

        The requests must still be in `stream.unfinished`. Releasing all of them ends the stream's attempt.
        """
        wire_ids = [stream.wire_id(request_id) for request_id in request_ids]
        for wire_id in wire_ids:
            del self._requests[wire_id]
        kind = (stream.priority, stream.adapter)
        self._request_counts[kind] -= len(request_ids)
        if self._request_counts[kind] <= 0:
            del self._request_counts[kind]
        if len(request_ids) == len(stream.unfinished):
            del self.streams[stream]
            self.prefill_tokens_by_stream.pop(stream, None)
            stream.end_attempt(outcome)
        if outcome != "finished":
            self.connection.send(engine_messages.AbortRequests(wire_ids))

    def match_output(self, output: TokenOutput) -> InFlightRequest | None:
        """Returns an output's request, and replaces the output's wire id with that request's id.

        Returns None if the request has been aborted or moved.
        """
        request = self._requests.get(output.id)
        if request:
            output.id = request.id
            self.prefill_tokens_by_stream.pop(request.stream, None)
        return request

    def update_state(self, message: engine_messages.EngineOutputs) -> None:
        """Applies everything in a message but its outputs: load, adapters, new weights and cache changes."""
        self._other_gateways = message.other_gateways
        self._num_acknowledged = message.num_submits
        self.kv_usage = message.kv_usage
        self.weight_version = message.weight_version
        if message.adapters is not None:
            self.ready_adapters = message.adapters
        weights_changed = message.model_hash != self.info.model_hash
        if message.cache_changes or weights_changed:
            self.cache_revision += 1
        if weights_changed:
            self.info = replace(self.info, model_hash=message.model_hash, kv_compat_hash=message.kv_compat_hash)
            for stream in self.streams:
                stream.record_weight_change(message.model_hash)
        for key, is_cached in message.cache_changes.items():
            if is_cached:
                self.cached_page_keys.add(key)
            else:
                self.cached_page_keys.discard(key)
        self.outputs_received.set()
        self.outputs_received.clear()

    # Migration

    def reserve_capacity(self, stream: RequestStream) -> Callable[..., None]:
        """Reserves room for a stream that will migrate here. Returns the function that releases the room."""
        count = len(stream.unfinished)

        def release(*_: object) -> None:
            self.num_incoming_sequences -= count

        self.num_incoming_sequences += count
        return release

    async def prefetch_kv(
        self, stream: RequestStream, source: "EngineClient", prefilled_by: bytes = b"", copy_only: bool = False
    ) -> engine_messages.MigrationPrepared | None:
        """Has this engine copy a stream's KV pages from `source`. Returns None if this engine is lost meanwhile.

        `prefilled_by` is the source's model hash, if that differs. With `copy_only`, the engine copies what the
        source has so far and computes none of the missing pages.
        """
        requests = stream.build_engine_requests(self._max_recompute_tokens)
        # The engine computes missing pages only for a request that has output. So the output is moved into the prompt,
        # which leaves the page keys as they are and makes the engine only copy.
        if copy_only:
            first = requests[0]
            requests = [replace(first, prompt=first.prompt + first.output, output=[])]
        ticket = next(self._tickets)
        reply = asyncio.Future[engine_messages.MigrationPrepared | None]()
        self._prefetches[ticket] = reply
        submission = engine_messages.SubmitRequests.from_requests(requests)
        self.connection.send(
            engine_messages.PrepareMigration(ticket, submission, source.info, stream.weights_changed, prefilled_by)
        )
        try:
            return await reply
        finally:
            del self._prefetches[ticket]

    def on_kv_prefetched(self, ticket: int, result: engine_messages.MigrationPrepared | None) -> None:
        """Completes the `prefetch_kv` call with that ticket, if it is still waiting."""
        reply = self._prefetches.get(ticket)
        if reply and not reply.done():
            reply.set_result(result)

    def cancel_prefetches(self) -> None:
        """Makes every waiting `prefetch_kv` call return None."""
        for ticket in self._prefetches:
            self.on_kv_prefetched(ticket, None)
