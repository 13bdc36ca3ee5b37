"""The actor that holds a fleet's stored responses and sessions. Gateways call it directly, not through the controller.

It runs on Ray's head, where the state folder is, and Ray restarts it. The first gateway that needs it starts it, unless
an earlier cluster left a file. So a fleet that stores nothing has no such process. It must outlive that gateway and any
restart of the controller, so it is detached, and it ends itself once the controller has ended for good. Keep this
module's imports light.
"""

import asyncio
import contextlib
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from shoal.actors import ray_internals
from shoal.actors.protocol.controller_lifetime import has_controller
from shoal.actors.protocol.remote_methods import FLEET_NAMESPACE, find_actor, kill_actor, remote_method
from shoal.actors.replica import heap
from shoal.actors.storage.conversation_store import FILE_NAME, ConversationStore
from shoal.configs.errors import FleetError

_FLEET_CHECK_SECONDS = 1  # between the actor's checks that its controller still exists
_CLOSE_TIMEOUT_SECONDS = 5
_REPAIR_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class ConversationStoreLocator:
    """All that a process needs to find, start or stop one fleet's `ConversationActor`."""

    fleet: str  # also the name of the controller's actor
    controller_id: str  # tells this fleet from a later one of the same name
    folder: Path  # on Ray's head
    is_durable: bool  # whether the file outlasts the fleet

    @property
    def path(self) -> Path:
        return self.folder / FILE_NAME

    def connect(self) -> "ConversationActor":
        """Returns the actor's handle, and starts the actor if there is none. It blocks."""
        actor_class: Any = ray.remote(ConversationActor)
        actor: ConversationActor = actor_class.options(
            name=_actor_name(self.controller_id),
            namespace=FLEET_NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            resources=ray_internals.HEAD_NODE_RESOURCES,
            runtime_env=heap.SINGLE_ARENA_RUNTIME_ENV,
            max_restarts=-1,
        ).remote(self)
        return actor

    def check_file(self) -> None:
        """Raises StartupError if the file is damaged. It blocks, and runs on the head."""
        if find_actor(_actor_name(self.controller_id)):  # it outlived a restart of the controller, and has the lock
            return
        store = ConversationStore(self.folder)
        try:
            store.check()
        finally:
            store.close(remove=False)

    def start_if_stored(self) -> None:
        """Starts the actor if there is a file, so that it holds the file open and can repair it. It blocks."""
        if self.path.exists():
            self.connect()

    async def repair(self) -> bool:
        """Has a running actor write its file again if that is missing, and returns whether it did."""
        if self.path.exists():
            return False
        with contextlib.suppress(RayError, TimeoutError):
            async with asyncio.timeout(_REPAIR_TIMEOUT_SECONDS):
                if actor := await self._find_actor():
                    return await actor.repair.remote()
        return False

    async def close(self) -> None:
        """Closes the file and ends the actor, if it is running."""
        if actor := await self._find_actor():
            with contextlib.suppress(RayError, TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                    await actor.close.remote()
            kill_actor(actor)

    async def _find_actor(self) -> "ConversationActor | None":
        actor: ConversationActor | None = await asyncio.to_thread(find_actor, _actor_name(self.controller_id))
        return actor


class ConversationActor:
    """Serves a `ConversationStore`, whose methods these are, one call at a time."""

    def __init__(self, locator: ConversationStoreLocator) -> None:
        heap.start_malloc_trim_thread()
        self._locator = locator
        self._store = ConversationStore(locator.folder)
        with contextlib.suppress(FleetError):  # the first call reports it
            self._store.open_if_stored()
        handle = ray.get_runtime_context().current_actor
        threading.Thread(target=_end_with_fleet, args=(handle, locator), name="fleet-check", daemon=True).start()

    @remote_method
    def put(self, conversation: str, records: dict[str, bytes], limit: int, exists: bool | None) -> bool:
        return self._store.put(conversation, records, limit, exists)

    @remote_method
    def get(self, conversation: str, name: str) -> bytes | None:
        return self._store.get(conversation, name)

    @remote_method
    def drop(self, conversation: str) -> bool:
        return self._store.drop(conversation)

    @remote_method
    def repair(self) -> bool:
        return self._store.repair()

    @remote_method
    def close(self) -> None:
        self._store.close(remove=not self._locator.is_durable)


def kill_conversation_actor(controller_id: str) -> None:
    """Kills the actor of a controller's fleet at once, if it is running."""
    if actor := find_actor(_actor_name(controller_id)):
        kill_actor(actor)


def _actor_name(controller_id: str) -> str:
    return f"conversations-{controller_id}"


def _end_with_fleet(actor: ConversationActor, locator: ConversationStoreLocator) -> None:
    """Waits until the controller has ended for good, as when its launcher is killed, and then ends the actor."""
    while has_controller(locator.fleet, locator.controller_id):
        time.sleep(_FLEET_CHECK_SECONDS)
    with contextlib.suppress(RayError):
        ray.get(actor.close.remote(), timeout=_CLOSE_TIMEOUT_SECONDS)
    kill_actor(actor)
