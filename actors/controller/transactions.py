"""Which calls make up one update of a model's weights, when it commits, and when it is dropped.

A bucket commits at `end` if an update was begun, else at `proceed` if the model is paused, else by itself. An
update that has been dropped stays open, and refuses the rest of its buckets, which would otherwise commit alone.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any

from shoal.actors.controller.conductor import Conductor
from shoal.actors.weights.depot import Upload
from shoal.actors.weights.groups import Groups
from shoal.actors.weights.staging import Staging, staging_budget
from shoal.api.errors import quoted
from shoal.api.training import BeginBody, BroadcastBody, DiskBody, GroupBody, InFlight, PauseMode, Terms
from shoal.configs.engine import StartupError
from shoal.models.card import held_dtype

Answer = dict[str, Any]


@dataclass(eq=False)
class _Update:
    begun: bool = False
    exclusive: bool = False
    label: str | None = None
    in_flight: InFlight | None = None
    fault: str | None = None
    overtaken: bool = False  # its fault is that another has committed
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    groups: set[str] = field(default_factory=set)
    staging: Staging | None = None
    arriving: int = 0  # buckets
    ending: bool = False
    closing: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def take(self, terms: Terms) -> None:
        self.label, self.in_flight = terms.weight_version or self.label, terms.in_flight or self.in_flight

    def excludes(self, terms: Terms, group: str | None) -> bool:
        """Whether a call that names no transaction must be of another trainer, or of its next try."""
        relabelled = terms.weight_version not in (None, self.label)
        if self.fault:
            return self.exclusive or relabelled or bool(group) != bool(self.groups)
        return self.exclusive or (relabelled and self.label is not None)


class Transactions:
    """A call that is refused raises StartupError."""

    def __init__(self, conductor: Conductor, say: Callable[[str], None]) -> None:
        self._conductor, self._archive, self._say = conductor, conductor.archive, say
        self._groups = Groups(self._group_gone)
        self._open: _Update | None = None
        if (label := self._archive.saved.staging) is not None:
            self._open = _Update(label=label or None, fault="the controller restarted")
        self._gathering = bool(self._archive.saved.paused)
        self._switching = asyncio.Lock()
        self._heard, self._busy = time.monotonic(), 0
        self._tasks: set[asyncio.Task[Any]] = set()

    @contextlib.contextmanager
    def hearing(self) -> Iterator[None]:
        """Around each call of a trainer's, which renews its lease."""
        self._busy += 1
        try:
            yield
        finally:
            self._heard, self._busy = time.monotonic(), self._busy - 1

    def patrol(self, now: float) -> None:
        seconds = self._conductor.settings.pause_timeout
        if not self._busy and now - self._heard > seconds:
            self._heard = now
            self._abandon(self._open, f"its trainer was silent for {seconds:g} s")

    # The calls

    async def begin(self, body: BeginBody) -> Answer:
        card = await self._conductor.card()
        self._replace(update := _Update(begun=True, exclusive=body.exclusive))
        update.take(body)
        self._remember()
        return {
            "message": "The update has begun.",
            "transaction": update.id,
            "base": self._archive.saved.current.manifest,
            "dtype": held_dtype(self._conductor.settings, card),
            "tied": card.spec.tied,
            "groups": self._groups.names(),
        }

    async def end(self, terms: Terms) -> Answer:
        update = self._open
        if not update or ((terms.transaction or update.exclusive) and terms.transaction != update.id):
            raise StartupError("no such update is open: it was never begun, or another has taken its place")
        update.take(terms)
        return await self._close(update)

    async def cancel(self, terms: Terms) -> Answer:
        if self._open and terms.transaction in (None, self._open.id):
            self._replace(None)
        return {"message": "Nothing of the update is left."}

    async def upload(self, terms: Terms, upload: Upload | str) -> Answer:
        """In place of the upload, there may be the reason why the gateway got none."""
        async with self._bucket(terms, None) as (update, answer):
            if isinstance(upload, str):
                raise StartupError(upload)
            await self._archive.take(await self._staging(update), upload, "the body")
        return answer

    async def broadcast(self, body: BroadcastBody) -> Answer:
        async with self._bucket(body, body.group_name) as (update, answer):
            budget = staging_budget(await self._conductor.card())
            async with self._groups.receive(body, self._conductor.store, budget) as upload:
                await self._archive.take(await self._staging(update), upload, "the broadcast")
        return answer

    async def from_disk(self, body: DiskBody, allowed: tuple[str, ...]) -> Answer:
        conductor = self._conductor
        async with conductor.staging() as staging:
            await self._archive.take_folder(
                staging, await conductor.card(), body.model_path, allowed, conductor.announce
            )
            return await self._commit(staging, body.weight_version, body.in_flight)

    async def roll_back(self, terms: Terms) -> Answer:
        return await self._commit(None, terms.weight_version, terms.in_flight)

    async def open_group(self, body: GroupBody) -> Answer:
        await asyncio.gather(self._groups.open(body, self._conductor.serving()), self._conductor.card())
        if self._open and self._open.fault:
            self._replace(None)
        return {"message": "The fleet has joined the group."}

    async def close_group(self, name: str) -> Answer:
        if not self._groups.close(name, "was destroyed"):
            raise StartupError(f"there is no group {quoted(name)}")
        return {"message": "The fleet has left the group."}

    async def pause(self, mode: PauseMode) -> Answer:
        async with self._switching:
            if self._open and self._open.fault:
                self._replace(None)
            self._gathering = True
            await self._conductor.pause(mode)
        return {"message": "Generation is paused."}

    async def proceed(self) -> Answer:
        async with self._switching:
            self._gathering, update = False, self._open
            try:
                if update and update.overtaken and not update.begun:
                    self._replace(None)
                elif update and not update.begun:
                    return await self._close(update)
                return {"message": "Generation goes on."}
            finally:
                await self._conductor.pause(None)

    # An update's life

    @contextlib.asynccontextmanager
    async def _bucket(self, terms: Terms, group: str | None) -> AsyncIterator[tuple[_Update, Answer]]:
        """The answer is complete once the block has ended."""
        update, answer = self._join(terms, group), {"message": "The tensors are staged."}
        alone = update is not self._open
        update.arriving += 1
        try:
            yield update, answer
        except Exception as error:
            update.fault = update.fault or str(error)
            raise
        finally:
            update.arriving -= 1
            if update.fault:
                self._tidy(update)
        if alone:
            answer |= await self._close(update)
        else:
            self._conductor.announce()

    def _join(self, terms: Terms, group: str | None) -> _Update:
        if terms.transaction and not (self._open and self._open.id == terms.transaction):
            return _Update(fault="another has taken its place")
        if self._open and not terms.transaction and self._open.excludes(terms, group):
            self._replace(None)
        if self._gathering and not self._open:
            self._replace(_Update())
        update = self._open or _Update()
        update.take(terms)
        update.groups |= {group} if group else set()
        self._remember()
        return update

    async def _staging(self, update: _Update) -> Staging:
        async with update.lock:
            _check(update, "; begin anew, or call /cancel_weight_update")
            update.staging = update.staging or await update.closing.enter_async_context(self._conductor.staging())
            return update.staging

    async def _close(self, update: _Update) -> Answer:
        if update.ending:
            raise StartupError("another call is committing the update")
        update.ending = True
        try:
            while update.arriving:
                await asyncio.sleep(0.005)
            await asyncio.gather(*map(self._groups.probe, update.groups if update is self._open else ()))
            if update is self._open:
                self._open = None
                self._remember()
            _check(update)
            if not update.staging:
                return {"message": "Nothing was staged."}
            return await self._commit(update.staging, update.label, update.in_flight)
        finally:
            await update.closing.aclose()

    async def _commit(self, staging: Staging | None, label: str | None, in_flight: InFlight | None) -> Answer:
        version = await self._conductor.commit(staging, label, in_flight)
        if (other := self._open) and other.fault:
            self._replace(None)
        elif other and other.staging:
            other.overtaken = True
            self._drop(other, "another update has committed since it began")
        self._say(f"the weights are now version {version.label}")
        message = f"The fleet serves version {version.label}."
        return {"message": message, "weight_version": version.label, "base": version.manifest}

    def _replace(self, update: _Update | None) -> None:
        if self._open:
            self._drop(self._open, "another has taken its place")
        self._open = update
        self._remember()

    def _remember(self) -> None:
        self._archive.save(staging=(self._open.label or "") if self._open and not self._open.exclusive else None)

    def _drop(self, update: _Update, why: str) -> None:
        if update.staging and not update.fault:
            self._say(f"an update was dropped: {why}")
        update.fault = update.fault or why
        self._tidy(update)

    def _tidy(self, update: _Update) -> None:
        if not update.arriving:
            self._later(update.closing.aclose())

    def _abandon(self, update: _Update | None, why: str) -> None:
        """The trainer is taken for dead."""
        if update:
            self._drop(update, why)
        if self._gathering:
            self._gathering = False
            self._say(f"the pause has ended: {why}")
            self._later(self._end_pause())

    async def _end_pause(self) -> None:
        async with self._switching:
            if not self._gathering:
                await self._conductor.pause(None)

    def _group_gone(self, name: str, why: str) -> None:
        if (update := self._open) and name in update.groups:
            (self._abandon if why == "was lost" else self._drop)(update, f"its group {quoted(name)} {why}")

    def _later(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def _check(update: _Update, advice: str = "") -> None:
    if update.fault:
        raise StartupError(f"the update was dropped, and the fleet keeps its weights: {update.fault}{advice}")
