"""Keeps the state folder in step with the controller's memory, and tells the operator what the folder has lost."""

import contextlib
from collections.abc import Callable

from shoal.actors.controller.model_control import ModelControlTable
from shoal.actors.controller.state.files import OpenStateFiles
from shoal.actors.storage.conversation_actor import ConversationStoreLocator
from shoal.configs.errors import FleetError


class StateFolderRepair:
    """Rewrites lost and outdated files. It reports each loss or failure once, however long that lasts."""

    def __init__(
        self,
        model_controls: ModelControlTable,
        conversation_store: ConversationStoreLocator,
        emit_event: Callable[[str], None],
    ) -> None:
        self._model_controls = model_controls
        self._conversation_store = conversation_store
        self._emit_event = emit_event
        self._reported_losses: set[str] = set()
        self._is_failing = False

    async def run(self, files: OpenStateFiles) -> None:
        """Makes one round of repairs."""
        self._report_lost_weights_and_adapters()
        try:
            await self._rewrite_files(files)
        except FleetError as error:
            if not self._is_failing:
                self._emit_event(f"warning: {error}; the fleet serves on, and will save its state when it can")
            self._is_failing = True
        else:
            if self._is_failing:
                self._emit_event("the fleet's state is saved again")
            self._is_failing = False

    def _report_lost_weights_and_adapters(self) -> None:
        losses = []
        for name, control in self._model_controls.items():
            control.coordinator.weight_store.scan_for_damage()
            losses += [f"{name}: {line}" for line in control.describe_lost_files()]
        for line in losses:
            if line not in self._reported_losses:
                self._emit_event(f"warning: {line}")
        self._reported_losses = set(losses)

    async def _rewrite_files(self, files: OpenStateFiles) -> None:
        state_folder = files.store.state_folder
        state_folder.acquire()
        files.identities.file.repair()
        files.store.file.repair()
        for control in self._model_controls.values():
            control.coordinator.weight_store.repair_files()
            control.registry.lora_store.repair_files()
        rewritten = {path.name for path in state_folder.rewritten_files}
        state_folder.rewritten_files.clear()

        conversations_path = self._conversation_store.path
        with contextlib.suppress(FleetError):  # the store's own callers get its errors
            if await self._conversation_store.repair():
                rewritten.add(conversations_path.name)
        if rewritten:
            caveat = "" if conversations_path.exists() else "; any stored responses and sessions are lost"
            self._emit_event(
                f"warning: the state folder {state_folder.path} had lost {', '.join(sorted(rewritten))}, which the "
                f"controller has written again{caveat}"
            )
