"""Queues one model's streams, dispatches them to engines, and dispatches them again when an engine fails.

A request passes through `submit_groups`, `dispatch_waiting` and `dispatch`. Its tokens return through `on_outputs`.

A failover begins in `remove_engines` if a replica's connection closes, or in `tick` if an engine falls silent. Both
call `requeue`, after which `dispatch_waiting` sends the stream, with its tokens so far, to another engine.

`EngineSelector` picks the engine, and `FailoverPolicy` decides whether a stream is retried.
"""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from shoal.actors.gateway.accounts import TenantAccount
from shoal.actors.gateway.routing import pool_selection
from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.engine_pool import EnginePool
from shoal.actors.gateway.routing.engine_selector import EngineSelector
from shoal.actors.gateway.routing.failover import FailoverPolicy
from shoal.actors.gateway.routing.pool_selection import StreamFilter
from shoal.actors.gateway.routing.stream import AttemptOutcome, InFlightRequest, RequestStream
from shoal.actors.gateway.telemetry.demand import DemandTracker
from shoal.actors.gateway.telemetry.metrics import RouterMeter
from shoal.actors.policies.queueing import FairQueue
from shoal.actors.protocol import engine_messages
from shoal.actors.protocol.control import ModelDemand
from shoal.actors.protocol.weight_messages import HoldMode
from shoal.api.errors import ApiError
from shoal.configs.settings import ModelSettings
from shoal.engine.request import Request, TokenOutput

# While new streams wait, requeued streams may recompute this many tokens for each new prompt or generated token.
RECOMPUTE_SHARE = 0.25

# A round is one run of `dispatch_waiting`. It stops after this many tokens and goes on in the event loop's next
# iteration, so that it cannot block the loop for long. Each request also counts as a fixed number of tokens.
_MAX_TOKENS_PER_ROUND = 1 << 19
_REQUEST_OVERHEAD_TOKENS = 1 << 10


class Router:
    """Owns one model's unfinished streams at a gateway. It is used only from the event loop.

    Each stream is in exactly one of three places: the queue of new streams, the requeued streams, or an engine.
    """

    def __init__(
        self, settings: ModelSettings, meter: RouterMeter, report_faulty_replica: Callable[[str], None]
    ) -> None:
        """`report_faulty_replica` is called with the id of a replica that produced NaN where another did not."""
        self.settings = settings
        self.meter = meter
        self.engines = EnginePool()
        self.num_sequences_at_peers = 0  # unfinished requests at the other gateways
        self.hold_mode: HoldMode = "none"
        self._is_asleep = False  # a trainer has released the model's memory

        self._queue = FairQueue[RequestStream]()
        # An ordered set of the streams that were taken off an engine. They go before the queue, and are never refused
        # because the queue is full.
        self._requeued: dict[RequestStream, None] = {}
        self._engine_of: dict[RequestStream, EngineClient] = {}
        # The unfinished requests of all streams, whether queued, requeued or on an engine.
        self._num_sequences = 0

        self._failover = FailoverPolicy(self.engines, self._engine_of, report_faulty_replica)
        self.selector = EngineSelector(self.engines, self._failover)
        self._demand = DemandTracker()

        # This rises by the tokens that a requeued stream recomputes while new streams wait, and falls by
        # RECOMPUTE_SHARE for each new prompt token or generated token. While it is above zero, new streams of equal or
        # better priority go first.
        self._recompute_debt = 0.0
        self._tokens_this_round = 0
        self._is_round_scheduled = False  # dispatching is suspended until the event loop's next iteration
        self._last_available_time = time.monotonic()  # when the model was last awake with an available engine

    @property
    def holds_all_dispatch(self) -> bool:
        """Whether no stream may be sent to an engine now, be it new, requeued or migrating.

        This is so while the model is paused or asleep, and during a commit that aborts requests. It does not itself
        stop the streams that are already on an engine.
        """
        return self.hold_mode in ("all", "retract")

    def available_engines(self) -> list[EngineClient]:
        """Returns the engines that are connected, responsive and not draining."""
        return self.engines.available

    def streams(self) -> list[RequestStream]:
        """Returns every unfinished stream."""
        return [*self._engine_of, *self._requeued, *self._queue]

    # Submitting

    def submit(self, requests: list[Request], account: TenantAccount) -> RequestStream:
        """Submits requests as a single stream."""
        (stream,) = self.submit_groups([requests], account)
        return stream

    def submit_groups(self, groups: list[list[Request]], account: TenantAccount) -> list[RequestStream]:
        """Queues one stream for each group of a call's requests, and dispatches whatever can run.

        The quota is checked once, so that a call's first group cannot use up the quota of the rest.
        """
        limit = self.settings.max_queued_requests
        largest = max(map(len, groups))
        if largest > limit:
            raise ApiError(f"the call has {largest} choices, and the server queues at most {limit}")
        try:
            account.check_quota()
        except ApiError:
            self.meter.record_refused("quota_exceeded", sum(map(len, groups)))
            raise
        streams = [self._enqueue(requests, account) for requests in groups]
        self.dispatch_waiting()
        return streams

    def _enqueue(self, requests: list[Request], account: TenantAccount) -> RequestStream:
        """Queues a stream of copies of the requests, with the tenant's priority and cache salt applied."""
        priority = account.clamp_priority(requests[0].priority)
        cache_salt = account.scope_cache_salt(requests[0].cache_salt)
        copies = {
            request.id: replace(request, priority=priority, cache_salt=cache_salt, output=list(request.output))
            for request in requests
        }
        stream = RequestStream(copies, account, priority)
        stream.assign_pool(pool_selection.needs_prefill_pool(stream, self.engines, self.settings))
        account.charge_tokens(stream.num_tokens)
        self._num_sequences += len(copies)
        self._queue.add(stream, priority, account.name, account.weight, len(copies), stream.arrival_time)
        self._shed_excess(stream)
        return stream

    def _shed_excess(self, newest: RequestStream) -> None:
        """Fails queued streams with a 429 if the gateways together hold more than `max_queued_requests`."""
        limit = self.settings.max_queued_requests
        victims = self._queue.select_to_shed(self._num_sequences + self.num_sequences_at_peers - limit)
        # Refusing the newest stream alone undoes the excess that it caused, so the older streams stay.
        if newest in victims:
            victims = [newest]
        for victim in victims:
            message = f"the queue is full ({limit} requests); try again shortly"
            self.fail(victim, ApiError(message, 429, code="queue_full"))

    # Dispatching

    def dispatch_waiting(self) -> None:
        """Dispatches as many waiting streams as the engines have room for: first requeued ones, then new ones."""
        if self.holds_all_dispatch or self._is_round_scheduled or not (self._requeued or self._queue):
            return
        self._tokens_this_round = 0
        now = time.monotonic()
        reserved = self._dispatch_requeued(now)
        if self.hold_mode == "none" and not self.engines.are_all_reserved(reserved):
            for in_pool in pool_selection.queue_filters(self.engines):
                self._dispatch_queued(in_pool, reserved, now)

    def _dispatch_requeued(self, now: float) -> set[EngineClient]:
        """Dispatches the requeued streams that can run now, and returns the reserved engines.

        When a requeued stream finds no room, every engine that matches it becomes reserved: no later stream, requeued
        or new, is sent there in this round. The room that those engines free thus goes to the stream that was first.
        """
        reserved: set[EngineClient] = set()
        for stream in list(self._requeued):
            if self.engines.are_all_reserved(reserved) or self._is_round_scheduled:
                break
            next_new = self._queue.peek(now) if self.hold_mode == "none" else None
            # Recomputation has had its share of the work for now, so the new stream goes first.
            if self._recompute_debt > 0 and next_new and next_new.priority <= stream.priority:
                continue
            candidates = [
                engine
                for engine in self.selector.engines_with_capacity(stream)
                if engine not in reserved and engine.has_prefill_capacity(stream)
            ]
            if not candidates:
                reserved.update(self.selector.matching_engines(stream))
                continue
            del self._requeued[stream]
            self.meter.record_moved("recomputed", len(stream.unfinished))
            engine, num_uncached_tokens = self.selector.choose(stream, candidates, self.settings.routing)
            if next_new:
                self._recompute_debt += num_uncached_tokens
            self.dispatch(stream, engine, num_uncached_tokens)
        return reserved

    def _dispatch_queued(self, in_pool: StreamFilter, reserved: set[EngineClient], now: float) -> None:
        """Dispatches one pool's new streams in the queue's order, until one of them has to wait."""
        while not self._is_round_scheduled:
            stream = self._peek_queued(in_pool, reserved, now)
            if not stream:
                return
            candidates = [engine for engine in self.selector.engines_with_capacity(stream) if engine not in reserved]
            # The stream waits only if no candidate has prefill capacity. Otherwise all the candidates compete, since a
            # busy engine that has cached the prompt may still be the best choice.
            if not any(engine.has_prefill_capacity(stream) for engine in candidates):
                return
            engine, num_uncached_tokens = self.selector.choose(stream, candidates, self.settings.routing)
            self._queue.admit(stream, num_uncached_tokens)
            self._repay_recompute_debt(num_uncached_tokens)
            stream.leave_queue(now)
            self.dispatch(stream, engine, num_uncached_tokens)

    def _peek_queued(self, in_pool: StreamFilter, reserved: set[EngineClient], now: float) -> RequestStream | None:
        """Returns the next new stream to try, or None if there is none that could be dispatched.

        That is normally the first in the queue. If the first is blocked only because too many sequences already wait
        for adapters to load, a stream whose adapter is loaded, or that has no adapter, may overtake it.
        """
        first = self._queue.peek(now, in_pool)
        if not (first and first.adapter):
            return first
        unreserved = [engine for engine in self.engines.shortlist(first) if engine not in reserved]
        engines = pool_selection.filter_to_pool(first, unreserved)
        if any(engine.has_capacity(first.priority, first.adapter) for engine in engines):
            return first
        with_room = [engine for engine in engines if engine.has_capacity(first.priority)]
        if not with_room:
            return None

        def can_run_now(stream: RequestStream) -> bool:
            return in_pool(stream) and any(engine.is_adapter_ready(stream.adapter) for engine in with_room)

        return self._queue.peek(now, can_run_now)

    def dispatch(self, stream: RequestStream, engine: EngineClient, num_uncached_tokens: int) -> None:
        """Sends a stream to an engine. A stream that is migrating is first aborted on its previous engine."""
        if previous := self._engine_of.get(stream):
            previous.release(stream, list(stream.unfinished), "moved")
        self._engine_of[stream] = engine
        peers = self.engines.shortlist(stream) if self.settings.routing == "cache" else []
        engine.submit(stream, num_uncached_tokens, pool_selection.find_kv_source(stream, engine, peers))
        self.engines.track_placement(stream, engine)
        self._tokens_this_round += stream.num_tokens + _REQUEST_OVERHEAD_TOKENS * len(stream.unfinished)
        if self._tokens_this_round > _MAX_TOKENS_PER_ROUND:
            self._schedule_round()

    def _schedule_round(self) -> None:
        """Suspends dispatching until the event loop's next iteration, and runs a round then."""

        def run_round() -> None:
            self._is_round_scheduled = False
            self.dispatch_waiting()

        if not self._is_round_scheduled and (self._requeued or self._queue):
            self._is_round_scheduled = True
            asyncio.get_running_loop().call_soon(run_round)

    def _repay_recompute_debt(self, num_tokens: int) -> None:
        """Lowers the debt for new work that was done, which lets requeued streams go ahead of new ones again."""
        self._recompute_debt = max(0, self._recompute_debt - RECOMPUTE_SHARE * num_tokens)

    # Receiving outputs

    def on_outputs(self, engine: EngineClient, message: engine_messages.EngineOutputs) -> None:
        """Delivers an engine's outputs to their streams, charges the tenants, and fills the room that was freed."""
        message.unpack()
        if message.model_hash != engine.info.model_hash:
            # The streams on the engine learn of its new weights from `update_state`. Requeued ones are on no engine.
            for stream in self._requeued:
                if stream.model_hash == engine.info.model_hash:
                    stream.prefer_weights(message.model_hash)
        self.engines.update_state(engine, message)
        if not (engine.is_draining or self.engines.is_available(engine)):  # it was unresponsive until now
            self.refresh_available_engines()
        now = time.monotonic()
        generated_tokens: defaultdict[TenantAccount, int] = defaultdict(int)
        for output in message.outputs:
            request = engine.match_output(output)
            if request:
                self._on_output(engine, request, output, now)
                generated_tokens[request.stream.account] += output.token is not None
        for account, num_tokens in generated_tokens.items():
            account.charge_tokens(num_tokens)
            self._repay_recompute_debt(num_tokens)
            self._queue.charge(account.name, account.weight, num_tokens)
        self.dispatch_waiting()

    def _on_output(self, engine: EngineClient, request: InFlightRequest, output: TokenOutput, now: float) -> None:
        """Delivers one output, unless its stream is to be retried elsewhere. This runs for every token."""
        stream = request.stream
        if (output.error or stream.nan_retry) and self._failover.handle_nan(stream, engine, output):
            self.requeue(stream, "not_finite")
            return
        if stream.num_crashes:
            self._failover.clear_suspicion(stream)
        self._demand.record_output(stream, output, now)
        stream.deliver_output(request, output, now)
        if output.finish_reason:
            self._finish(stream, [output.id], "finished")

    # Finishing

    def abort(self, stream: RequestStream, request_ids: list[str]) -> None:
        """Aborts those of the requests that are still unfinished. The stream's reader is not notified."""
        unfinished_ids = [request_id for request_id in request_ids if request_id in stream.unfinished]
        if unfinished_ids:
            self._finish(stream, unfinished_ids, "aborted")
            # The freed room is filled on the event loop's next iteration. Filling it now could dispatch queued streams
            # that the caller is about to abort too.
            self._schedule_round()

    def fail(self, stream: RequestStream, error: ApiError) -> None:
        """Aborts all of a stream's requests, and gives its reader the error."""
        if error.code:
            self.meter.record_refused(error.code, len(stream.unfinished))
        if stream.unfinished:
            self._finish(stream, list(stream.unfinished), "aborted")
        stream.fail(error)

    def _finish(self, stream: RequestStream, request_ids: list[str], outcome: AttemptOutcome) -> None:
        """Removes unfinished requests from a stream, and forgets the stream if they were its last."""
        if engine := self._engine_of.get(stream):
            engine.release(stream, request_ids, outcome)
        if len(request_ids) == len(stream.unfinished):
            self._engine_of.pop(stream, None)
            self.engines.track_placement(stream, None)
            self._requeued.pop(stream, None)
            self._failover.clear_suspicion(stream)
            if stream in self._queue:
                self._queue.remove(stream)
                stream.account.charge_tokens(-stream.num_tokens)  # it never ran, so its prompt is refunded
        self._num_sequences -= len(request_ids)
        stream.finish_requests(request_ids)

    # Engines that join, fail or pause

    def add_engines(self, engines: list[EngineClient]) -> None:
        """Starts routing to the engines of a replica that has just been connected."""
        self._record_availability()
        self.engines.add(engines)
        self.refresh_available_engines()
        self.dispatch_waiting()

    def remove_engines(self, engines: list[EngineClient]) -> None:
        """Forgets the engines of a replica that has crashed or left, and fails their streams over to other engines."""
        self._record_availability()
        self.engines.remove(engines)
        self.refresh_available_engines()
        for engine in engines:
            engine.cancel_prefetches()
            for stream in list(engine.streams):
                if error := self._failover.on_engine_lost(stream, engine):
                    self.fail(stream, error)
                else:
                    self.requeue(stream, "lost")
        self.dispatch_waiting()

    def requeue(self, stream: RequestStream, outcome: AttemptOutcome) -> None:
        """Takes a stream off its engine, to be dispatched again ahead of new streams."""
        engine = self._engine_of.pop(stream)
        engine.release(stream, list(stream.unfinished), outcome)
        self._requeued[stream] = None
        self.engines.track_placement(stream, None)
        stream.assign_pool(pool_selection.needs_prefill_pool(stream, self.engines, self.settings))

    def refresh_available_engines(self) -> None:
        """Recomputes which engines are available, after one may have changed its state."""
        self.engines.refresh_available(self.settings.rank_timeout)

    def set_hold_mode(self, mode: HoldMode, asleep: bool) -> None:
        """Applies a trainer's pause, or lifts it. In `retract` mode, every running stream is requeued."""
        self._record_availability()
        self.hold_mode = mode
        self._is_asleep = asleep
        if mode == "retract":
            for stream in list(self._engine_of):
                self.requeue(stream, "retracted")
        self.dispatch_waiting()

    # Periodic work

    def tick(self) -> None:
        """Fails over from unresponsive engines and enforces the timeouts. It is called once per keepalive interval.

        An engine's silence is counted in ticks rather than seconds, so that a stall of the gateway blames no engine.
        """
        now = time.monotonic()
        self._record_availability()
        for engine in self.engines:
            engine.silent_ticks += 1
        self.refresh_available_engines()
        for engine in self.engines:
            # With no other engine to go to, the streams stay where they are, in case their engine recovers.
            if engine.is_unresponsive(self.settings.rank_timeout) and self.available_engines():
                engine.cancel_prefetches()
                for stream in list(engine.streams):
                    self.requeue(stream, "frozen")
        self._enforce_outage_timeout(now)
        self._enforce_queue_timeout(now)
        self.dispatch_waiting()

    def _enforce_outage_timeout(self, now: float) -> None:
        """Fails with a 503 the streams that waited `--hold-timeout` for a model that is asleep or has no engine.

        A pause does not count.
        """
        timeout = self.settings.hold_timeout
        if now - self._last_available_time <= timeout:
            return
        cause = "the model was not woken" if self._is_asleep else "no replica became ready"
        for stream in [*self._requeued, *self._queue]:
            if now - stream.arrival_time > timeout:
                self.fail(stream, ApiError(f"{cause} within {timeout:g} seconds", 503, code="no_replica"))

    def _enforce_queue_timeout(self, now: float) -> None:
        """Fails with a 429 the new streams that have queued for too long while the model was serving."""
        timeout = self.settings.queue_timeout
        if not (timeout and self._is_serving()):
            return
        overdue = itertools.takewhile(lambda stream: self._demand.wait_seconds(stream, now) > timeout, self._queue)
        for stream in list(overdue):
            self.fail(stream, ApiError(f"the call queued for over {timeout:g} seconds", 429, code="queue_timeout"))

    def collect_demand(self) -> ModelDemand:
        """Returns the load for the gateway's heartbeat, with the latencies measured since the last call."""
        self._record_availability()
        pending_tokens = {
            stream: tokens for engine in self.engines for stream, tokens in engine.prefill_tokens_by_stream.items()
        }
        return self._demand.collect(
            waiting=[*self._requeued, *self._queue],
            pending_tokens=pending_tokens,
            num_dispatched_streams=len(self._engine_of),
            num_sequences=self._num_sequences,
            is_serving=self._is_serving(),
        )

    def _is_serving(self) -> bool:
        return bool(self.available_engines()) and self.hold_mode == "none"

    def _record_availability(self) -> None:
        """Notes whether the model can serve at this moment, from which outages and queue waits are measured.

        It is called on each tick, and just before the engines or the hold mode change.
        """
        if self.available_engines() and not self._is_asleep:
            self._last_available_time = time.monotonic()
        if not self._is_serving():
            self._demand.record_not_serving()
