"""Queueing a model's calls, placing them in its lanes, and placing them again when a lane is lost."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from shoal.actors.gateway.accounts import TenantAccount
from shoal.actors.gateway.routing import pool_selection
from shoal.actors.gateway.routing.engine_client import EngineClient, InFlightRequest
from shoal.actors.gateway.routing.engine_pool import EnginePool
from shoal.actors.gateway.routing.stream import AttemptOutcome, RequestStream
from shoal.actors.gateway.telemetry.metrics import RouterMeter
from shoal.actors.policies.queueing import FairQueue
from shoal.actors.policies.routing import ROUTING_POLICIES
from shoal.actors.protocol import engine_messages
from shoal.actors.protocol.control import ModelDemand
from shoal.actors.protocol.weight_messages import HoldMode
from shoal.api.errors import ApiError
from shoal.configs.settings import ModelSettings
from shoal.engine.request import NON_FINITE_LOGITS_ERROR, Request, TokenOutput

CRASHES_BEFORE_ISOLATION = 2  # replicas that die under a call, with no token between. It is then tried alone, once
RECOMPUTE_SHARE = 0.25  # tokens recomputed for each other token, while new calls wait too

# Placing goes on in the event loop's next turn once it has sent this many tokens. Each request counts for some too.
_TURN_TOKENS = 1 << 19
_REQUEST_TOKENS = 1 << 10


class Router:
    def __init__(
        self, settings: ModelSettings, meter: RouterMeter, report_faulty_replica: Callable[[str], None]
    ) -> None:
        """`blame` is told of a replica that gave NaN where another did not."""
        self.settings, self.meter, self._blame = settings, meter, report_faulty_replica
        self.engines = EnginePool()
        self.num_sequences_at_peers = 0  # unfinished choices at the other gateways
        self.pause_mode: HoldMode = "none"
        self._asleep = False
        self._queue = FairQueue[RequestStream]()
        self._resuming: dict[RequestStream, None] = {}  # they go before the queue, and are never shed
        self._engine_of: dict[RequestStream, EngineClient] = {}
        self._suspects: set[RequestStream] = set()  # of crashing replicas
        self._unfinished = 0
        self._recompute_debt = 0.0  # in tokens
        self._turns = itertools.count()
        self._placed = 0  # tokens, in this round of placing
        self._postponed = False  # the next round is due in the loop's next turn
        self._served_at = self._deserted_at = time.monotonic()  # when it last had a lane; and last had none

    def available_engines(self) -> list[EngineClient]:
        return self.engines.available

    def refresh_available_engines(self) -> None:
        self.engines.refresh_available(self.settings.rank_timeout)

    @property
    def is_fully_paused(self) -> bool:
        """Whether a trainer has even the calls that have begun wait."""
        return self.pause_mode in ("all", "retract")

    def streams(self) -> list[RequestStream]:
        return [*self._engine_of, *self._resuming, *self._queue]

    def set_pause_mode(self, hold: HoldMode, asleep: bool) -> None:
        self._note_service()
        self.pause_mode, self._asleep = hold, asleep
        for stream in list(self._engine_of) if hold == "retract" else ():
            self.requeue(stream, "retracted")
        self.dispatch_waiting()

    # Calls

    def submit(self, requests: list[Request], account: TenantAccount) -> RequestStream:
        (stream,) = self.submit_parts([requests], account)
        return stream

    def submit_parts(self, parts: list[list[Request]], account: TenantAccount) -> list[RequestStream]:
        """Queues a stream for each part of one call. The call's first part cannot use up the quota of the rest."""
        limit = self.settings.max_queued_requests
        largest = max(map(len, parts))
        if largest > limit:
            raise ApiError(f"the call has {largest} choices, and the server queues at most {limit}")
        try:
            account.check_quota()
        except ApiError:
            self.meter.record_refused("quota_exceeded", sum(map(len, parts)))
            raise
        streams = [self._enqueue(requests, account) for requests in parts]
        self.dispatch_waiting()
        return streams

    def _enqueue(self, requests: list[Request], account: TenantAccount) -> RequestStream:
        limit = self.settings.max_queued_requests
        priority, salt = account.clamp_priority(requests[0].priority), account.scope_cache_salt(requests[0].cache_salt)
        own = {r.id: replace(r, priority=priority, cache_salt=salt, output=list(r.output)) for r in requests}
        stream = RequestStream(own, account, priority)
        stream.needs_prefill = pool_selection.needs_prefill_pool(stream, self.engines, self.settings)
        account.charge_tokens(stream.num_tokens)
        self._unfinished += len(own)
        self._queue.add(stream, priority, account.name, account.weight, len(own), stream.arrival_time)
        victims = self._queue.select_to_shed(self._unfinished + self.num_sequences_at_peers - limit)
        for victim in [stream] if stream in victims else victims:
            self.fail(
                victim, ApiError(f"the queue is full ({limit} requests); try again shortly", 429, code="queue_full")
            )
        return stream

    def abort(self, stream: RequestStream, ids: list[str]) -> None:
        if ids := [request_id for request_id in ids if request_id in stream.unfinished]:
            self._finish(stream, ids, "aborted")
            self._place_soon()  # others may be leaving with it, and are not worth placing

    def fail(self, stream: RequestStream, error: ApiError) -> None:
        if error.code:
            self.meter.record_refused(error.code, len(stream.unfinished))
        if stream.unfinished:
            self._finish(stream, list(stream.unfinished), "aborted")
        stream.error = error
        stream.output_signal.set()

    def _finish(self, stream: RequestStream, ids: list[str], outcome: AttemptOutcome) -> None:
        if lane := self._engine_of.get(stream):
            lane.release(stream, ids, outcome)
        if len(ids) == len(stream.unfinished):
            self._engine_of.pop(stream, None)
            self.engines.track_placement(stream, None)
            self._resuming.pop(stream, None)
            self._suspects.discard(stream)
            if stream in self._queue:
                self._queue.remove(stream)
                stream.account.charge_tokens(-stream.num_tokens)
        self._unfinished -= len(ids)
        for request_id in ids:
            del stream.unfinished[request_id]

    # Placing

    def dispatch_waiting(self) -> None:
        if self.is_fully_paused or self._postponed or not (self._resuming or self._queue):
            return
        self._placed = 0
        kept, now = set[EngineClient](), time.monotonic()  # for streams that resume: the next room there is theirs
        for stream in list(self._resuming):
            if self.engines.are_all_reserved(kept) or self._postponed:
                return
            rival = self._queue.peek(now) if self.pause_mode == "none" else None
            if self._recompute_debt > 0 and rival and rival.priority <= stream.priority:
                continue
            if usable := [
                lane
                for lane in self.engines_with_capacity(stream)
                if lane not in kept and lane.has_prefill_capacity(stream)
            ]:
                del self._resuming[stream]
                self.meter.record_moved("recomputed", len(stream.unfinished))
                lane, uncached = self.choose_engine(stream, usable)
                self._recompute_debt += uncached if rival else 0
                self.dispatch(stream, lane, uncached)
            else:
                kept.update(self._alike(stream))
        for in_line in (
            pool_selection.queue_filters(self.engines)
            if self.pause_mode == "none" and not self.engines.are_all_reserved(kept)
            else ()
        ):
            self._admit(kept, in_line, now)

    def _place_soon(self) -> None:
        def resume() -> None:
            self._postponed = False
            self.dispatch_waiting()

        if not self._postponed and (self._resuming or self._queue):
            self._postponed = True
            asyncio.get_running_loop().call_soon(resume)

    def _admit(self, kept: set[EngineClient], in_line: Callable[[RequestStream], bool], now: float) -> None:
        while not self._postponed and (first := self._next(kept, in_line, now)):
            usable = [lane for lane in self.engines_with_capacity(first) if lane not in kept]
            # While any lane keeps up, one that does not may still be the better choice, for its cache.
            if not any(lane.has_prefill_capacity(first) for lane in usable):
                return
            lane, uncached = self.choose_engine(first, usable)
            self._queue.admit(first, uncached)
            self._earn(uncached)
            first.queue_seconds = now - first.arrival_time
            self.dispatch(first, lane, uncached)

    def _next(
        self, kept: set[EngineClient], in_line: Callable[[RequestStream], bool], now: float
    ) -> RequestStream | None:
        """A call that lacks only a seat to wait for its adapter in is passed by those that could run."""
        if not ((first := self._queue.peek(now, in_line)) and first.adapter):
            return first
        lanes = pool_selection.filter_to_pool(
            first, [lane for lane in self.engines.shortlist(first) if lane not in kept]
        )
        if any(lane.has_capacity(first.priority, first.adapter) for lane in lanes):
            return first
        if not (free := [lane for lane in lanes if lane.has_capacity(first.priority)]):
            return None
        return self._queue.peek(
            now, lambda one: in_line(one) and any(lane.is_adapter_ready(one.adapter) for lane in free)
        )

    def engines_with_capacity(self, stream: RequestStream) -> list[EngineClient]:
        return [lane for lane in self.eligible_engines(stream) if lane.has_capacity(stream.priority, stream.adapter)]

    def _earn(self, tokens: int) -> None:
        self._recompute_debt = max(0, self._recompute_debt - RECOMPUTE_SHARE * tokens)

    def eligible_engines(self, stream: RequestStream) -> list[EngineClient]:
        """A suspect is the only unproven call on its replica, so that a crash then is its own doing."""
        if stream in self._suspects:
            taken = {lane.replica_id for lane in self.engines if lane.pending_tokens}
        else:
            taken = {
                lane.replica_id
                for one in self._suspects
                if (lane := self._engine_of.get(one)) and one in lane.pending_tokens
            }
        return [lane for lane in self._alike(stream) if lane.replica_id not in taken]

    def _alike(self, stream: RequestStream) -> list[EngineClient]:
        """Those of its pool that would give the stream the same bits, if there are any."""
        near = (
            lane
            for lane in self.engines.shortlist(stream)
            if lane.is_prefill == stream.needs_prefill and not stream.nan_retry
        )
        if lanes := [lane for lane in near if stream.model_hash in (None, lane.info.model_hash)]:
            return lanes
        lanes = self.available_engines()
        if stream.nan_retry:
            lanes = [lane for lane in lanes if lane.replica_id != stream.nan_retry[0]] or lanes
        lanes = pool_selection.filter_to_pool(stream, lanes)
        return [lane for lane in lanes if lane.info.model_hash == stream.model_hash] or lanes

    def choose_engine(self, stream: RequestStream, lanes: list[EngineClient]) -> tuple[EngineClient, int]:
        """With the tokens that it would have to compute."""
        best = ROUTING_POLICIES[self.settings.routing](
            [lane.make_candidate(index, stream) for index, lane in enumerate(lanes)]
        )
        lanes[best.engine_index].last_used = next(self._turns)
        return lanes[best.engine_index], best.uncached_tokens

    def dispatch(self, stream: RequestStream, lane: EngineClient, uncached: int) -> None:
        if before := self._engine_of.get(stream):
            before.release(stream, list(stream.unfinished), "moved")
        self._engine_of[stream] = lane
        donors = self.engines.shortlist(stream) if self.settings.routing == "cache" else []
        lane.submit(stream, uncached, pool_selection.find_kv_source(stream, lane, donors))
        self.engines.track_placement(stream, lane)
        self._placed += stream.num_tokens + _REQUEST_TOKENS * len(stream.unfinished)
        if self._placed > _TURN_TOKENS:
            self._place_soon()

    def requeue(self, stream: RequestStream, outcome: AttemptOutcome) -> None:
        self._engine_of.pop(stream).release(stream, list(stream.unfinished), outcome)
        self._resuming[stream] = None
        self.engines.track_placement(stream, None)
        stream.needs_prefill = pool_selection.needs_prefill_pool(stream, self.engines, self.settings)

    # Lanes

    def add_engines(self, lanes: list[EngineClient]) -> None:
        self._note_service()
        self.engines.add(lanes)
        self.refresh_available_engines()
        self.dispatch_waiting()

    def remove_engines(self, lanes: list[EngineClient]) -> None:
        self._note_service()
        self.engines.remove(lanes)
        self.refresh_available_engines()
        for lane in lanes:
            lane.cancel_prefetches()
            for stream in list(lane.streams):
                stream.num_crashes += lane.has_acknowledged(stream) and not lane.is_draining
                if stream.num_crashes == CRASHES_BEFORE_ISOLATION:
                    self._suspects.add(stream)
                if stream.num_crashes > CRASHES_BEFORE_ISOLATION:
                    self.fail(stream, ApiError("this request crashes replicas: it did so when tried alone too", 500))
                else:
                    self.requeue(stream, "lost")
        self.dispatch_waiting()

    def on_outputs(self, lane: EngineClient, news: engine_messages.EngineOutputs) -> None:
        news.unpack()
        self.engines.update_state(lane, news)
        if not (lane.is_draining or self.engines.is_available(lane)):  # it had been mute
            self.refresh_available_engines()
        now = time.monotonic()
        made: defaultdict[TenantAccount, int] = defaultdict(int)  # tokens
        for output in news.outputs:
            sent = lane.match_output(output)
            if sent:
                self._accept(lane, sent, output, now)
                made[sent.stream.account] += output.token is not None
        for account, tokens in made.items():
            account.charge_tokens(tokens)
            self._earn(tokens)
            self._queue.charge(account.name, account.weight, tokens)
        self.dispatch_waiting()

    def _accept(self, lane: EngineClient, sent: InFlightRequest, output: TokenOutput, now: float) -> None:
        """Passes an output on to its stream's reader, unless the stream is to be tried elsewhere instead."""
        stream = sent.stream
        if output.error == NON_FINITE_LOGITS_ERROR:
            if not stream.nan_retry and any(other.replica_id != lane.replica_id for other in self.available_engines()):
                stream.nan_retry = lane.replica_id, output.id
                self.requeue(stream, "not_finite")
                return
        elif stream.nan_retry and stream.nan_retry[1] == output.id:
            if lane.info.model_hash == stream.model_hash and lane.replica_id != stream.nan_retry[0]:
                self._blame(stream.nan_retry[0])
            stream.nan_retry = None
        sent.attempt.record_output(output, now)
        if output.prefill:
            output.prefill = replace(output.prefill, queue_seconds=output.prefill.queue_seconds + stream.queue_seconds)
        if stream.last_output_time is None:
            self.meter.ttft[stream.needs_prefill].add(now - max(stream.arrival_time, self._deserted_at))
        elif self._deserted_at < stream.last_output_time < now and not output.prefill:
            self.meter.tpot.add(now - stream.last_output_time)
        if output.token is not None:
            sent.output_tokens.append(output.token)
        if output.finish_reason:
            self._finish(stream, [output.id], "finished")
        stream.last_output_time = now
        stream.needs_prefill = False
        if stream.num_crashes:
            stream.num_crashes = 0
            self._suspects.discard(stream)
        stream.pending_outputs.append(output)
        stream.output_signal.set()

    # Time

    def tick(self) -> None:
        """Once for each pulse that a lane should have sent. Counting these, a pause of our own blames no lane."""
        settings, now = self.settings, time.monotonic()
        self._note_service()
        for lane in self.engines:
            lane.silent_ticks += 1
        self.refresh_available_engines()
        for lane in self.engines:
            if lane.is_unresponsive(settings.rank_timeout) and self.available_engines():
                lane.cancel_prefetches()
                for stream in list(lane.streams):
                    self.requeue(stream, "frozen")
        if now - self._served_at > settings.hold_timeout:
            for stream in [*self._resuming, *self._queue]:
                if now - stream.arrival_time > settings.hold_timeout:
                    cause = "the model was not woken" if self._asleep else "no replica became ready"
                    late = f"{cause} within {settings.hold_timeout:g} seconds"
                    self.fail(stream, ApiError(late, 503, code="no_replica"))
        if limit := settings.queue_timeout:
            for stream in list(itertools.takewhile(lambda s: self._wait(s, now) > limit, self._queue)):
                self.fail(stream, ApiError(f"the call queued for over {limit:g} seconds", 429, code="queue_timeout"))
        self.dispatch_waiting()

    def collect_demand(self) -> ModelDemand:
        """Takes the latencies that have been measured since the last call."""
        self._note_service()
        held, now = [*self._resuming, *self._queue], time.monotonic()
        owed = {stream: tokens for lane in self.engines for stream, tokens in lane.pending_tokens.items()}
        owed |= {stream: stream.num_tokens for stream in held}

        def of_pool(long: bool) -> ModelDemand:
            own = {stream: tokens for stream, tokens in owed.items() if stream.needs_prefill == long}
            waits = [self._wait(stream, now) for stream in own if stream.last_output_time is None]
            return ModelDemand(
                num_calls=len(own),
                num_sequences=sum(len(stream.unfinished) for stream in own),
                num_queued_tokens=sum(own.values()),
                longest_wait_seconds=max(waits, default=0.0),
                num_awaiting_first_token=len(waits),
                ttft=self.meter.ttft[long].pop_totals(),
            )

        return replace(
            of_pool(False),
            num_calls=len(held) + len(self._engine_of),
            num_sequences=self._unfinished,
            num_queued_sequences=sum(len(stream.unfinished) for stream in held),
            tpot=self.meter.tpot.pop_totals(),
            prefill=of_pool(True),
        )

    def _wait(self, stream: RequestStream, now: float) -> float:
        """Time with no replica at all, or under a trainer's hold, says nothing of load."""
        return (
            now - max(stream.arrival_time, self._deserted_at)
            if self.available_engines() and self.pause_mode == "none"
            else 0.0
        )

    def _note_service(self) -> None:
        if self.available_engines() and not self._asleep:
            self._served_at = time.monotonic()
        if not self.available_engines() or self.pause_mode != "none":
            self._deserted_at = time.monotonic()
