"""Decides whether a stream goes to the prefill pool or the decode pool, and which peer can supply its KV pages."""

from collections.abc import Callable

from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.engine_pool import EnginePool
from shoal.actors.gateway.routing.stream import RequestStream
from shoal.actors.protocol import engine_messages
from shoal.configs.settings import ModelSettings

# A peer is asked for its pages only if it has cached this many more tokens than the chosen engine.
MIN_KV_TRANSFER_TOKENS = 256

StreamFilter = Callable[[RequestStream], bool]


def needs_prefill_pool(stream: RequestStream, engines: EnginePool, settings: ModelSettings) -> bool:
    """Returns whether a stream belongs in the prefill pool, even if that pool is empty for now.

    It does if every decode engine on its shortlist would have to compute at least `prefill_min_tokens` for it.
    """
    if stream.num_tokens < settings.prefill_min_tokens:
        return False
    if not (engines.has_pool(is_prefill=True) or settings.prefill_replica_limits):
        return False
    if stream.last_output_time:  # a stream that has produced output must keep its numerics
        prefill_hashes = {engine.info.model_hash for engine in engines.available if engine.is_prefill}
        if stream.model_hash not in prefill_hashes:
            return False
    return all(
        engine.num_uncached_tokens(stream) >= settings.prefill_min_tokens
        for engine in engines.shortlist(stream)
        if not engine.is_prefill
    )


def filter_to_pool(stream: RequestStream, engines: list[EngineClient]) -> list[EngineClient]:
    """Returns the engines that are in the stream's pool, or all of them if none is."""
    return [engine for engine in engines if engine.is_prefill == stream.needs_prefill] or engines


def queue_filters(engines: EnginePool) -> list[StreamFilter]:
    """Returns one filter for each pool's queued streams, so that a full pool does not block the other's streams."""
    if engines.has_pool(is_prefill=False) and engines.has_pool(is_prefill=True):
        return [lambda stream: stream.needs_prefill, lambda stream: not stream.needs_prefill]
    return [lambda stream: True]


def find_kv_source(
    stream: RequestStream, chosen: EngineClient, peers: list[EngineClient]
) -> engine_messages.KVSource | None:
    """Returns the peer from which the chosen engine should copy the stream's prefix, if that saves enough tokens."""
    if stream.nan_retry:  # the peer might be the faulty replica
        return None
    num_uncached_tokens = chosen.num_uncached_tokens(stream)
    if num_uncached_tokens < MIN_KV_TRANSFER_TOKENS:
        return None
    compatible = (peer for peer in peers if peer.info.model_hash == chosen.info.model_hash)
    best = max(compatible, key=lambda peer: peer.num_cached_pages(stream), default=chosen)
    num_pages = best.num_cached_pages(stream)
    num_uncached_after_copy = stream.num_tokens - num_pages * chosen.info.page_size
    if num_uncached_tokens - num_uncached_after_copy < MIN_KV_TRANSFER_TOKENS:
        return None
    return engine_messages.KVSource(best.info, num_pages)
