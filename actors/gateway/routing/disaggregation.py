"""Passing streams on from a prefill replica to a decode replica.

A decode lane is chosen as soon as the prompt is placed, and pulls its pages as they are computed. At the first token
the stream moves, as in a hand-over. Until it has moved it runs on where it is, so nothing is lost if the decode
pool is full, empty or fails.
"""

import asyncio
import functools

from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.router import Router
from shoal.actors.gateway.routing.stream import RequestStream
from shoal.actors.protocol import engine_messages


async def forward_to_decode_pool(dispatcher: Router, source: EngineClient) -> None:
    """Until it is cancelled."""
    moving: dict[RequestStream, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while await source.outputs_received.wait():
            for stream in source.streams.keys() - moving.keys():
                if stream.needs_decode and (lanes := _decoders(dispatcher, source, stream)):
                    target, _ = dispatcher.choose_engine(stream, lanes)
                    release = target.reserve_capacity(stream)
                    moving[stream] = tasks.create_task(_follow(dispatcher, source, stream, target))
                    moving[stream].add_done_callback(release)
                    moving[stream].add_done_callback(functools.partial(moving.pop, stream))


def _decoders(dispatcher: Router, source: EngineClient, stream: RequestStream) -> list[EngineClient]:
    """Its numerics change only if the settings ask for that; and not if it came here because they were all gone."""
    lanes = [lane for lane in dispatcher.engines.shortlist(stream) if not lane.is_prefill]
    alike = [lane for lane in lanes if lane.info.model_hash == source.info.model_hash]
    if not alike and stream.is_disaggregated and dispatcher.settings.has_mixed_layouts:
        alike = [lane for lane in lanes if lane.info.kv_compat_hash == source.info.kv_compat_hash]
    return [lane for lane in alike if lane.has_capacity(stream.priority, stream.adapter)]


async def _follow(dispatcher: Router, source: EngineClient, stream: RequestStream, target: EngineClient) -> None:
    """One attempt."""

    def goes_on() -> bool:
        here = stream in source.streams and source.streams[stream] == submission
        return here and dispatcher.engines.is_available(target) and not (dispatcher.is_fully_paused or stream.nan_retry)

    async def bring(prompt_only: bool) -> int:
        """Gives the leading pages that the target now has."""
        if not (prepared := await target.prefetch_kv(stream, source, origin, prompt_only)):
            return 0
        dispatcher.meter.record_kv_transfer(prepared.fetched_bytes)
        return prepared.num_cached_pages

    submission, asked, brought = source.streams.get(stream), 0, 0
    origin = b"" if source.info.model_hash == target.info.model_hash else source.info.model_hash
    while goes_on() and stream in source.pending_tokens:
        if (computed := source.num_cached_pages(stream)) > asked:
            asked, brought = computed, await bring(prompt_only=True)
        else:
            await source.outputs_received.wait()
    if goes_on() and stream.num_tokens // target.info.page_size - brought > engine_messages.MAX_MIGRATION_TAIL_PAGES:
        await bring(prompt_only=False)
    if goes_on():
        if origin:
            stream.switch_numerics(target.info.model_hash, origin)
        dispatcher.dispatch(stream, target, 0)
        dispatcher.meter.record_moved("prefilled", len(stream.unfinished))
