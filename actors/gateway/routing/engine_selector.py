"""Narrows a model's engines to those that may take a stream, and picks one by the routing policy."""

import itertools

from shoal.actors.gateway.routing import pool_selection
from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.engine_pool import EnginePool
from shoal.actors.gateway.routing.failover import FailoverPolicy
from shoal.actors.gateway.routing.stream import RequestStream
from shoal.actors.policies.routing import ROUTING_POLICIES


class EngineSelector:
    """Selects an engine for a stream in four stages, each of which narrows the result of the stage before.

    The stages are `matching_engines`, `eligible_engines`, `engines_with_capacity` and `choose`.
    """

    def __init__(self, engines: EnginePool, failover: FailoverPolicy) -> None:
        self._engines = engines
        self._failover = failover
        self._choice_numbers = itertools.count()

    def matching_engines(self, stream: RequestStream) -> list[EngineClient]:
        """Returns the available engines that are in the stream's pool and have its weights and numerics.

        Each condition is dropped if no engine meets it. A NaN retry also avoids the replica that produced the NaN.
        While an update has reached only some engines, a pinned stream goes to one that has its weight version.
        """
        shortlist = _with_pinned_version(stream, self._engines.shortlist(stream))
        if not stream.nan_retry:
            matching = [
                engine
                for engine in shortlist
                if engine.is_prefill == stream.needs_prefill and stream.model_hash in (None, engine.info.model_hash)
            ]
            if matching:
                return matching
        engines = _with_pinned_version(stream, self._engines.available) or self._engines.available
        if stream.nan_retry:
            engines = [engine for engine in engines if engine.replica_id != stream.nan_retry.replica_id] or engines
        engines = pool_selection.filter_to_pool(stream, engines)
        return [engine for engine in engines if engine.info.model_hash == stream.model_hash] or engines

    def eligible_engines(self, stream: RequestStream) -> list[EngineClient]:
        """Returns the matching engines that crash isolation does not exclude.

        Crash isolation keeps a stream that is suspected of crashing replicas apart from others; see `failover.py`.
        """
        excluded = self._failover.excluded_replicas(stream)
        return [engine for engine in self.matching_engines(stream) if engine.replica_id not in excluded]

    def engines_with_capacity(self, stream: RequestStream) -> list[EngineClient]:
        """Returns the eligible engines that have room for more sequences."""
        eligible = self.eligible_engines(stream)
        return [engine for engine in eligible if engine.has_capacity(stream.priority, stream.adapter)]

    def choose(self, stream: RequestStream, engines: list[EngineClient], policy: str) -> tuple[EngineClient, int]:
        """Picks the best engine by the named policy. Returns the engine, and how many tokens it would compute."""
        candidates = [engine.make_candidate(index, stream) for index, engine in enumerate(engines)]
        best = ROUTING_POLICIES[policy](candidates)
        chosen = engines[best.engine_index]
        chosen.last_used = next(self._choice_numbers)
        return chosen, best.uncached_tokens


def _with_pinned_version(stream: RequestStream, engines: list[EngineClient]) -> list[EngineClient]:
    """Returns the engines that last reported the stream's weight version, or all of them if it names none."""
    version = stream.weight_version
    return [engine for engine in engines if engine.weight_version == version] if version else engines
