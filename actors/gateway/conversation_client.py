"""A gateway's client of the conversation store, which keeps responses and sessions. Each tenant sees only its own."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import zstandard
from ray.exceptions import RayError, RayTaskError

from shoal.actors.gateway.accounts import TenantAccount
from shoal.actors.gateway.fleet import FleetView, to_route_error
from shoal.actors.gateway.server.memory_budget import MemoryReservation
from shoal.actors.storage.conversation_actor import ConversationActor
from shoal.api.errors import ApiError
from shoal.api.serialization import json_reader
from shoal.api.serialization.json_writer import iter_json_chunks

_TIMEOUT_SECONDS = 30  # long enough for the store's actor to start or restart
_RETRY_SECONDS = 0.1
_MEMORY_PER_JSON_BYTE = 8  # bytes that a decoded record takes, for each byte of its JSON

T = TypeVar("T")


class ConversationClient:
    """Stores records as compressed JSON in the `ConversationActor`, which it starts on first use."""

    def __init__(self, fleet: FleetView, limit_bytes: int) -> None:
        self._fleet = fleet
        self._limit_bytes = limit_bytes
        self._actor: ConversationActor | None = None
        self._connect_lock = asyncio.Lock()

    @staticmethod
    def conversation_key(account: TenantAccount, kind: str, name: str) -> str:
        """Returns the store's key for a tenant's response or session."""
        digest = hashlib.sha256(f"{kind}:{name}".encode()).hexdigest()
        return f"{account.name}:{digest}"

    async def put(self, conversation: str, records: dict[str, object], exists: bool | None = None) -> bool:
        """Stores records by name, and returns whether it did. The conditions are those of `ConversationStore.put`."""
        packed = await asyncio.to_thread(lambda: {name: _pack(record) for name, record in records.items()})
        return await self._call(lambda actor: actor.put.remote(conversation, packed, self._limit_bytes, exists))

    async def get(self, conversation: str, name: str = "", reservation: MemoryReservation | None = None) -> Any:
        """Returns a record, or None. The memory to decode it is first added to the reservation, if there is one."""
        data = await self._call(lambda actor: actor.get.remote(conversation, name))
        if not data:
            return None
        if reservation:
            decoded_bytes = _MEMORY_PER_JSON_BYTE * zstandard.frame_content_size(data)
            await reservation.grow_to(reservation.size_bytes + decoded_bytes)
        return await asyncio.to_thread(lambda: json_reader.decode(zstandard.decompress(data)))

    async def delete(self, conversation: str) -> bool:
        """Deletes all of a conversation's records, and returns whether there were any."""
        return await self._call(lambda actor: actor.drop.remote(conversation))

    async def _call(self, submit: Callable[[ConversationActor], Awaitable[T]]) -> T:
        """Makes a call to the actor, and repeats it while the actor is restarting. Raises ApiError."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            try:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    return await submit(await self._connect())
            except RayTaskError as error:
                raise to_route_error(error) from None
            except (RayError, TimeoutError):
                self._actor = None  # it may have been killed for good, and must then be started anew
                if time.monotonic() > deadline:
                    raise ApiError("the store of responses and sessions is out of reach", 503) from None
            await asyncio.sleep(_RETRY_SECONDS)

    async def _connect(self) -> ConversationActor:
        async with self._connect_lock:
            if self._actor is None:
                locator = self._fleet.conversation_store
                assert locator, "the gateway has not joined its fleet"
                self._actor = await asyncio.to_thread(locator.connect)
            return self._actor


def _pack(record: object) -> bytes:
    return zstandard.compress(b"".join(iter_json_chunks(record)), 1)
