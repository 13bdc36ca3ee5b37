"""Queueing a model's calls, placing them in its lanes, and placing them again when a lane is lost."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from shoal.actors import wire
from shoal.actors.gateway import pools
from shoal.actors.gateway.accounts import Account
from shoal.actors.gateway.lane import Lane, Sent
from shoal.actors.gateway.lanes import Lanes
from shoal.actors.gateway.metrics import FleetMeter
from shoal.actors.gateway.stream import Outcome, Stream
from shoal.actors.messages import Demand
from shoal.actors.policies.queueing import FairQueue
from shoal.actors.policies.routing import ROUTERS
from shoal.actors.weights.decrees import Hold
from shoal.api.errors import ApiError
from shoal.configs.settings import ModelSettings
from shoal.engine.request import NOT_FINITE, Output, Request

SUSPECT_AFTER = 2  # replicas that die under a call, with no token between. It is then tried alone, once
RECOMPUTE_SHARE = 0.25  # tokens recomputed for each other token, while new calls wait too

# Placing goes on in the event loop's next turn once it has sent this many tokens. Each request counts for some too.
_TURN_TOKENS = 1 << 19
_REQUEST_TOKENS = 1 << 10


class Dispatcher:
    def __init__(self, settings: ModelSettings, meter: FleetMeter, blame: Callable[[str], None]) -> None:
        """`blame` is told of a replica that gave NaN where another did not."""
        self.settings, self.meter, self._blame = settings, meter, blame
        self.lanes = Lanes()
        self.elsewhere = 0  # unfinished choices at the other gateways
        self.hold: Hold = "none"
        self._asleep = False
        self._queue = FairQueue[Stream]()
        self._resuming: dict[Stream, None] = {}  # they go before the queue, and are never shed
        self._lane_of: dict[Stream, Lane] = {}
        self._suspects: set[Stream] = set()  # of crashing replicas
        self._unfinished = 0
        self._recompute_debt = 0.0  # in tokens
        self._turns = itertools.count()
        self._placed = 0  # tokens, in this round of placing
        self._postponed = False  # the next round is due in the loop's next turn
        self._served_at = self._deserted_at = time.monotonic()  # when it last had a lane; and last had none

    def open_lanes(self) -> list[Lane]:
        return self.lanes.open

    def review_lanes(self) -> None:
        self.lanes.review(self.settings.rank_timeout)

    @property
    def stopped(self) -> bool:
        """Whether a trainer has even the calls that have begun wait."""
        return self.hold in ("all", "retract")

    def streams(self) -> list[Stream]:
        return [*self._lane_of, *self._resuming, *self._queue]

    def set_hold(self, hold: Hold, asleep: bool) -> None:
        self._note_service()
        self.hold, self._asleep = hold, asleep
        for stream in list(self._lane_of) if hold == "retract" else ():
            self.take_back(stream, "retracted")
        self.place_waiting()

    # Calls

    def open(self, requests: list[Request], account: Account) -> Stream:
        (stream,) = self.open_parts([requests], account)
        return stream

    def open_parts(self, parts: list[list[Request]], account: Account) -> list[Stream]:
        """Queues a stream for each part of one call. The call's first part cannot use up the quota of the rest."""
        limit = self.settings.max_queued_requests
        largest = max(map(len, parts))
        if largest > limit:
            raise ApiError(f"the call has {largest} choices, and the server queues at most {limit}")
        try:
            account.check()
        except ApiError:
            self.meter.refused("quota_exceeded", sum(map(len, parts)))
            raise
        streams = [self._enqueue(requests, account) for requests in parts]
        self.place_waiting()
        return streams

    def _enqueue(self, requests: list[Request], account: Account) -> Stream:
        limit = self.settings.max_queued_requests
        priority, salt = account.priority(requests[0].priority), account.salt(requests[0].cache_salt)
        own = {r.id: replace(r, priority=priority, cache_salt=salt, output=list(r.output)) for r in requests}
        stream = Stream(own, account, priority)
        stream.long = pools.is_long(stream, self.lanes, self.settings)
        account.spend(stream.tokens)
        self._unfinished += len(own)
        self._queue.add(stream, priority, account.name, account.weight, len(own), stream.arrived)
        victims = self._queue.to_shed(self._unfinished + self.elsewhere - limit)
        for victim in [stream] if stream in victims else victims:
            self.fail(
                victim, ApiError(f"the queue is full ({limit} requests); try again shortly", 429, code="queue_full")
            )
        return stream

    def abort(self, stream: Stream, ids: list[str]) -> None:
        if ids := [request_id for request_id in ids if request_id in stream.unfinished]:
            self._finish(stream, ids, "aborted")
            self._place_soon()  # others may be leaving with it, and are not worth placing

    def fail(self, stream: Stream, error: ApiError) -> None:
        if error.code:
            self.meter.refused(error.code, len(stream.unfinished))
        if stream.unfinished:
            self._finish(stream, list(stream.unfinished), "aborted")
        stream.error = error
        stream.news.set()

    def _finish(self, stream: Stream, ids: list[str], outcome: Outcome) -> None:
        if lane := self._lane_of.get(stream):
            lane.release(stream, ids, outcome)
        if len(ids) == len(stream.unfinished):
            self._lane_of.pop(stream, None)
            self.lanes.expect(stream, None)
            self._resuming.pop(stream, None)
            self._suspects.discard(stream)
            if stream in self._queue:
                self._queue.remove(stream)
                stream.account.spend(-stream.tokens)
        self._unfinished -= len(ids)
        for request_id in ids:
            del stream.unfinished[request_id]

    # Placing

    def place_waiting(self) -> None:
        if self.stopped or self._postponed or not (self._resuming or self._queue):
            return
        self._placed = 0
        kept, now = set[Lane](), time.monotonic()  # for streams that resume: the next room there is theirs
        for stream in list(self._resuming):
            if self.lanes.are_taken(kept) or self._postponed:
                return
            rival = self._queue.first(now) if self.hold == "none" else None
            if self._recompute_debt > 0 and rival and rival.priority <= stream.priority:
                continue
            if usable := [lane for lane in self.with_seats(stream) if lane not in kept and lane.keeps_up(stream)]:
                del self._resuming[stream]
                self.meter.moved("recomputed", len(stream.unfinished))
                lane, uncached = self.choose(stream, usable)
                self._recompute_debt += uncached if rival else 0
                self.place(stream, lane, uncached)
            else:
                kept.update(self._alike(stream))
        for in_line in pools.lines(self.lanes) if self.hold == "none" and not self.lanes.are_taken(kept) else ():
            self._admit(kept, in_line, now)

    def _place_soon(self) -> None:
        def resume() -> None:
            self._postponed = False
            self.place_waiting()

        if not self._postponed and (self._resuming or self._queue):
            self._postponed = True
            asyncio.get_running_loop().call_soon(resume)

    def _admit(self, kept: set[Lane], in_line: Callable[[Stream], bool], now: float) -> None:
        while not self._postponed and (first := self._next(kept, in_line, now)):
            usable = [lane for lane in self.with_seats(first) if lane not in kept]
            # While any lane keeps up, one that does not may still be the better choice, for its cache.
            if not any(lane.keeps_up(first) for lane in usable):
                return
            lane, uncached = self.choose(first, usable)
            self._queue.admit(first, uncached)
            self._earn(uncached)
            first.waited = now - first.arrived
            self.place(first, lane, uncached)

    def _next(self, kept: set[Lane], in_line: Callable[[Stream], bool], now: float) -> Stream | None:
        """A call that lacks only a seat to wait for its adapter in is passed by those that could run."""
        if not ((first := self._queue.first(now, in_line)) and first.adapter):
            return first
        lanes = pools.own_pool(first, [lane for lane in self.lanes.near(first) if lane not in kept])
        if any(lane.has_seat(first.priority, first.adapter) for lane in lanes):
            return first
        if not (free := [lane for lane in lanes if lane.has_seat(first.priority)]):
            return None
        return self._queue.first(now, lambda one: in_line(one) and any(lane.has_ready(one.adapter) for lane in free))

    def with_seats(self, stream: Stream) -> list[Lane]:
        return [lane for lane in self.suitable(stream) if lane.has_seat(stream.priority, stream.adapter)]

    def _earn(self, tokens: int) -> None:
        self._recompute_debt = max(0, self._recompute_debt - RECOMPUTE_SHARE * tokens)

    def suitable(self, stream: Stream) -> list[Lane]:
        """A suspect is the only unproven call on its replica, so that a crash then is its own doing."""
        if stream in self._suspects:
            taken = {lane.replica for lane in self.lanes if lane.owed}
        else:
            taken = {lane.replica for one in self._suspects if (lane := self._lane_of.get(one)) and one in lane.owed}
        return [lane for lane in self._alike(stream) if lane.replica not in taken]

    def _alike(self, stream: Stream) -> list[Lane]:
        """Those of its pool that would give the stream the same bits, if there are any."""
        near = (lane for lane in self.lanes.near(stream) if lane.prefills == stream.long and not stream.doubt)
        if lanes := [lane for lane in near if stream.model_hash in (None, lane.info.model_hash)]:
            return lanes
        lanes = self.open_lanes()
        if stream.doubt:
            lanes = [lane for lane in lanes if lane.replica != stream.doubt[0]] or lanes
        lanes = pools.own_pool(stream, lanes)
        return [lane for lane in lanes if lane.info.model_hash == stream.model_hash] or lanes

    def choose(self, stream: Stream, lanes: list[Lane]) -> tuple[Lane, int]:
        """With the tokens that it would have to compute."""
        best = ROUTERS[self.settings.routing]([lane.offer(index, stream) for index, lane in enumerate(lanes)])
        lanes[best.lane].last_used = next(self._turns)
        return lanes[best.lane], best.uncached

    def place(self, stream: Stream, lane: Lane, uncached: int) -> None:
        if before := self._lane_of.get(stream):
            before.release(stream, list(stream.unfinished), "moved")
        self._lane_of[stream] = lane
        donors = self.lanes.near(stream) if self.settings.routing == "cache" else []
        lane.submit(stream, uncached, pools.find_donor(stream, lane, donors))
        self.lanes.expect(stream, lane)
        self._placed += stream.tokens + _REQUEST_TOKENS * len(stream.unfinished)
        if self._placed > _TURN_TOKENS:
            self._place_soon()

    def take_back(self, stream: Stream, outcome: Outcome) -> None:
        self._lane_of.pop(stream).release(stream, list(stream.unfinished), outcome)
        self._resuming[stream] = None
        self.lanes.expect(stream, None)
        stream.long = pools.is_long(stream, self.lanes, self.settings)

    # Lanes

    def add_lanes(self, lanes: list[Lane]) -> None:
        self._note_service()
        self.lanes.add(lanes)
        self.review_lanes()
        self.place_waiting()

    def remove_lanes(self, lanes: list[Lane]) -> None:
        self._note_service()
        self.lanes.remove(lanes)
        self.review_lanes()
        for lane in lanes:
            lane.give_up()
            for stream in list(lane.streams):
                stream.crashes += lane.has_had(stream) and not lane.leaving
                if stream.crashes == SUSPECT_AFTER:
                    self._suspects.add(stream)
                if stream.crashes > SUSPECT_AFTER:
                    self.fail(stream, ApiError("this request crashes replicas: it did so when tried alone too", 500))
                else:
                    self.take_back(stream, "lost")
        self.place_waiting()

    def receive(self, lane: Lane, news: wire.News) -> None:
        news.unpack()
        self.lanes.learn(lane, news)
        if not (lane.leaving or self.lanes.is_open(lane)):  # it had been mute
            self.review_lanes()
        now = time.monotonic()
        made: defaultdict[Account, int] = defaultdict(int)  # tokens
        for output in news.outputs:
            sent = lane.claim(output)
            if sent:
                self._accept(lane, sent, output, now)
                made[sent.stream.account] += output.token is not None
        for account, tokens in made.items():
            account.spend(tokens)
            self._earn(tokens)
            self._queue.charge(account.name, account.weight, tokens)
        self.place_waiting()

    def _accept(self, lane: Lane, sent: Sent, output: Output, now: float) -> None:
        """Passes an output on to its stream's reader, unless the stream is to be tried elsewhere instead."""
        stream = sent.stream
        if output.error == NOT_FINITE:
            if not stream.doubt and any(other.replica != lane.replica for other in self.open_lanes()):
                stream.doubt = lane.replica, output.id
                self.take_back(stream, "not_finite")
                return
        elif stream.doubt and stream.doubt[1] == output.id:
            if lane.info.model_hash == stream.model_hash and lane.replica != stream.doubt[0]:
                self._blame(stream.doubt[0])
            stream.doubt = None
        sent.leg.note(output, now)
        if output.start:
            output.start = replace(output.start, queue_seconds=output.start.queue_seconds + stream.waited)
        if stream.heard is None:
            self.meter.ttft[stream.long].add(now - max(stream.arrived, self._deserted_at))
        elif self._deserted_at < stream.heard < now and not output.start:
            self.meter.tpot.add(now - stream.heard)
        if output.token is not None:
            sent.output.append(output.token)
        if output.finish:
            self._finish(stream, [output.id], "finished")
        stream.heard = now
        stream.long = False
        if stream.crashes:
            stream.crashes = 0
            self._suspects.discard(stream)
        stream.inbox.append(output)
        stream.news.set()

    # Time

    def tick(self) -> None:
        """Once for each pulse that a lane should have sent. Counting these, a pause of our own blames no lane."""
        settings, now = self.settings, time.monotonic()
        self._note_service()
        for lane in self.lanes:
            lane.silent_ticks += 1
        self.review_lanes()
        for lane in self.lanes:
            if lane.is_mute(settings.rank_timeout) and self.open_lanes():
                lane.give_up()
                for stream in list(lane.streams):
                    self.take_back(stream, "frozen")
        if now - self._served_at > settings.hold_timeout:
            for stream in [*self._resuming, *self._queue]:
                if now - stream.arrived > settings.hold_timeout:
                    cause = "the model was not woken" if self._asleep else "no replica became ready"
                    late = f"{cause} within {settings.hold_timeout:g} seconds"
                    self.fail(stream, ApiError(late, 503, code="no_replica"))
        if limit := settings.queue_timeout:
            for stream in list(itertools.takewhile(lambda s: self._wait(s, now) > limit, self._queue)):
                self.fail(stream, ApiError(f"the call queued for over {limit:g} seconds", 429, code="queue_timeout"))
        self.place_waiting()

    def demand(self) -> Demand:
        """Takes the latencies that have been measured since the last call."""
        self._note_service()
        held, now = [*self._resuming, *self._queue], time.monotonic()
        owed = {stream: tokens for lane in self.lanes for stream, tokens in lane.owed.items()}
        owed |= {stream: stream.tokens for stream in held}

        def of_pool(long: bool) -> Demand:
            own = {stream: tokens for stream, tokens in owed.items() if stream.long == long}
            waits = [self._wait(stream, now) for stream in own if stream.heard is None]
            return Demand(
                calls=len(own),
                sequences=sum(len(stream.unfinished) for stream in own),
                queued_tokens=sum(own.values()),
                longest_wait=max(waits, default=0.0),
                unanswered=len(waits),
                ttft=self.meter.ttft[long].take(),
            )

        return replace(
            of_pool(False),
            calls=len(held) + len(self._lane_of),
            sequences=self._unfinished,
            held=sum(len(stream.unfinished) for stream in held),
            tpot=self.meter.tpot.take(),
            prefill=of_pool(True),
        )

    def _wait(self, stream: Stream, now: float) -> float:
        """Time with no replica at all, or under a trainer's hold, says nothing of load."""
        return now - max(stream.arrived, self._deserted_at) if self.open_lanes() and self.hold == "none" else 0.0

    def _note_service(self) -> None:
        if self.open_lanes() and not self._asleep:
            self._served_at = time.monotonic()
        if not self.open_lanes() or self.hold != "none":
            self._deserted_at = time.monotonic()
