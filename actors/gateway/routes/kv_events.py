"""Streams the pages that each engine has cached, as events for a router in front of several fleets."""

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
    """One reader of the stream. It gets the difference from what it last knew, so a slow one builds no backlog."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._sent: dict[EngineClient, tuple[int, frozenset[int]]] = {}

    def poll_events(self) -> Iterator[dict[str, object]]:
        """Yields an event for each engine that has gone or changed. It reads an engine only when its turn comes."""
        engines = dict.fromkeys(self._router.engines)
        yield from [_event("gone", engine) for engine in self._sent if engine not in engines]
        self._sent = {engine: sent for engine, sent in self._sent.items() if engine in engines}
        for engine in engines:
            revision, before = self._sent.get(engine, (None, frozenset[int]()))
            if revision != engine.cache_revision:
                now = frozenset(engine.cached_page_keys)
                self._sent[engine] = (engine.cache_revision, now)
                facts = {"model_hash": engine.info.model_hash.hex(), "page_size": engine.info.page_size}
                changes = {"stored": _to_hex(now - before), "removed": _to_hex(before - now)}
                yield _event("pages", engine) | facts | changes


async def stream_kv_events(fleet: FleetView, request: Request) -> Response:
    """Returns the server-sent events of /admin/kv_events, which end when the gateway closes."""
    subscriber = KVEventSubscriber(fleet.get_model(request.query_params.get("model")).router)

    async def lines() -> AsyncIterator[bytes]:
        while not fleet.is_closing:
            for event in subscriber.poll_events():
                yield b"data: %b\n\n" % msgspec.json.encode(event)
                await get_call_resources(request.scope).time_slicer.wait_for_turn()
            await asyncio.sleep(engine_messages.KEEPALIVE_SECONDS)

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"cache-control": "no-cache"})


def _event(kind: str, engine: EngineClient) -> dict[str, object]:
    return {"type": kind, "replica": engine.replica_id, "lane": engine.dp_rank}


def _to_hex(keys: frozenset[int]) -> list[str]:
    return sorted(key.to_bytes(8, "little").hex() for key in keys)
