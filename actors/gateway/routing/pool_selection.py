"""Which pool takes a call, where some replicas only prefill; and which lane can give another its pages."""

from collections.abc import Callable

from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.engine_pool import EnginePool
from shoal.actors.gateway.routing.stream import RequestStream
from shoal.actors.protocol import engine_messages
from shoal.configs.settings import ModelSettings

MIN_KV_TRANSFER_TOKENS = 256  # that another lane must have cached beyond the chosen one's, to be asked for them


def needs_prefill_pool(stream: RequestStream, lanes: EnginePool, settings: ModelSettings) -> bool:
    """Whether it is for the prefill pool, which may be empty for now. One that has begun keeps its numerics."""
    if stream.num_tokens < settings.prefill_min_tokens or not (lanes.has_pool(True) or settings.prefill_replica_limits):
        return False
    if stream.last_output_time and not any(
        lane.is_prefill and lane.info.model_hash == stream.model_hash for lane in lanes.available
    ):
        return False
    return all(
        lane.num_uncached_tokens(stream) >= settings.prefill_min_tokens
        for lane in lanes.shortlist(stream)
        if not lane.is_prefill
    )


def filter_to_pool(stream: RequestStream, lanes: list[EngineClient]) -> list[EngineClient]:
    return [lane for lane in lanes if lane.is_prefill == stream.needs_prefill] or lanes


def queue_filters(lanes: EnginePool) -> list[Callable[[RequestStream], bool]]:
    """Tests for the calls that wait for each pool, so that neither holds up the other's."""
    if lanes.has_pool(False) and lanes.has_pool(True):
        return [lambda stream: stream.needs_prefill, lambda stream: not stream.needs_prefill]
    return [lambda stream: True]


def find_kv_source(
    stream: RequestStream, chosen: EngineClient, lanes: list[EngineClient]
) -> engine_messages.KVSource | None:
    """A call that is in doubt takes nothing from a replica, which may be the faulty one."""
    if stream.nan_retry or (uncached := chosen.num_uncached_tokens(stream)) < MIN_KV_TRANSFER_TOKENS:
        return None
    alike = (lane for lane in lanes if lane.info.model_hash == chosen.info.model_hash)
    best = max(alike, key=lambda lane: lane.num_cached_pages(stream), default=chosen)
    pages = best.num_cached_pages(stream)
    gain = uncached - (stream.num_tokens - pages * chosen.info.page_size)
    return engine_messages.KVSource(best.info, pages) if gain >= MIN_KV_TRANSFER_TOKENS else None
