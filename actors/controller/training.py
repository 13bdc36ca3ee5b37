"""The controller's side of trainers: for each model, its store, its conductor, its transactions and its adapters."""

import asyncio
import operator
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.actors.adapters.library import Library
from shoal.actors.controller.board import Board
from shoal.actors.controller.conductor import Conductor
from shoal.actors.controller.desire import tag
from shoal.actors.controller.inspection import Inspector
from shoal.actors.controller.keeper import Keeper
from shoal.actors.controller.registry import Registry
from shoal.actors.controller.transactions import Transactions
from shoal.actors.weights.archive import Archive
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings


@dataclass(frozen=True)
class Desk:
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
        if part != "transactions":
            return await work(*arguments)
        with self.transactions.hearing():
            return await work(*arguments)


class Desks(dict[str, Desk]):
    """By model. One that has been taken out keeps its desk, for the replicas that are still draining."""

    def __init__(self, owner: str, host: str, durable: bool, say: Callable[[str], None]) -> None:
        self._owner, self._host, self._durable, self._say = owner, host, durable, say
        self._opening = asyncio.Lock()

    async def open(self, settings: ModelSettings, keeper: Keeper, state_folder: Path) -> Desk:
        name = settings.name
        folder = state_folder / "weights" / tag(name, settings.model, settings.revision)
        async with self._opening:
            if name not in self or self[name].conductor.archive.folder != folder:
                archive = Archive(folder, self._owner, self._durable)
                conductor = Conductor(settings, keeper, archive, await archive.listen(self._host))
                transactions = Transactions(conductor, lambda text: self._say(f"{name}: {text}"))
                library = Library(state_folder / "adapters" / folder.name, self._owner, self._durable)

                def is_taken(adapter: str) -> bool:
                    others = (self[model] for model in keeper.state.models if model != name and model in self)
                    return adapter in keeper.state.models or any(adapter in d.registry.entries for d in others)

                store = await library.listen(self._host)
                registry = Registry(conductor, library, store, lambda: keeper.members, is_taken)
                self[name] = Desk(conductor, transactions, Inspector(conductor), registry)
        return self[name]

    def of(self, name: str) -> Desk:
        if name not in self:
            raise StartupError(f"{name} is not in the fleet")
        return self[name]

    def remove_unless_durable(self) -> None:
        for desk in () if self._durable else self.values():
            for folder in (desk.conductor.archive.folder, desk.registry.library.folder):
                shutil.rmtree(folder, ignore_errors=True)
