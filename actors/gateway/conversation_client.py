"""A gateway's way to the controller's records. Each tenant sees only its own."""

import asyncio
import hashlib
import time
from typing import Any

import zstandard

from shoal.actors.gateway.accounts import TenantAccount
from shoal.actors.gateway.fleet import CONTROLLER_UNREACHABLE, FleetView
from shoal.actors.gateway.server.memory_budget import MemoryReservation
from shoal.api.errors import ApiError
from shoal.api.serialization import json_reader
from shoal.api.serialization.json_writer import iter_json_chunks

_PATIENCE_SECONDS = 30  # for a controller that is restarting
_DECODED_BYTES = 8  # of memory, for each byte of a record's JSON


class ConversationClient:
    def __init__(self, fleet: FleetView, limit: int) -> None:
        self._fleet, self._limit = fleet, limit

    @staticmethod
    def conversation_key(account: TenantAccount, kind: str, name: str) -> str:
        return f"{account.name}:{hashlib.sha256(f'{kind}:{name}'.encode()).hexdigest()}"

    async def put(self, family: str, records: dict[str, object], exists: bool | None = None) -> bool:
        packed = await asyncio.to_thread(lambda: {name: _pack(record) for name, record in records.items()})
        return bool(await self._ask("put", family, packed, self._limit, exists))

    async def get(self, family: str, name: str = "", reservation: MemoryReservation | None = None) -> Any:
        """Returns the record, or None. One that may be large counts against the `share` of the call that reads it."""
        data = await self._ask("get", family, name)
        if not data:
            return None
        if reservation:
            await reservation.grow_to(reservation.size_bytes + _DECODED_BYTES * zstandard.frame_content_size(data))
        return await asyncio.to_thread(lambda: json_reader.decode(zstandard.decompress(data)))

    async def delete(self, family: str) -> bool:
        return bool(await self._ask("drop", family))

    async def _ask(self, verb: str, *arguments: object) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return await self._fleet.call_controller(
                    "call_conversation_store", verb, *arguments, timeout_seconds=_PATIENCE_SECONDS
                )
            except ApiError as error:
                if error.code != CONTROLLER_UNREACHABLE:
                    raise
                if time.monotonic() > deadline:
                    raise ApiError(f"the store of responses and sessions is out of reach: {error}", 503) from None
            await asyncio.sleep(0.1)


def _pack(record: object) -> bytes:
    return zstandard.compress(b"".join(iter_json_chunks(record)), 1)
