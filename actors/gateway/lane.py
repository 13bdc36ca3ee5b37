"""One scheduler of a replica, as a gateway knows it. A replica has just one, unless attention is data-parallel."""

import asyncio
import bisect
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from shoal.actors import link, wire
from shoal.actors.gateway.stream import Leg, Outcome, Stream
from shoal.actors.messages import Report
from shoal.actors.policies.routing import RECOMPUTE_AHEAD, Candidate, has_work_enough, seats_for
from shoal.engine.request import Output


@dataclass(frozen=True, slots=True)
class Sent:
    """A request in a lane, with all that its outputs are added to."""

    id: str  # its own, not the one on the wire
    stream: Stream
    leg: Leg
    output: list[int]  # the request's


class Lane:
    def __init__(self, report: Report, number: int, peer: link.Link[wire.ToGateway, wire.ToLane]) -> None:
        self.replica, self.prefills, self.number, self.link = report.id, report.prefills, number, peer
        self.info = info = report.lanes[number]
        self.cached: set[int] = set()
        self.revision = 0  # of that, and of its hash
        self.news = asyncio.Event()  # it wakes those who wait, and is never left set
        self.streams: dict[Stream, int] = {}  # each with the number of its submission
        self.owed: dict[Stream, int] = {}  # those that have had no output here, with their uncached tokens
        self.arriving = 0  # sequences whose pages are on their way here
        self.last_used = -1
        self.silent_ticks = 0
        self.leaving = False
        self._pace = math.ceil(RECOMPUTE_AHEAD * info.rows)
        self._requests: dict[str, Sent] = {}  # by wire id
        self._kinds = Counter[tuple[int, str]]()  # of those, by priority and adapter
        self.adapters = frozenset[str]()  # that it has ready
        self._others, self.kv_usage = wire.Others(), 0.0
        self._submitted = self._taken = 0
        self._tickets = itertools.count()
        self._preparing: dict[int, asyncio.Future[wire.Prepared | None]] = {}

    def has_seat(self, priority: int, adapter: str = "") -> bool:
        """Sequences of a worse priority do not count: the engine puts them behind, or preempts them. Those that wait
        for an adapter have as many seats again, which only they need."""
        ready, waiting = self.arriving, 0
        for (level, theirs), count in self._kinds.items():
            if level <= priority:
                ready, waiting = (ready + count, waiting) if self.has_ready(theirs) else (ready, waiting + count)
        own = ready if self.has_ready(adapter) else max(ready, waiting)
        seats = seats_for(self.info.seats)
        return own + self._others.sequences < seats or own < seats / (1 + self._others.gateways)

    def keeps_up(self, stream: Stream) -> bool:
        """Calls that wait for an adapter take no rows, so they hold back no other."""
        owed = [n for one, n in self.owed.items() if one.priority <= stream.priority and self.has_ready(one.adapter)]
        if stream.placements:
            return sum(owed) < self._pace
        return not has_work_enough(owed, self.info.rows)

    def cached_pages(self, stream: Stream) -> int:
        return bisect.bisect_left(stream.keys(self.info), True, key=lambda key: key not in self.cached)

    def uncached(self, stream: Stream) -> int:
        """Pages that calls ahead of it are about to compute count as cached."""
        keys, pages = stream.keys(self.info), self.cached_pages(stream)
        for other in self.owed:
            theirs = other.keys(self.info)
            while pages < min(len(keys), len(theirs)) and keys[pages] == theirs[pages]:
                pages += 1
        return stream.tokens - pages * self.info.page_size

    def offer(self, number: int, stream: Stream) -> Candidate:
        sequences = len(self._requests) + self.arriving + self._others.sequences
        owed = sum(self.owed.values()) + self._others.owed
        lacks = not (self.has_ready(stream.adapter) or any(other.adapter == stream.adapter for other in self.owed))
        return Candidate(number, sequences, owed, self.uncached(stream), self.last_used, lacks, self.kv_usage)

    def has_ready(self, adapter: str) -> bool:
        return not adapter or adapter in self.adapters

    def submit(self, stream: Stream, uncached: int, donor: wire.Donor | None) -> None:
        moving = stream.placements > 0
        leg = Leg(self.replica, self.info.address.host, time.monotonic())
        stream.legs.append(leg)
        stream.model_hash = stream.model_hash or self.info.model_hash
        stream.divided |= stream.long and self.prefills
        self._submitted += 1
        self.streams[stream], self.owed[stream] = self._submitted, uncached
        for request in stream.unfinished.values():
            self._requests[stream.wire_id(request.id)] = Sent(request.id, stream, leg, request.output)
        self._kinds[stream.priority, stream.adapter] += len(stream.unfinished)
        self.link.send(wire.Submit.of(stream.to_send(self._pace if moving else None), uncached, donor))

    def has_had(self, stream: Stream) -> bool:
        """Not if the lane was dead already when the stream was sent, as when a node takes several with it."""
        return self.streams[stream] <= self._taken

    def release(self, stream: Stream, ids: list[str], outcome: Outcome) -> None:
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
            self.owed.pop(stream, None)
            stream.legs[-1].ended, stream.legs[-1].outcome = time.monotonic(), outcome
        if outcome != "finished":
            self.link.send(wire.Abort(sent))

    def claim(self, output: Output) -> Sent | None:
        """Finds an output's request, and gives the output that one's own id. None if it has been aborted or moved."""
        sent = self._requests.get(output.id)
        if sent:
            output.id = sent.id
            self.owed.pop(sent.stream, None)
        return sent

    def learn(self, news: wire.News) -> None:
        self._others, self._taken, self.kv_usage = news.others, news.taken, news.kv_usage
        self.adapters = self.adapters if news.adapters is None else news.adapters
        self.revision += bool(news.cache) or news.model_hash != self.info.model_hash
        if news.model_hash != self.info.model_hash:
            self.info = replace(self.info, model_hash=news.model_hash, kin=news.kin)
            for stream in self.streams:
                stream.model_hash, stream.renewed = stream.model_hash if stream.doubt else news.model_hash, True
        for key, present in news.cache.items():
            (self.cached.add if present else self.cached.discard)(key)
        self.news.set()
        self.news.clear()

    def expect(self, stream: Stream) -> Callable[..., None]:
        """Keeps seats for it, until the result is called."""
        count = len(stream.unfinished)

        def release(*_: object) -> None:
            self.arriving -= count

        self.arriving += count
        return release

    async def prepare(
        self, stream: Stream, source: "Lane", prefilled_by: bytes = b"", prompt_only: bool = False
    ) -> wire.Prepared | None:
        """Has the stream's KV brought here. Gives None if this lane was lost."""
        ticket, requests = next(self._tickets), stream.to_send(self._pace)
        self._preparing[ticket] = done = asyncio.Future[wire.Prepared | None]()
        if prompt_only:  # with no output, nothing that is missing is computed
            requests = [replace(requests[0], prompt=requests[0].prompt + requests[0].output, output=[])]
        self.link.send(wire.Prepare(ticket, wire.Submit.of(requests), source.info, stream.renewed, prefilled_by))
        try:
            return await done
        finally:
            del self._preparing[ticket]

    def prepared(self, ticket: int, answer: wire.Prepared | None) -> None:
        if (done := self._preparing.get(ticket)) and not done.done():
            done.set_result(answer)

    def give_up(self) -> None:
        for ticket in self._preparing:
            self.prepared(ticket, None)

    def is_mute(self, rank_timeout: float) -> bool:
        """Moving a stream needlessly costs only time, so a gateway waits less than the controller does."""
        return self.silent_ticks > math.ceil(max(1, rank_timeout / 4) / wire.PULSE_SECONDS)
