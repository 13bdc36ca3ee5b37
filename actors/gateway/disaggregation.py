"""Passing streams on from a prefill replica to a decode replica.

A decode lane is chosen as soon as the prompt is placed, and pulls its pages as they are computed. At the first token
the stream moves, as in a hand-over. Until it has moved it runs on where it is, so nothing is lost if the decode
pool is full, empty or fails.
"""

import asyncio
import functools

from shoal.actors import wire
from shoal.actors.gateway.dispatch import Dispatcher
from shoal.actors.gateway.lane import Lane
from shoal.actors.gateway.stream import Stream


async def pass_on(dispatcher: Dispatcher, source: Lane) -> None:
    """Until it is cancelled."""
    moving: dict[Stream, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while await source.news.wait():
            for stream in source.streams.keys() - moving.keys():
                if stream.decodes and (lanes := _decoders(dispatcher, source, stream)):
                    target, _ = dispatcher.choose(stream, lanes)
                    release = target.expect(stream)
                    moving[stream] = tasks.create_task(_follow(dispatcher, source, stream, target))
                    moving[stream].add_done_callback(release)
                    moving[stream].add_done_callback(functools.partial(moving.pop, stream))


def _decoders(dispatcher: Dispatcher, source: Lane, stream: Stream) -> list[Lane]:
    """Its numerics change only if the settings ask for that; and not if it came here because they were all gone."""
    lanes = [lane for lane in dispatcher.lanes.near(stream) if not lane.prefills]
    alike = [lane for lane in lanes if lane.info.model_hash == source.info.model_hash]
    if not alike and stream.divided and dispatcher.settings.mixes_layouts:
        alike = [lane for lane in lanes if lane.info.kin == source.info.kin]
    return [lane for lane in alike if lane.has_seat(stream.priority, stream.adapter)]


async def _follow(dispatcher: Dispatcher, source: Lane, stream: Stream, target: Lane) -> None:
    """One attempt."""

    def goes_on() -> bool:
        here = stream in source.streams and source.streams[stream] == submission
        return here and dispatcher.lanes.is_open(target) and not (dispatcher.stopped or stream.doubt)

    async def bring(prompt_only: bool) -> int:
        """Gives the leading pages that the target now has."""
        if not (prepared := await target.prepare(stream, source, origin, prompt_only)):
            return 0
        dispatcher.meter.transferred(prepared.fetched)
        return prepared.pages

    submission, asked, brought = source.streams.get(stream), 0, 0
    origin = b"" if source.info.model_hash == target.info.model_hash else source.info.model_hash
    while goes_on() and stream in source.owed:
        if (computed := source.cached_pages(stream)) > asked:
            asked, brought = computed, await bring(prompt_only=True)
        else:
            await source.news.wait()
    if goes_on() and stream.tokens // target.info.page_size - brought > wire.TAIL_PAGES:
        await bring(prompt_only=False)
    if goes_on():
        if origin:
            stream.adopt(target.info.model_hash, origin)
        dispatcher.place(stream, target, 0)
        dispatcher.meter.moved("prefilled", len(stream.unfinished))
