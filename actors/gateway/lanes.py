"""One model's lanes at a gateway: which are open, and which of them are worth a look for a call."""

from collections.abc import Iterator

from shoal.actors import wire
from shoal.actors.gateway.lane import Lane
from shoal.actors.gateway.stream import Stream
from shoal.actors.policies.routing import FEW, Shortlist


class Lanes:
    def __init__(self) -> None:
        self.open: list[Lane] = []
        self._all: dict[Lane, None] = {}
        self._is_open: set[Lane] = set()
        self._coming: dict[Stream, tuple[Lane, list[int]]] = {}
        self._pools = {prefills: Shortlist[Lane]() for prefills in (False, True)}

    def __iter__(self) -> Iterator[Lane]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def is_open(self, lane: Lane) -> bool:
        return lane in self._is_open

    def has_pool(self, prefills: bool) -> bool:
        return bool(self._pools[prefills].lanes)

    def add(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            self._all[lane] = None
            self._pools[lane.prefills].learn(lane, dict.fromkeys((*lane.cached, *lane.adapters), True))

    def remove(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            del self._all[lane]
            self._pools[lane.prefills].learn(lane, dict.fromkeys((*lane.cached, *lane.adapters), False))

    def review(self, rank_timeout: float) -> None:
        """For whenever a lane may have opened or closed."""
        self.open = [lane for lane in self._all if not (lane.leaving or lane.is_mute(rank_timeout))]
        self._is_open = set(self.open)
        for prefills, pool in self._pools.items():
            pool.set_lanes([lane for lane in self.open if lane.prefills == prefills])

    def learn(self, lane: Lane, news: wire.News) -> None:
        pool = self._pools[lane.prefills]
        pool.learn(lane, news.cache)
        if news.adapters is not None:
            pool.learn(lane, {adapter: adapter in news.adapters for adapter in news.adapters ^ lane.adapters})
        lane.learn(news)

    def expect(self, stream: Stream, lane: Lane | None) -> None:
        """A lane counts as having a stream's pages from when it is sent there, so that calls with one prompt meet.
        None is for when the stream has left."""
        if stream in self._coming:
            before, keys = self._coming.pop(stream)
            gone = (key for key in keys if key not in before.cached or before not in self._all)
            self._pools[before.prefills].learn(before, dict.fromkeys(gone, False))
        if lane and len(self.open) > FEW:
            self._coming[stream] = lane, stream.keys(lane.info)
            self._pools[lane.prefills].learn(lane, dict.fromkeys(stream.keys(lane.info), True))

    def are_taken(self, kept: set[Lane]) -> bool:
        """Whether those are, of each pool, all that a call would be offered to."""
        return all(
            sum(lane.prefills == prefills for lane in kept) >= min(len(pool.lanes), FEW)
            for prefills, pool in self._pools.items()
        )

    def near(self, stream: Stream) -> list[Lane]:
        """All that are open, unless they are many."""
        if len(self.open) <= FEW:
            return self.open
        pools = [pool for pool in self._pools.values() if pool.lanes]
        return [lane for pool in pools for lane in pool.draw(stream.keys(pool.lanes[-1].info), stream.adapter)]
