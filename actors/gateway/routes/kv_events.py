"""What each lane has cached, as a stream of events for a router in front of several fleets."""

import asyncio
from collections.abc import AsyncIterator, Iterator

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from shoal.actors.gateway.fleet import FleetView
from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.router import Router
from shoal.actors.gateway.server.http import get_call_resources
from shoal.actors.protocol import engine_messages


class KVEventSubscriber:
    """It is told the difference from what it last knew, so one that reads slowly piles nothing up."""

    def __init__(self, dispatcher: Router) -> None:
        self._dispatcher = dispatcher
        self._told: dict[EngineClient, tuple[int, frozenset[int]]] = {}

    def poll_events(self) -> Iterator[dict[str, object]]:
        """Looks at a lane only when its event is asked for."""
        lanes = dict.fromkeys(self._dispatcher.engines)
        yield from [_event("gone", lane) for lane in self._told if lane not in lanes]
        self._told = {lane: told for lane, told in self._told.items() if lane in lanes}
        for lane in lanes:
            revision, before = self._told.get(lane, (None, frozenset[int]()))
            if revision != lane.cache_revision:
                self._told[lane] = lane.cache_revision, (now := frozenset(lane.cached_page_keys))
                facts = {"model_hash": lane.info.model_hash.hex(), "page_size": lane.info.page_size}
                changes = {"stored": _spelled(now - before), "removed": _spelled(before - now)}
                yield _event("pages", lane) | facts | changes


async def stream_kv_events(fleet: FleetView, request: Request) -> Response:
    follower = KVEventSubscriber(fleet.get_model(request.query_params.get("model")).router)

    async def lines() -> AsyncIterator[bytes]:
        while not fleet.is_closing:
            for event in follower.poll_events():
                yield b"data: %b\n\n" % msgspec.json.encode(event)
                await get_call_resources(request.scope).time_slicer.wait_for_turn()
            await asyncio.sleep(engine_messages.KEEPALIVE_SECONDS)

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"cache-control": "no-cache"})


def _event(kind: str, lane: EngineClient) -> dict[str, object]:
    return {"type": kind, "replica": lane.replica_id, "lane": lane.dp_rank}


def _spelled(keys: frozenset[int]) -> list[str]:
    return sorted(key.to_bytes(8, "little").hex() for key in keys)
