"""One model's lanes at a gateway: which are open, and which of them are worth a look for a call."""

from collections.abc import Iterator

from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.stream import RequestStream
from shoal.actors.policies.routing import MAX_ENGINES_WITHOUT_SAMPLING, CandidateSampler
from shoal.actors.protocol import engine_messages


class EnginePool:
    def __init__(self) -> None:
        self.available: list[EngineClient] = []
        self._all: dict[EngineClient, None] = {}
        self._is_open: set[EngineClient] = set()
        self._coming: dict[RequestStream, tuple[EngineClient, list[int]]] = {}
        self._pools = {prefills: CandidateSampler[EngineClient]() for prefills in (False, True)}

    def __iter__(self) -> Iterator[EngineClient]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def is_available(self, lane: EngineClient) -> bool:
        return lane in self._is_open

    def has_pool(self, prefills: bool) -> bool:
        return bool(self._pools[prefills].engines)

    def add(self, lanes: list[EngineClient]) -> None:
        for lane in lanes:
            self._all[lane] = None
            self._pools[lane.is_prefill].apply_cache_changes(
                lane, dict.fromkeys((*lane.cached_page_keys, *lane.loaded_adapters), True)
            )

    def remove(self, lanes: list[EngineClient]) -> None:
        for lane in lanes:
            del self._all[lane]
            self._pools[lane.is_prefill].apply_cache_changes(
                lane, dict.fromkeys((*lane.cached_page_keys, *lane.loaded_adapters), False)
            )

    def refresh_available(self, rank_timeout: float) -> None:
        """For whenever a lane may have opened or closed."""
        self.available = [lane for lane in self._all if not (lane.is_draining or lane.is_unresponsive(rank_timeout))]
        self._is_open = set(self.available)
        for prefills, pool in self._pools.items():
            pool.set_engines([lane for lane in self.available if lane.is_prefill == prefills])

    def update_state(self, lane: EngineClient, news: engine_messages.EngineOutputs) -> None:
        pool = self._pools[lane.is_prefill]
        pool.apply_cache_changes(lane, news.cache_changes)
        if news.adapters is not None:
            pool.apply_cache_changes(
                lane, {adapter: adapter in news.adapters for adapter in news.adapters ^ lane.loaded_adapters}
            )
        lane.update_state(news)

    def track_placement(self, stream: RequestStream, lane: EngineClient | None) -> None:
        """A lane counts as having a stream's pages from when it is sent there, so that calls with one prompt meet.
        None is for when the stream has left."""
        if stream in self._coming:
            before, keys = self._coming.pop(stream)
            gone = (key for key in keys if key not in before.cached_page_keys or before not in self._all)
            self._pools[before.is_prefill].apply_cache_changes(before, dict.fromkeys(gone, False))
        if lane and len(self.available) > MAX_ENGINES_WITHOUT_SAMPLING:
            self._coming[stream] = lane, stream.short_page_keys(lane.info)
            self._pools[lane.is_prefill].apply_cache_changes(
                lane, dict.fromkeys(stream.short_page_keys(lane.info), True)
            )

    def are_all_reserved(self, kept: set[EngineClient]) -> bool:
        """Whether those are, of each pool, all that a call would be offered to."""
        return all(
            sum(lane.is_prefill == prefills for lane in kept) >= min(len(pool.engines), MAX_ENGINES_WITHOUT_SAMPLING)
            for prefills, pool in self._pools.items()
        )

    def shortlist(self, stream: RequestStream) -> list[EngineClient]:
        """All that are open, unless they are many."""
        if len(self.available) <= MAX_ENGINES_WITHOUT_SAMPLING:
            return self.available
        pools = [pool for pool in self._pools.values() if pool.engines]
        return [
            lane
            for pool in pools
            for lane in pool.sample(stream.short_page_keys(pool.engines[-1].info), stream.adapter)
        ]
