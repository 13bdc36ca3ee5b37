"""The parts of the controller that exist once for each model, and change its weights and adapters."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass

from shoal.actors.controller.reconciler import Reconciler
from shoal.actors.controller.state.store import ADAPTERS_FOLDER, WEIGHTS_FOLDER
from shoal.actors.lora.registry import LoraRegistry
from shoal.actors.lora.store import LoraStore
from shoal.actors.storage.json_files import StateFolder
from shoal.actors.weights.coordinator import WeightCoordinator
from shoal.actors.weights.inspection import WeightInspector
from shoal.actors.weights.nodes.copier import WeightCopier
from shoal.actors.weights.store import WeightStore
from shoal.actors.weights.transactions import WeightTransactions
from shoal.api.errors import quote_for_error
from shoal.configs.errors import RefusedError
from shoal.configs.settings import ModelSettings

_MAX_LOST_ADAPTERS_NAMED = 8


@dataclass(frozen=True)
class ModelControl:
    """One model's weight coordinator, update transactions, copier and inspector, and its adapter registry."""

    folder_key: str  # the name of the model's folders under weights/ and adapters/
    coordinator: WeightCoordinator
    transactions: WeightTransactions
    copier: WeightCopier
    inspector: WeightInspector
    registry: LoraRegistry

    def describe_lost_files(self) -> list[str]:
        """Returns what the store has lost of this model, and what follows from that, a line for each."""
        weight_store = self.coordinator.weight_store
        saved = weight_store.state
        lines = []
        if weight_store.current_damage:
            fallback = weight_store.rollback_version()
            remedy = ""
            if fallback and weight_store.is_usable(fallback):
                remedy = f", or it is rolled back to {fallback.label}"
            lines.append(
                f"the store has lost version {saved.current.label} of the weights. Running replicas go on with it, "
                f"but no other can start until whole weights are pushed{remedy}"
            )
        if saved.previous and saved.previous.manifest and not weight_store.is_usable(saved.previous):
            lines.append(f"the store has lost version {saved.previous.label} of the weights, so there is no rollback")
        if names := self.registry.lora_store.lost_adapters():
            shown = ", ".join(map(quote_for_error, names[:_MAX_LOST_ADAPTERS_NAMED]))
            if len(names) > _MAX_LOST_ADAPTERS_NAMED:
                shown += " and others"
            lines.append(
                f"the store has lost the adapters {shown}. A replica serves only those that it holds; load them again"
            )
        return lines


class ModelControlTable(dict[str, ModelControl]):
    """Each model's control, by name. A model that has left the fleet keeps it while its replicas and gateways drain."""

    def __init__(self, owner: str, host: str, durable: bool, emit_event: Callable[[str], None]) -> None:
        """`owner` is the controller's id, and `host` the address from which the stores serve their files."""
        self._owner = owner
        self._host = host
        self._durable = durable
        self._emit_event = emit_event
        self._open_lock = asyncio.Lock()

    async def open(
        self, settings: ModelSettings, folder_key: str, reconciler: Reconciler, state_folder: StateFolder, resume: bool
    ) -> ModelControl:
        """Returns a model's control, and opens it if need be. `resume` is for a controller that has restarted."""
        name = settings.name
        async with self._open_lock:
            if name in self and self[name].folder_key == folder_key:
                return self[name]
            if holder := next((other for other, control in self.items() if control.folder_key == folder_key), None):
                raise RefusedError(
                    f"{name} would take the saved state of {holder}, which still runs; to rename a model, stop the "
                    "fleet first, or take it out and add it again once its replicas have gone"
                )
            weight_store = WeightStore(
                state_folder.path / WEIGHTS_FOLDER / folder_key, self._owner, self._durable, state_folder, resume
            )
            lora_store = LoraStore(
                state_folder.path / ADAPTERS_FOLDER / folder_key, self._owner, self._durable, state_folder, resume
            )
            coordinator = WeightCoordinator(settings, reconciler, weight_store, await weight_store.listen(self._host))

            def emit_event(text: str) -> None:
                self._emit_event(f"{name}: {text}")

            transactions = WeightTransactions(coordinator, emit_event)
            copier = WeightCopier(weight_store, coordinator.publish_if_files_moved, emit_event)
            if weight_store.lost_label:
                self._emit_event(
                    f"warning: {name}: version {weight_store.lost_label} of the weights had not been saved when the "
                    f"last cluster ended, so the fleet serves version {weight_store.state.current.label}"
                )

            def is_name_taken(adapter: str) -> bool:
                others = (self[model] for model in reconciler.state.models if model != name and model in self)
                return adapter in reconciler.state.models or any(adapter in peer.registry.entries for peer in others)

            lora_location = await lora_store.listen(self._host)
            registry = LoraRegistry(coordinator, lora_store, lora_location, lambda: reconciler.replicas, is_name_taken)
            self.close(name)
            inspector = WeightInspector(coordinator)
            self[name] = ModelControl(folder_key, coordinator, transactions, copier, inspector, registry)
            return self[name]

    def require(self, name: str) -> ModelControl:
        """Returns a model's control. Raises RefusedError if there is none."""
        if name not in self:
            raise RefusedError(f"{name} is not in the fleet")
        return self[name]

    def check_names(self, models: Collection[str]) -> None:
        """Raises RefusedError if an adapter of those models has the name of a model, or of another's adapter."""
        taken = dict.fromkeys(models, "a model")
        for model in models:
            for adapter in self[model].registry.entries:
                if adapter in taken:
                    other = taken[adapter]
                    raise RefusedError(
                        f"{adapter!r} is the name of an adapter of {model}, and of {other}; unload that first"
                    )
                taken[adapter] = f"one of {model}"

    def close(self, name: str) -> None:
        """Closes a model's control, if it has one. Its files stay."""
        if control := self.pop(name, None):
            control.transactions.close()
            control.copier.close()
            control.coordinator.weight_store.close_store()
            control.registry.lora_store.close()
