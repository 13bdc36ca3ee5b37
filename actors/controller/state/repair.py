"""Keeps the state folder in step with the controller's memory, and tells the operator what it has lost."""

import contextlib
from collections.abc import Callable, Iterable

from shoal.actors.controller.model_control import ModelControlTable
from shoal.actors.controller.reconciler import EmitEvent
from shoal.actors.storage.conversation_store import ConversationStore
from shoal.actors.storage.json_files import StateFolder
from shoal.configs.errors import FleetError


class StateFolderRepair:
    """Says each thing once, however long it lasts."""

    def __init__(self, home: StateFolder, desks: ModelControlTable, records: ConversationStore, say: EmitEvent) -> None:
        self._home = home
        self._desks = desks
        self._records = records
        self._say = say
        self._losses: set[str] = set()
        self._failing = False

    async def run(self, restorers: Iterable[Callable[[], None]]) -> None:
        """Makes one round. `restorers` write the files that are not any one model's."""
        for desk in self._desks.values():
            desk.coordinator.weight_store.scan_for_damage()
        losses = [f"{name}: {line}" for name, desk in self._desks.items() for line in desk.describe_lost_files()]
        for line in losses:
            if line not in self._losses:
                self._say(f"warning: {line}", False)
        self._losses = set(losses)

        try:
            await self._restore(restorers)
        except FleetError as error:
            if not self._failing:
                self._say(f"warning: {error}; the fleet serves on, and will save its state when it can", False)
            self._failing = True
        else:
            if self._failing:
                self._say("the fleet's state is saved again", False)
            self._failing = False

    async def _restore(self, restorers: Iterable[Callable[[], None]]) -> None:
        self._home.acquire()
        for restore in restorers:
            restore()
        for desk in self._desks.values():
            desk.coordinator.weight_store.repair_files()
            desk.registry.lora_store.repair_files()
        names = {path.name for path in self._home.rewritten_files}
        self._home.rewritten_files.clear()
        with contextlib.suppress(FleetError):  # its callers hear of that
            if await self._records.call("repair"):
                names.add(self._records.path.name)
        if names:
            records = "" if self._records.path.exists() else "; any stored responses and sessions are lost"
            self._say(
                f"warning: the state folder {self._home.path} had lost {', '.join(sorted(names))}, which the "
                f"controller has written again{records}",
                False,
            )
