"""Moves streams from a prefill replica to a decode replica.

A decode engine is chosen as soon as the prompt is dispatched, and copies its KV pages as they are computed. At the
first token the stream migrates. Until then it keeps running on the prefill engine, so nothing is lost if the decode
pool is full or empty, or fails.
"""

import asyncio
import functools

from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.router import Router
from shoal.actors.gateway.routing.stream import RequestStream
from shoal.actors.protocol import engine_messages


async def forward_to_decode_pool(router: Router, source: EngineClient) -> None:
    """Starts a transfer for each stream on a prefill engine that needs one. This runs until it is cancelled."""
    transfers: dict[RequestStream, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while await source.outputs_received.wait():
            for stream in source.streams.keys() - transfers.keys():
                if not stream.needs_decode:
                    continue
                candidates = _decode_candidates(router, source, stream)
                if not candidates:
                    continue
                destination, _ = router.selector.choose(stream, candidates, router.settings.routing)
                release_capacity = destination.reserve_capacity(stream)
                transfer = tasks.create_task(_try_transfer(router, source, stream, destination))
                transfers[stream] = transfer
                transfer.add_done_callback(release_capacity)
                transfer.add_done_callback(functools.partial(transfers.pop, stream))


def _decode_candidates(router: Router, source: EngineClient, stream: RequestStream) -> list[EngineClient]:
    """Returns the decode engines that can take over a stream and have room for it.

    They must have the source's numerics, unless the settings give the two pools different layouts. Even then, a stream
    that is on a prefill engine only because no decode engine was available keeps its numerics.
    """
    engines = [engine for engine in router.engines.shortlist(stream) if not engine.is_prefill]
    compatible = [engine for engine in engines if engine.info.model_hash == source.info.model_hash]
    if not compatible and stream.is_disaggregated and router.settings.has_mixed_layouts:
        compatible = [engine for engine in engines if engine.info.kv_compat_hash == source.info.kv_compat_hash]
    return [engine for engine in compatible if engine.has_capacity(stream.priority, stream.adapter)]


async def _try_transfer(router: Router, source: EngineClient, stream: RequestStream, destination: EngineClient) -> None:
    """Tries once to copy a stream's pages to `destination` during its prefill, and to move it at its first token."""
    submission = source.streams.get(stream)
    # `prefilled_by` is empty if the two engines have the same numerics, and otherwise the source's model hash.
    prefilled_by = b"" if source.info.model_hash == destination.info.model_hash else source.info.model_hash

    def can_continue() -> bool:
        is_same_attempt = stream in source.streams and source.streams[stream] == submission
        is_blocked = router.holds_all_dispatch or stream.nan_retry
        return is_same_attempt and router.engines.is_available(destination) and not is_blocked

    async def copy_pages(copy_only: bool) -> int:
        """Copies pages, and returns how many leading pages the destination now has."""
        prepared = await destination.prefetch_kv(stream, source, prefilled_by, copy_only)
        if not prepared:
            return 0
        router.meter.record_kv_transfer(prepared.fetched_bytes)
        return prepared.num_cached_pages

    num_requested_pages = 0
    num_copied_pages = 0
    # The stream stays in `prefill_tokens_by_stream` until its first output, so this loop runs during the prefill.
    while can_continue() and stream in source.prefill_tokens_by_stream:
        num_computed_pages = source.num_cached_pages(stream)
        if num_computed_pages > num_requested_pages:
            num_requested_pages = num_computed_pages
            num_copied_pages = await copy_pages(copy_only=True)
        else:
            await source.outputs_received.wait()
    if not can_continue():
        return
    num_missing_pages = stream.num_tokens // destination.info.page_size - num_copied_pages
    if num_missing_pages > engine_messages.MAX_MIGRATION_TAIL_PAGES:
        await copy_pages(copy_only=False)
    if can_continue():
        if prefilled_by:
            stream.switch_numerics(destination.info.model_hash, prefilled_by)
        # The destination has nearly all the pages by now, so the stream counts as having no uncached tokens there.
        router.dispatch(stream, destination, 0)
        router.meter.record_moved("prefilled", len(stream.unfinished))
