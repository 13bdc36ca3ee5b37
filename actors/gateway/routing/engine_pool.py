"""Tracks one model's engines at a gateway: which are available, and which are worth considering for a stream."""

from collections.abc import Hashable, Iterable, Iterator

from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.stream import RequestStream
from shoal.actors.policies.routing import MAX_ENGINES_WITHOUT_SAMPLING, CandidateSampler
from shoal.actors.protocol import engine_messages


class EnginePool:
    """The set of connected engines, with one `CandidateSampler` for the prefill pool and one for the other engines."""

    def __init__(self) -> None:
        self.available: list[EngineClient] = []  # the engines that are responsive and not draining
        self._available_set: set[EngineClient] = set()
        self._all: dict[EngineClient, None] = {}  # an ordered set
        self._placements: dict[RequestStream, tuple[EngineClient, list[int]]] = {}  # each with its page keys
        self._pools = {is_prefill: CandidateSampler[EngineClient]() for is_prefill in (False, True)}

    def __iter__(self) -> Iterator[EngineClient]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def is_available(self, engine: EngineClient) -> bool:
        """Returns whether the engine was available at the last `refresh_available`."""
        return engine in self._available_set

    def has_pool(self, is_prefill: bool) -> bool:
        """Returns whether the prefill pool, or else the decode pool, has an available engine."""
        return bool(self._pools[is_prefill].engines)

    def add(self, engines: list[EngineClient]) -> None:
        """Adds engines, and indexes their cached pages and loaded adapters."""
        for engine in engines:
            self._all[engine] = None
            self._index(engine, (*engine.cached_page_keys, *engine.ready_adapters), is_cached=True)

    def remove(self, engines: list[EngineClient]) -> None:
        """Removes engines, and their entries in the index."""
        for engine in engines:
            del self._all[engine]
            self._index(engine, (*engine.cached_page_keys, *engine.ready_adapters), is_cached=False)

    def _index(self, engine: EngineClient, keys: Iterable[Hashable], is_cached: bool) -> None:
        """Tells the engine's sampler that the engine has gained or lost these page keys or adapters."""
        self._pools[engine.is_prefill].apply_cache_changes(engine, dict.fromkeys(keys, is_cached))

    def refresh_available(self, rank_timeout: float) -> None:
        """Recomputes `available`. It must be called whenever an engine may have become available or unavailable."""
        self.available = [
            engine for engine in self._all if not (engine.is_draining or engine.is_unresponsive(rank_timeout))
        ]
        self._available_set = set(self.available)
        for is_prefill, pool in self._pools.items():
            pool.set_engines([engine for engine in self.available if engine.is_prefill == is_prefill])

    def update_state(self, engine: EngineClient, message: engine_messages.EngineOutputs) -> None:
        """Applies a message's cache and adapter changes to the index, and then to the engine's client."""
        pool = self._pools[engine.is_prefill]
        pool.apply_cache_changes(engine, message.cache_changes)
        if message.adapters is not None:
            changed = message.adapters ^ engine.ready_adapters
            pool.apply_cache_changes(engine, {adapter: adapter in message.adapters for adapter in changed})
        engine.update_state(message)

    def track_placement(self, stream: RequestStream, engine: EngineClient | None) -> None:
        """Records the engine that a stream was sent to, or None once the stream has left it.

        An engine counts as having a stream's pages from the moment of dispatch, so that streams with the same prompt
        are offered the same engine. Only a fleet that is large enough to be sampled needs this.
        """
        if stream in self._placements:
            previous, keys = self._placements.pop(stream)
            # Take back the keys that were indexed at dispatch, except those that the engine has really cached.
            absent = (key for key in keys if key not in previous.cached_page_keys or previous not in self._all)
            self._index(previous, absent, is_cached=False)
        if engine and len(self.available) > MAX_ENGINES_WITHOUT_SAMPLING:
            keys = stream.short_page_keys(engine.info)
            self._placements[stream] = (engine, keys)
            self._index(engine, keys, is_cached=True)

    def are_all_reserved(self, reserved: set[EngineClient]) -> bool:
        """Returns whether `reserved` holds, in each pool, as many engines as a stream could be offered.

        `reserved` has the engines that take no other stream in this round of dispatching, because a requeued stream is
        waiting for room on them. If this returns True, the router stops trying further streams in the round.
        """
        return all(
            sum(engine.is_prefill == is_prefill for engine in reserved)
            >= min(len(pool.engines), MAX_ENGINES_WITHOUT_SAMPLING)
            for is_prefill, pool in self._pools.items()
        )

    def shortlist(self, stream: RequestStream) -> list[EngineClient]:
        """Returns the engines to consider for a stream: all available ones, or a sample of each large pool.

        A large pool's page keys are looked up under its newest engine's numerics only.
        """
        if len(self.available) <= MAX_ENGINES_WITHOUT_SAMPLING:
            return self.available
        pools = [pool for pool in self._pools.values() if pool.engines]
        return [
            engine
            for pool in pools
            for engine in pool.sample(stream.short_page_keys(pool.engines[-1].info), stream.adapter)
        ]
