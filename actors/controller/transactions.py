"""A trainer's calls to one model: takes its buckets into the store, and has each update committed or dropped."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from shoal.actors.controller.conductor import Conductor
from shoal.actors.controller.updates import Update, Updates
from shoal.actors.messages import HEARTBEAT_SECONDS
from shoal.actors.weights.depot import Upload
from shoal.actors.weights.groups import Groups
from shoal.actors.weights.staging import Staging, staging_budget
from shoal.api.errors import quoted
from shoal.api.training import BeginBody, BroadcastBody, DiskBody, GroupBody, InFlight, PauseMode, Terms
from shoal.configs.errors import FleetError, RefusedError, ShoalError
from shoal.engine.tasks import Tasks
from shoal.models.card import held_dtype

_DELIVERY_SECONDS = 120

Answer = dict[str, Any]


class Transactions:
    """A call that is refused raises RefusedError, and one that fails FleetError."""

    def __init__(self, conductor: Conductor, say: Callable[[str], None]) -> None:
        self._conductor, self._archive, self._say = conductor, conductor.archive, say
        self._updates = Updates(bool(self._archive.saved.paused), self._archive.saved.staging, self._dropped)
        self._groups = Groups(self._group_gone)
        self._deliveries: dict[str, asyncio.Future[Upload | ShoalError]] = {}
        self._switching = asyncio.Lock()
        self._heard, self._busy = time.monotonic(), 0
        self._tasks = Tasks()

    @contextlib.contextmanager
    def hearing(self) -> Iterator[None]:
        """Around each call of a trainer's, which renews its lease."""
        self._busy += 1
        try:
            yield
        finally:
            self._heard, self._busy = time.monotonic(), self._busy - 1
            self._remember()

    def shut(self) -> None:
        """Ends the trainers' groups."""
        for name in self._groups.names():
            self._groups.close(name, "was destroyed")

    def patrol(self, now: float) -> None:
        seconds = self._conductor.settings.pause_timeout
        if not self._busy and now - self._heard > seconds:
            self._abandon(f"its trainer was silent for {seconds:g} s")

    # The calls

    async def begin(self, body: BeginBody) -> Answer:
        card = await self._conductor.card()
        return {
            "message": "The update has begun.",
            "transaction": self._updates.begin(body, body.exclusive).id,
            "base": self._archive.saved.current.manifest,
            "dtype": held_dtype(self._conductor.settings, card),
            "tied": card.spec.tied,
            "groups": self._groups.names(),
        }

    async def end(self, terms: Terms) -> Answer:
        return await self._close(self._updates.end(terms))

    async def cancel(self, terms: Terms) -> Answer:
        if not terms.transaction:
            raise RefusedError("give the transaction, as /begin_weight_update gave it")
        self._updates.drop(update := self._updates.end(terms), "it was cancelled")
        self._updates.finish(update)
        return {"message": "Nothing of the update is left."}

    async def upload(self, terms: Terms, gateway: str, ticket: str) -> Answer:
        """From the moment that the gateway begins to take the bucket, so that no commit overtakes it."""
        delivery = self._deliveries.setdefault(ticket, asyncio.Future())
        async with self._bucket(terms, None) as (update, answer):
            try:
                while not (await asyncio.wait([delivery], timeout=HEARTBEAT_SECONDS))[0]:
                    if gateway not in self._conductor.gateway_ids():
                        raise FleetError("the gateway that was taking a bucket was lost")
            finally:
                self._deliveries.pop(ticket, None)
            if isinstance(upload := delivery.result(), ShoalError):
                raise upload
            await self._archive.take(await self._staging(update), upload, "the body")
        return answer

    async def deliver(self, ticket: str, upload: Upload | ShoalError) -> None:
        """The bucket, or the reason why there is none."""
        if ticket not in self._deliveries:  # the call that takes it comes in a moment, or has given up
            asyncio.get_running_loop().call_later(_DELIVERY_SECONDS, self._deliveries.pop, ticket, None)
        self._deliveries.setdefault(ticket, asyncio.Future()).set_result(upload)

    async def refuse(self, terms: Terms, reason: str) -> None:
        """For a bucket whose call could not be understood. Its update must not commit without it."""
        self._updates.drop(self._updates.join(terms, None), reason)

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
        self._updates.group_made()
        return {"message": "The fleet has joined the group."}

    async def close_group(self, name: str) -> Answer:
        if not self._groups.close(name, "was destroyed"):
            raise RefusedError(f"there is no group {quoted(name)}")
        return {"message": "The fleet has left the group."}

    async def pause(self, mode: PauseMode) -> Answer:
        async with self._switching:
            self._archive.save(paused=mode)
            self._updates.pause()
            await self._conductor.spread_pause()
        return {"message": "Generation is paused."}

    async def proceed(self) -> Answer:
        async with self._switching:
            if update := self._updates.awaiting_resume():
                return await self._proceed_with(update)
            self._archive.save(paused=None)
            self._updates.proceed()
            await self._conductor.spread_pause()
            waiting = self._updates.open and self._updates.open.buckets
            return {"message": "Generation goes on." + " An update waits for /end_weight_update." * bool(waiting)}

    async def _proceed_with(self, update: Update) -> Answer:
        """Ends the pause with its update's outcome. Only a commit that the fleet itself fails leaves it paused."""
        sound = not update.fault
        self._updates.proceed()
        try:
            return await self._close(update)
        except FleetError as error:
            if sound and self._archive.saved.paused:
                self._updates.stay_paused(update, error)
            raise
        finally:
            await self._resume_unless_paused()

    # An update's life

    @contextlib.asynccontextmanager
    async def _bucket(self, terms: Terms, group: str | None) -> AsyncIterator[tuple[Update, Answer]]:
        """The answer is complete once the block has ended."""
        update, answer = self._updates.join(terms, group), {"message": "The tensors are staged."}
        alone = update is not self._updates.open
        update.arriving += 1
        try:
            self._remember()
            yield update, answer
        except Exception as error:
            self._updates.drop(update, str(error), type(error) if isinstance(error, FleetError) else RefusedError)
            raise
        finally:
            update.arriving -= 1
            self._tidy(update)
        if alone:
            answer |= await self._close(update)
        else:
            self._conductor.announce()

    async def _staging(self, update: Update) -> Staging:
        async with update.lock:
            try:
                update.check()
            except ShoalError as error:
                raise type(error)(f"{error}; to start anew, call /begin_weight_update") from None
            update.staging = update.staging or await update.closing.enter_async_context(self._conductor.staging())
            return update.staging

    async def _close(self, update: Update) -> Answer:
        if update.ending:
            raise RefusedError("another call is committing the update")
        update.ending = True
        try:
            while update.arriving:
                await asyncio.sleep(0.005)
            await asyncio.gather(*map(self._groups.probe, update.groups if update is self._updates.open else ()))
            self._updates.finish(update)
            update.check()
            if not update.staging:
                return {"message": "Nothing was staged."}
            return await self._commit(update.staging, update.label, update.in_flight)
        finally:
            await update.closing.aclose()

    async def _commit(self, staging: Staging | None, label: str | None, in_flight: InFlight | None) -> Answer:
        version = await self._conductor.commit(staging, label, in_flight)
        self._updates.committed()
        self._say(f"the weights are now version {version.label}")
        message = f"The fleet serves version {version.label}."
        return {"message": message, "weight_version": version.label, "base": version.manifest}

    def _remember(self) -> None:
        self._archive.note(staging=self._updates.unfinished)

    def _dropped(self, update: Update) -> None:
        if update.staging:
            self._say(f"an update was dropped: {update.fault}")
        self._tidy(update)

    def _tidy(self, update: Update) -> None:
        if update.fault and not update.arriving:
            self._tasks.start(update.closing.aclose())

    def _abandon(self, why: str) -> None:
        """The trainer is taken for dead."""
        if self._updates.paused:
            self._say(f"the pause has ended: {why}")
            self._tasks.start(self._end_pause())
        self._updates.expire(why)

    async def _end_pause(self) -> None:
        async with self._switching:
            await self._resume_unless_paused()

    async def _resume_unless_paused(self) -> None:
        """Generation goes on whether or not the disk takes the news."""
        if not self._updates.paused:
            self._archive.note(paused=None, staging=self._updates.unfinished)
            await self._conductor.spread_pause()

    def _group_gone(self, name: str, why: str) -> None:
        if (update := self._updates.open) and name in update.groups:
            if why == "was lost":
                self._abandon(f"its group {quoted(name)} {why}")
            else:
                self._updates.drop(update, f"its group {quoted(name)} {why}")
