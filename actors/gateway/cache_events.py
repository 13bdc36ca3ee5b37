"""What each lane has cached, as a stream of events for a router in front of several fleets."""

import asyncio
from collections.abc import AsyncIterator, Iterator

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from shoal.actors import wire
from shoal.actors.gateway.dispatch import Dispatcher
from shoal.actors.gateway.fleet import Fleet
from shoal.actors.gateway.http import resources_of
from shoal.actors.gateway.lane import Lane


class Follower:
    """It is told the difference from what it last knew, so one that reads slowly piles nothing up."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._told: dict[Lane, tuple[int, frozenset[int]]] = {}

    def events(self) -> Iterator[dict[str, object]]:
        """Looks at a lane only when its event is asked for."""
        lanes = dict.fromkeys(self._dispatcher.lanes)
        yield from [_event("gone", lane) for lane in self._told if lane not in lanes]
        self._told = {lane: told for lane, told in self._told.items() if lane in lanes}
        for lane in lanes:
            revision, before = self._told.get(lane, (None, frozenset[int]()))
            if revision != lane.revision:
                self._told[lane] = lane.revision, (now := frozenset(lane.cached))
                facts = {"model_hash": lane.info.model_hash.hex(), "page_size": lane.info.page_size}
                changes = {"stored": _spelled(now - before), "removed": _spelled(before - now)}
                yield _event("pages", lane) | facts | changes


async def follow_cache(fleet: Fleet, request: Request) -> Response:
    follower = Follower(fleet.model(request.query_params.get("model")).dispatcher)

    async def lines() -> AsyncIterator[bytes]:
        while not fleet.closing:
            for event in follower.events():
                yield b"data: %b\n\n" % msgspec.json.encode(event)
                await resources_of(request.scope).turns.take()
            await asyncio.sleep(wire.PULSE_SECONDS)

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"cache-control": "no-cache"})


def _event(kind: str, lane: Lane) -> dict[str, object]:
    return {"type": kind, "replica": lane.replica, "lane": lane.number}


def _spelled(keys: frozenset[int]) -> list[str]:
    return sorted(key.to_bytes(8, "little").hex() for key in keys)
