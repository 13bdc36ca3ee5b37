"""The controller's side of trainers: for each model, its store, its conductor, its transactions and its adapters."""

import asyncio
import contextlib
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from shoal.actors.adapters.library import Library
from shoal.actors.controller.board import Board
from shoal.actors.controller.conductor import Conductor
from shoal.actors.controller.inspection import Inspector
from shoal.actors.controller.keeper import Keeper
from shoal.actors.controller.registry import Registry
from shoal.actors.controller.store import ADAPTERS, WEIGHTS
from shoal.actors.controller.transactions import Transactions
from shoal.actors.saving import StateFolder
from shoal.actors.weights.archive import Archive
from shoal.api.errors import quoted
from shoal.configs.errors import RefusedError, StartupError, raised_as, storing
from shoal.configs.settings import ModelSettings

_NAMED = 8  # of the adapters that were lost


@dataclass(frozen=True)
class Desk:
    key: str  # the name of its folders
    conductor: Conductor
    transactions: Transactions
    inspector: Inspector
    registry: Registry

    def board(self, name: str) -> Board[Any]:
        """Such as "conductor.replicas"."""
        board: Board[Any] = operator.attrgetter(name)(self)
        return board

    async def call(self, verb: str, *arguments: object) -> Any:
        """Such as "conductor.flush"."""
        part, _, method = verb.partition(".")
        work = getattr(getattr(self, part), method)
        hearing = self.transactions.hearing() if part == "transactions" else contextlib.nullcontext()
        # The readers of checkpoints and adapters raise StartupError, here for what the caller has sent.
        with hearing, raised_as(RefusedError, only=StartupError), storing("the fleet's store failed"):
            return await work(*arguments)

    def losses(self) -> list[str]:
        """Returns what the store has lost of this model, and what follows from that, a line for each."""
        archive = self.conductor.archive
        saved = archive.saved
        lines = []
        if archive.lost:
            lines.append(
                f"the store has lost version {saved.current.label} of the weights. Running replicas go on with it, "
                "but no other can start until whole weights are pushed"
            )
        if saved.previous and saved.previous.manifest and not archive.usable(saved.previous):
            lines.append(f"the store has lost version {saved.previous.label} of the weights, so there is no rollback")
        if names := self.registry.library.lost():
            shown = ", ".join(map(quoted, names[:_NAMED])) + (" and others" if names[_NAMED:] else "")
            lines.append(
                f"the store has lost the adapters {shown}. A replica serves only those that it holds; load them again"
            )
        return lines


class Desks(dict[str, Desk]):
    """By model. One that has been taken out keeps its desk while its replicas and gateways are draining."""

    def __init__(self, owner: str, host: str, durable: bool, say: Callable[[str], None]) -> None:
        self._owner, self._host, self._durable, self._say = owner, host, durable, say
        self._opening = asyncio.Lock()

    async def open(self, settings: ModelSettings, key: str, keeper: Keeper, home: StateFolder, resume: bool) -> Desk:
        """Returns a model's desk, over the folders of that key. `resume` is for a controller that has restarted."""
        name = settings.name
        async with self._opening:
            if name in self and self[name].key == key:
                return self[name]
            if holder := next((other for other, desk in self.items() if desk.key == key), None):
                raise RefusedError(
                    f"{name} would take the saved state of {holder}, which still runs; to rename a model, stop the "
                    "fleet first, or take it out and add it again once its replicas have gone"
                )
            archive = Archive(home.path / WEIGHTS / key, self._owner, self._durable, home, resume)
            library = Library(home.path / ADAPTERS / key, self._owner, self._durable, home, resume)
            conductor = Conductor(settings, keeper, archive, await archive.listen(self._host))
            transactions = Transactions(conductor, lambda text: self._say(f"{name}: {text}"))

            def is_taken(adapter: str) -> bool:
                others = (self[model] for model in keeper.state.models if model != name and model in self)
                return adapter in keeper.state.models or any(adapter in d.registry.entries for d in others)

            store = await library.listen(self._host)
            registry = Registry(conductor, library, store, lambda: keeper.members, is_taken)
            self.shut(name)
            self[name] = Desk(key, conductor, transactions, Inspector(conductor), registry)
            return self[name]

    def of(self, name: str) -> Desk:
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

    def shut(self, name: str) -> None:
        """Closes a model's desk, if it has one. Its files stay."""
        if desk := self.pop(name, None):
            desk.transactions.shut()
            desk.conductor.archive.shut()
            desk.registry.library.shut()
