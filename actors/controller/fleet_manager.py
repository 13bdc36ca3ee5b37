"""Applies configs and the operator's changes to the fleet's state. Each change is saved before it takes effect."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from shoal.actors.controller import serve
from shoal.actors.controller.model_control import ModelControl, ModelControlTable
from shoal.actors.controller.publisher import RoutingTablePublisher
from shoal.actors.controller.reconciler import Reconciler
from shoal.actors.controller.resources import plan_resources
from shoal.actors.controller.state.files import ControllerFiles
from shoal.actors.controller.state.identities import StateAssignment
from shoal.actors.controller.state.repair import StateFolderRepair
from shoal.actors.controller.state.store import Cordon, FleetState
from shoal.actors.controller.target_state import TargetState, config_hash, short_hash
from shoal.actors.protocol.control import FAILURE_EVENT
from shoal.actors.storage.conversation_actor import ConversationStoreLocator
from shoal.configs.errors import FleetError, RefusedError, StartupError, reraise_as, wrap_os_errors
from shoal.configs.settings import ModelSettings, Settings, prefix_errors_with_model


class FleetManager:
    """Owns the state folder and each model's `ModelControl`, and gives the reconciler its targets."""

    def __init__(
        self,
        controller_id: str,
        state_dir: str | None,
        files: ControllerFiles,
        conversation_store: ConversationStoreLocator,
        reconciler: Reconciler,
        model_controls: ModelControlTable,
        publisher: RoutingTablePublisher,
        start_loops: Callable[[], None],
    ) -> None:
        """`start_loops` starts the control loops, unless they run already."""
        self.files = files
        self.reconciler = reconciler
        self.model_controls = model_controls
        self.publisher = publisher
        self.change_lock = asyncio.Lock()  # held for each change of the targets, and while reconciling
        self.roll_call_done = asyncio.Event()  # set once inherited replicas and gateways have had time to check in
        self._controller_id = controller_id
        self._state_dir = state_dir
        self._conversation_store = conversation_store
        self._start_loops = start_loops
        self._repair = StateFolderRepair(model_controls, conversation_store, publisher.emit_event)

    @property
    def is_configured(self) -> bool:
        """Whether this controller has taken a config, before or since its last restart."""
        return self.reconciler.state.owner == self._controller_id

    def resume(self) -> None:
        """Restores the state from before a restart. If there is none, the controller waits for a config."""
        try:
            state = self.files.open(resume=True).store.load()
        except StartupError as error:
            state = FleetState()
            self.publisher.emit_event(f"the controller has restarted without its state: {error}", FAILURE_EVENT)
        if state.owner == self._controller_id:
            self.reconciler.reset(state)
        else:
            self.files.close()

    async def apply_config(self, settings: Settings, once: bool) -> None:
        """Applies a config, as `ControllerClient.apply` describes. Raises StartupError if it cannot."""
        async with self.change_lock:
            try:
                with reraise_as(StartupError), wrap_os_errors(f"cannot keep the fleet's state in {self.files.folder}"):
                    await self._apply_config(settings, once)
            finally:
                self.close_idle_model_controls()

    async def update_model(self, model: str, values: Mapping[str, Any]) -> None:
        """Applies a change that the operator has made to one model through /admin."""
        async with self.change_lock:
            state = self.reconciler.state
            if model not in state.models:
                raise RefusedError(f"{model} has been taken out of the fleet")
            await self.open_model_controls()
            with reraise_as(RefusedError, only=StartupError):
                target = state.models[model].with_admin_changes(values)
                if not target.rank_resources:  # the change needs new replicas
                    await self.model_controls.require(model).registry.check_settings(target.settings)
                targets = await self._plan_resources(state.models | {model: target}, state.wait_for_nodes)
            self._save_and_adopt(structs.replace(state, models=targets))

    async def set_node_drained(self, node: str, drained: bool) -> None:
        """Drains a node, or lifts both its drain and its quarantine."""
        reconciler = self.reconciler
        reconciler.nodes.alive = await asyncio.to_thread(serve.list_nodes)
        aliases = reconciler.nodes.aliases_of(node)
        if not aliases:
            raise RefusedError("there is no such node; /admin/status lists their addresses and ids")
        if drained:
            cordons = reconciler.state.cordons | {node: Cordon("drained")}
        else:
            cordons = {name: cordon for name, cordon in reconciler.state.cordons.items() if name not in aliases}
        self.files.open().store.save(structs.replace(reconciler.state, cordons=cordons))
        reconciler.state.cordons.clear()  # in place, since the node tracker shares this dict
        reconciler.state.cordons.update(cordons)
        self.publisher.emit_event(f"node {node} {'is being drained' if drained else 'may take replicas again'}")

    async def wait_for_roll_call(self) -> None:
        """Waits until a restarted controller knows its replicas and gateways, so that a change leaves out none."""
        self._start_loops()
        await self.roll_call_done.wait()

    async def open_model_controls(self) -> ModelControlTable:
        """Returns every model's control. After a restart, it first opens them again."""
        state = self.reconciler.state
        for name, target in list(state.models.items()):
            if name not in self.model_controls:
                state_folder = self.files.open().store.state_folder
                folder_key = state.folder_key_of(name)
                await self.model_controls.open(target.settings, folder_key, self.reconciler, state_folder, resume=True)
        return self.model_controls

    async def get_model_control(self, model: str) -> ModelControl:
        """Returns one model's control. Raises RefusedError if the fleet has no such model."""
        controls = await self.open_model_controls()
        return controls.require(model)

    def close_idle_model_controls(self) -> None:
        """Closes the controls of the models that have left the fleet, and have nothing left on any node."""
        reconciler = self.reconciler
        for name in self.model_controls.keys() - reconciler.state.models.keys():
            is_running = reconciler.replicas.for_model(short_hash(name)) or reconciler.gateway_load.gateway_ids(name)
            if not (is_running or self.model_controls[name].coordinator.weight_store.nodes.node_ids()):
                self.model_controls.close(name)

    async def repair_state_folder(self) -> None:
        """Writes again the files that the state folder has lost, and reports those that cannot be restored."""
        await self.open_model_controls()
        await self._repair.run(self.files.open())

    async def close(self) -> None:
        """Leaves a --state-dir complete for the next cluster, and removes everything else that the fleet has stored."""
        if self.files.is_open and self.reconciler.state.owner and self._state_dir:
            for control in list(self.model_controls.values()):
                await control.copier.finish()
            await self.repair_state_folder()
        await self._conversation_store.close()
        await asyncio.to_thread(self.files.remove_temporary)

    async def _apply_config(self, settings: Settings, once: bool) -> None:
        if settings.state_dir != self._state_dir:
            raise StartupError("state-dir cannot change while the fleet runs; stop it first")
        running = bool(self.reconciler.state.owner)
        if running:
            known_state = self.reconciler.state
            await self.open_model_controls()
            if once and self._was_applied_last(settings):
                return
            await self.wait_for_roll_call()
        else:
            known_state = await self._load_earlier_state()

        identities = self.files.open().identities
        assignment = await asyncio.to_thread(identities.assign, settings.models, known_state, running)
        targets = {model.name: _target_for(model, assignment, known_state, running) for model in settings.models}
        for name, target in targets.items():
            if name not in self.reconciler.state.models:
                await self._open_new_model(target.settings, assignment.keys[name])
        targets = await self._plan_resources(targets, settings.wait_for_nodes)
        await self._commit_config(settings, targets, assignment, running)
        await asyncio.to_thread(identities.confirm, assignment)
        await asyncio.to_thread(self._conversation_store.start_if_stored)
        for text in assignment.events:
            self.publisher.emit_event(text)
        await self.repair_state_folder()

    def _was_applied_last(self, settings: Settings) -> bool:
        controls = self.model_controls
        has_same_adapters = all(
            model.name in controls and controls[model.name].registry.is_configured(model) for model in settings.models
        )
        new_hash = config_hash(settings.models, settings.wait_for_nodes)
        return has_same_adapters and self.reconciler.state.config_hash == new_hash

    async def _load_earlier_state(self) -> FleetState:
        """Returns the state that an earlier cluster left, once its files are checked. Its cordons apply at once."""
        self.files.close()  # the operator may have mended them since a config was refused
        state = self.files.open().store.load()
        await asyncio.to_thread(self._conversation_store.check_file)
        self.reconciler.reset(FleetState(cordons=state.cordons))
        return state

    async def _commit_config(
        self, settings: Settings, targets: dict[str, TargetState], assignment: StateAssignment, running: bool
    ) -> None:
        """Saves a config's adapters, model identities and targets. If one of them fails, the others are undone."""
        identities = self.files.open().identities
        async with contextlib.AsyncExitStack() as adapter_changes:
            for name, target in targets.items():
                registry = self.model_controls[name].registry
                await adapter_changes.enter_async_context(registry.apply_config(target.settings, running))
            self.model_controls.check_names(targets)
            identities.save(assignment)
            new_state = structs.replace(
                self.reconciler.state,
                owner=self._controller_id,
                config_hash=config_hash(settings.models, settings.wait_for_nodes),
                wait_for_nodes=settings.wait_for_nodes,
                models=targets,
                folder_keys=assignment.keys,
            )
            try:
                self._save_and_adopt(new_state)
            except FleetError:
                identities.undo()
                raise

    async def _open_new_model(self, model: ModelSettings, folder_key: str) -> None:
        """Opens the control of a model that joins the fleet, and checks what an earlier cluster left in its folders."""
        with prefix_errors_with_model(model.name):
            state_folder = self.files.open().store.state_folder
            control = await self.model_controls.open(model, folder_key, self.reconciler, state_folder, resume=False)
            weight_store = control.coordinator.weight_store
            await weight_store.run_in_thread(weight_store.verify_against_checkpoint, model)
            await asyncio.to_thread(control.registry.lora_store.verify_files)

    async def _plan_resources(self, targets: dict[str, TargetState], wait_for_nodes: bool) -> dict[str, TargetState]:
        """Returns the targets, with a resource plan for this cluster in each one that had none."""
        self.reconciler.nodes.alive = await asyncio.to_thread(serve.list_nodes)
        unplanned = {name: target for name, target in targets.items() if not target.rank_resources}
        planned = dict(targets)
        if not unplanned:
            return planned

        models = []
        for name, target in unplanned.items():
            model = replace(target.settings_for_planning(), served_model_name=name)
            models.append(self.model_controls[name].coordinator.weight_store.config_for_current(model))
        running_plans = [
            target.resource_plan
            for target in targets.values()
            if target.rank_resources and (target.num_replicas or target.num_prefill_replicas)
        ]
        nodes = [node.resources for node in self.reconciler.nodes.alive]
        plans = await asyncio.to_thread(plan_resources, models, running_plans, nodes, wait_for_nodes)

        for (name, target), plan in zip(unplanned.items(), plans, strict=True):
            max_model_len = plan[0].max_model_len
            if max_model_len != target.settings.max_model_len:
                if target.fallback:
                    remedy = "set kv-cache-memory-bytes"
                    raise RefusedError(f"{name}: too little memory for the context in this layout; {remedy}")
                self.publisher.emit_event(
                    f"warning: {name}: its whole context does not fit, so --max-model-len is {max_model_len}"
                )
            planned[name] = target.with_resource_plan(plan)
        return planned

    def _save_and_adopt(self, new_state: FleetState) -> None:
        """Saves a new state, and only then acts on it."""
        self.files.open().store.save(new_state)
        state = self.reconciler.state
        state.owner = new_state.owner
        state.config_hash = new_state.config_hash
        state.wait_for_nodes = new_state.wait_for_nodes
        state.folder_keys = new_state.folder_keys
        self.reconciler.set_targets(new_state.models)
        self.publisher.publish()
        self._start_loops()


def _target_for(model: ModelSettings, assignment: StateAssignment, known: FleetState, running: bool) -> TargetState:
    """Returns a model's target under a new config, with the changes that /admin made to it under any earlier name."""
    for name, target in known.models.items():
        if known.folder_key_of(name) == assignment.keys[model.name] and (name == model.name or not running):
            with prefix_errors_with_model(model.name):
                return target.with_config(model, running)
    return TargetState.from_settings(model)
