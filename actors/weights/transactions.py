"""A trainer's calls to one model: takes its buckets into the store, and has each update committed or dropped."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from shoal.actors.protocol.control import HEARTBEAT_SECONDS
from shoal.actors.storage.files import UploadedFile
from shoal.actors.weights.coordinator import WeightCoordinator
from shoal.actors.weights.groups import TrainerGroups
from shoal.actors.weights.staging import StagedUpdate, staging_budget_bytes
from shoal.actors.weights.updates import PendingWeightUpdate, WeightUpdateTracker
from shoal.api.errors import quote_for_error
from shoal.api.protocol.training import (
    BeginUpdateBody,
    InFlight,
    InitUpdateGroupBody,
    PauseMode,
    UpdateFromDiskBody,
    UpdateFromDistributedBody,
    UpdateOptions,
)
from shoal.configs.errors import FleetError, RefusedError, ShoalError
from shoal.engine.background_tasks import BackgroundTasks
from shoal.models.config import resolve_dtype

_DELIVERY_SECONDS = 120

TransactionReply = dict[str, Any]


class WeightTransactions:
    """A call that is refused raises RefusedError, and one that fails FleetError."""

    def __init__(self, coordinator: WeightCoordinator, emit_event: Callable[[str], None]) -> None:
        self._conductor, self._archive, self._say = coordinator, coordinator.weight_store, emit_event
        self._updates = WeightUpdateTracker(
            bool(self._archive.state.paused), self._archive.state.staging, self._dropped
        )
        self._groups = TrainerGroups(self._group_gone)
        self._deliveries: dict[str, asyncio.Future[UploadedFile | ShoalError]] = {}
        self._switching = asyncio.Lock()
        self._last_call_time, self._busy = time.monotonic(), 0
        self._tasks = BackgroundTasks()

    @contextlib.contextmanager
    def renewing_lease(self) -> Iterator[None]:
        """Around each call of a trainer's, which renews its lease."""
        self._busy += 1
        try:
            yield
        finally:
            self._last_call_time, self._busy = time.monotonic(), self._busy - 1
            self._remember()

    def close(self) -> None:
        """Ends the trainers' groups."""
        for name in self._groups.names():
            self._groups.close(name, "was destroyed")

    def check_lease(self, now: float) -> None:
        seconds = self._conductor.settings.pause_timeout
        if not self._busy and now - self._last_call_time > seconds:
            self._abandon(f"its trainer was silent for {seconds:g} s")

    # The calls

    async def begin(self, body: BeginUpdateBody) -> TransactionReply:
        card = await self._conductor.load_model_config()
        return {
            "message": "The update has begun.",
            "transaction": self._updates.begin(body, body.exclusive).id,
            "base": self._archive.state.current.manifest,
            "dtype": resolve_dtype(self._conductor.settings, card),
            "tied": card.spec.has_tied_embeddings,
            "groups": self._groups.names(),
        }

    async def end(self, terms: UpdateOptions) -> TransactionReply:
        return await self._close(self._updates.end(terms))

    async def cancel(self, terms: UpdateOptions) -> TransactionReply:
        if not terms.transaction:
            raise RefusedError("give the transaction, as /begin_weight_update gave it")
        self._updates.drop(update := self._updates.end(terms), "it was cancelled")
        self._updates.finish(update)
        return {"message": "Nothing of the update is left."}

    async def begin_upload(self, terms: UpdateOptions, gateway: str, ticket: str) -> TransactionReply:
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
            await self._archive.add_upload(await self._staging(update), upload, "the body")
        return answer

    async def finish_upload(self, ticket: str, upload: UploadedFile | ShoalError) -> None:
        """The bucket, or the reason why there is none."""
        if ticket not in self._deliveries:  # the call that takes it comes in a moment, or has given up
            asyncio.get_running_loop().call_later(_DELIVERY_SECONDS, self._deliveries.pop, ticket, None)
        self._deliveries.setdefault(ticket, asyncio.Future()).set_result(upload)

    async def reject_bucket(self, terms: UpdateOptions, reason: str) -> None:
        """For a bucket whose call could not be understood. Its update must not commit without it."""
        self._updates.drop(self._updates.assign_bucket(terms, None), reason)

    async def broadcast(self, body: UpdateFromDistributedBody) -> TransactionReply:
        async with self._bucket(body, body.group_name) as (update, answer):
            budget = staging_budget_bytes(await self._conductor.load_model_config())
            async with self._groups.receive(body, self._conductor.store_location, budget) as upload:
                await self._archive.add_upload(await self._staging(update), upload, "the broadcast")
        return answer

    async def update_from_disk(self, body: UpdateFromDiskBody, allowed: tuple[str, ...]) -> TransactionReply:
        conductor = self._conductor
        async with conductor.open_staging() as staging:
            await self._archive.add_folder(
                staging, await conductor.load_model_config(), body.model_path, allowed, conductor.publish_replica_target
            )
            return await self._commit(staging, body.weight_version, body.in_flight)

    async def roll_back(self, terms: UpdateOptions) -> TransactionReply:
        return await self._commit(None, terms.weight_version, terms.in_flight)

    async def open_group(self, body: InitUpdateGroupBody) -> TransactionReply:
        await asyncio.gather(
            self._groups.open(body, self._conductor.serving_heartbeats()), self._conductor.load_model_config()
        )
        self._updates.on_group_created()
        return {"message": "The fleet has joined the group."}

    async def close_group(self, name: str) -> TransactionReply:
        if not self._groups.close(name, "was destroyed"):
            raise RefusedError(f"there is no group {quote_for_error(name)}")
        return {"message": "The fleet has left the group."}

    async def pause(self, mode: PauseMode) -> TransactionReply:
        async with self._switching:
            self._archive.save(paused=mode)
            self._updates.pause()
            await self._conductor.apply_pause_state()
        return {"message": "Generation is paused."}

    async def resume(self) -> TransactionReply:
        async with self._switching:
            if update := self._updates.awaiting_resume():
                return await self._proceed_with(update)
            self._archive.save(paused=None)
            self._updates.resume()
            await self._conductor.apply_pause_state()
            waiting = self._updates.current and self._updates.current.num_buckets
            return {"message": "Generation goes on." + " An update waits for /end_weight_update." * bool(waiting)}

    async def _proceed_with(self, update: PendingWeightUpdate) -> TransactionReply:
        """Ends the pause with its update's outcome. Only a commit that the fleet itself fails leaves it paused."""
        sound = not update.drop_reason
        self._updates.resume()
        try:
            return await self._close(update)
        except FleetError as error:
            if sound and self._archive.state.paused:
                self._updates.undo_resume(update, error)
            raise
        finally:
            await self._resume_unless_paused()

    # An update's life

    @contextlib.asynccontextmanager
    async def _bucket(
        self, terms: UpdateOptions, group: str | None
    ) -> AsyncIterator[tuple[PendingWeightUpdate, TransactionReply]]:
        """The answer is complete once the block has ended."""
        update, answer = self._updates.assign_bucket(terms, group), {"message": "The tensors are staged."}
        alone = update is not self._updates.current
        update.num_arriving_buckets += 1
        try:
            self._remember()
            yield update, answer
        except Exception as error:
            self._updates.drop(update, str(error), type(error) if isinstance(error, FleetError) else RefusedError)
            raise
        finally:
            update.num_arriving_buckets -= 1
            self._tidy(update)
        if alone:
            answer |= await self._close(update)
        else:
            self._conductor.publish_replica_target()

    async def _staging(self, update: PendingWeightUpdate) -> StagedUpdate:
        async with update.lock:
            try:
                update.raise_if_dropped()
            except ShoalError as error:
                raise type(error)(f"{error}; to start anew, call /begin_weight_update") from None
            update.staging = update.staging or await update.exit_stack.enter_async_context(
                self._conductor.open_staging()
            )
            return update.staging

    async def _close(self, update: PendingWeightUpdate) -> TransactionReply:
        if update.is_committing:
            raise RefusedError("another call is committing the update")
        update.is_committing = True
        try:
            while update.num_arriving_buckets:
                await asyncio.sleep(0.005)
            await asyncio.gather(
                *map(self._groups.close_if_dead, update.groups if update is self._updates.current else ())
            )
            self._updates.finish(update)
            update.raise_if_dropped()
            if not update.staging:
                return {"message": "Nothing was staged."}
            return await self._commit(update.staging, update.label, update.in_flight)
        finally:
            await update.exit_stack.aclose()

    async def _commit(
        self, staging: StagedUpdate | None, label: str | None, in_flight: InFlight | None
    ) -> TransactionReply:
        version = await self._conductor.commit(staging, label, in_flight)
        self._updates.on_committed()
        self._say(f"the weights are now version {version.label}")
        message = f"The fleet serves version {version.label}."
        return {"message": message, "weight_version": version.label, "base": version.manifest}

    def _remember(self) -> None:
        self._archive.save_best_effort(staging=self._updates.unfinished_label)

    def _dropped(self, update: PendingWeightUpdate) -> None:
        if update.staging:
            self._say(f"an update was dropped: {update.drop_reason}")
        self._tidy(update)

    def _tidy(self, update: PendingWeightUpdate) -> None:
        if update.drop_reason and not update.num_arriving_buckets:
            self._tasks.start(update.exit_stack.aclose())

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
            self._archive.save_best_effort(paused=None, staging=self._updates.unfinished_label)
            await self._conductor.apply_pause_state()

    def _group_gone(self, name: str, why: str) -> None:
        if (update := self._updates.current) and name in update.groups:
            if why == "was lost":
                self._abandon(f"its group {quote_for_error(name)} {why}")
            else:
                self._updates.drop(update, f"its group {quote_for_error(name)} {why}")
