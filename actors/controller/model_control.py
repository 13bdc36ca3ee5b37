"""The controller's side of trainers: for each model, its store, its conductor, its transactions and its adapters."""

import asyncio
import contextlib
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from shoal.actors.controller.long_poll import LongPollHost
from shoal.actors.controller.reconciler import Reconciler
from shoal.actors.controller.state.store import ADAPTERS_FOLDER, WEIGHTS_FOLDER
from shoal.actors.lora.registry import LoraRegistry
from shoal.actors.lora.store import LoraStore
from shoal.actors.storage.json_files import StateFolder
from shoal.actors.weights.coordinator import WeightCoordinator
from shoal.actors.weights.inspection import WeightInspector
from shoal.actors.weights.store import WeightStore
from shoal.actors.weights.transactions import WeightTransactions
from shoal.api.errors import quote_for_error
from shoal.configs.errors import RefusedError, StartupError, reraise_as, wrap_os_errors
from shoal.configs.settings import ModelSettings

_NAMED = 8  # of the adapters that were lost


@dataclass(frozen=True)
class ModelControl:
    folder_key: str  # the name of its folders
    coordinator: WeightCoordinator
    transactions: WeightTransactions
    inspector: WeightInspector
    registry: LoraRegistry

    def long_poll_host(self, name: str) -> LongPollHost[Any]:
        """Such as "coordinator.replicas"."""
        board: LongPollHost[Any] = operator.attrgetter(name)(self)
        return board

    async def call(self, verb: str, *arguments: object) -> Any:
        """Such as "coordinator.flush_cache"."""
        part, _, method = verb.partition(".")
        work = getattr(getattr(self, part), method)
        hearing = self.transactions.renewing_lease() if part == "transactions" else contextlib.nullcontext()
        # The readers of checkpoints and adapters raise StartupError, here for what the caller has sent.
        with hearing, reraise_as(RefusedError, only=StartupError), wrap_os_errors("the fleet's store failed"):
            return await work(*arguments)

    def describe_lost_files(self) -> list[str]:
        """Returns what the store has lost of this model, and what follows from that, a line for each."""
        archive = self.coordinator.weight_store
        saved = archive.state
        lines = []
        if archive.current_damage:
            lines.append(
                f"the store has lost version {saved.current.label} of the weights. Running replicas go on with it, "
                "but no other can start until whole weights are pushed"
            )
        if saved.previous and saved.previous.manifest and not archive.is_usable(saved.previous):
            lines.append(f"the store has lost version {saved.previous.label} of the weights, so there is no rollback")
        if names := self.registry.lora_store.lost_adapters():
            shown = ", ".join(map(quote_for_error, names[:_NAMED])) + (" and others" if names[_NAMED:] else "")
            lines.append(
                f"the store has lost the adapters {shown}. A replica serves only those that it holds; load them again"
            )
        return lines


class ModelControlTable(dict[str, ModelControl]):
    """By model. One that has been taken out keeps its desk while its replicas and gateways are draining."""

    def __init__(self, owner: str, host: str, durable: bool, say: Callable[[str], None]) -> None:
        self._owner, self._host, self._durable, self._say = owner, host, durable, say
        self._opening = asyncio.Lock()

    async def open(
        self, settings: ModelSettings, key: str, keeper: Reconciler, home: StateFolder, resume: bool
    ) -> ModelControl:
        """Returns a model's desk, over the folders of that key. `resume` is for a controller that has restarted."""
        name = settings.name
        async with self._opening:
            if name in self and self[name].folder_key == key:
                return self[name]
            if holder := next((other for other, desk in self.items() if desk.folder_key == key), None):
                raise RefusedError(
                    f"{name} would take the saved state of {holder}, which still runs; to rename a model, stop the "
                    "fleet first, or take it out and add it again once its replicas have gone"
                )
            archive = WeightStore(home.path / WEIGHTS_FOLDER / key, self._owner, self._durable, home, resume)
            library = LoraStore(home.path / ADAPTERS_FOLDER / key, self._owner, self._durable, home, resume)
            conductor = WeightCoordinator(settings, keeper, archive, await archive.listen(self._host))
            transactions = WeightTransactions(conductor, lambda text: self._say(f"{name}: {text}"))

            def is_taken(adapter: str) -> bool:
                others = (self[model] for model in keeper.state.models if model != name and model in self)
                return adapter in keeper.state.models or any(adapter in d.registry.entries for d in others)

            store = await library.listen(self._host)
            registry = LoraRegistry(conductor, library, store, lambda: keeper.replicas, is_taken)
            self.close(name)
            self[name] = ModelControl(key, conductor, transactions, WeightInspector(conductor), registry)
            return self[name]

    def require(self, name: str) -> ModelControl:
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
        """Closes a model's desk, if it has one. Its files stay."""
        if desk := self.pop(name, None):
            desk.transactions.close()
            desk.coordinator.weight_store.close_store()
            desk.registry.lora_store.close()
