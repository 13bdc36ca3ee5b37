"""Carries out a trainer's calls to one model: takes its buckets into the store, and commits or drops each update."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator

from shoal.actors.policies.weight_placement import StagingPlan
from shoal.actors.protocol.control import HEARTBEAT_SECONDS, TrainerReply
from shoal.actors.storage.files import UploadedFile
from shoal.actors.weights.coordinator import WeightCoordinator
from shoal.actors.weights.groups import GroupEnd, TrainerGroups
from shoal.actors.weights.nodes.staging_area import StagingArea
from shoal.actors.weights.staging import staging_budget_bytes
from shoal.actors.weights.updates import PendingWeightUpdate, WeightUpdateTracker
from shoal.api.errors import quote_for_error
from shoal.api.protocol.training import (
    BeginUpdateBody,
    FleetPauseMode,
    InFlight,
    InitUpdateGroupBody,
    UpdateFromDiskBody,
    UpdateFromDistributedBody,
    UpdateFromNodeBody,
    UpdateOptions,
)
from shoal.configs.errors import FleetError, RefusedError, ShoalError
from shoal.engine.background_tasks import BackgroundTasks
from shoal.models.config import resolve_dtype

_DELIVERY_SECONDS = 120  # how long a finished upload is kept for its `stage_upload` call


class WeightTransactions:
    """The trainer's calls that `ControllerClient` lists. A refusal is a RefusedError, and a failure a FleetError."""

    def __init__(self, coordinator: WeightCoordinator, emit_event: Callable[[str], None]) -> None:
        self._coordinator = coordinator
        self._weight_store = coordinator.weight_store
        self._emit_event = emit_event
        self._updates = WeightUpdateTracker(
            paused=bool(self._weight_store.state.paused),
            unfinished_label=self._weight_store.state.unfinished_label,
            dropped=self._on_dropped,
        )
        self._groups = TrainerGroups(coordinator.settings.name, self._on_group_closed)
        self._deliveries: dict[str, asyncio.Future[UploadedFile | ShoalError]] = {}
        self._pause_lock = asyncio.Lock()
        self._last_call_time = time.monotonic()
        self._num_active_calls = 0
        self._tasks = BackgroundTasks()

    @contextlib.contextmanager
    def renewing_lease(self) -> Iterator[None]:
        """Wraps each call of a trainer. Its lease cannot expire during the call, and starts anew after it.

        The lease is the time for which a trainer may stay silent before `check_lease` gives it up for dead.
        """
        self._num_active_calls += 1
        try:
            yield
        finally:
            self._last_call_time = time.monotonic()
            self._num_active_calls -= 1
            self._save_unfinished_label()

    def close(self) -> None:
        """Ends the trainers' groups."""
        for name in self._groups.names():
            self._groups.close(name, GroupEnd.DESTROYED)

    def check_lease(self, now: float) -> None:
        """Drops the open update and ends the pause if the trainer has been silent for --pause-timeout."""
        seconds = self._coordinator.settings.pause_timeout
        if not self._num_active_calls and now - self._last_call_time > seconds:
            self._abandon(f"its trainer was silent for {seconds:g} s")

    # The calls

    async def begin(self, body: BeginUpdateBody) -> TrainerReply:
        """Opens an update, and returns its id with what a trainer must know of the model.

        In the reply, "base" is the name of the current version's manifest, or None if the store has no copy of that
        version. The client sends deltas only if "base" is the same as in the reply to its last commit. "tied" says
        whether the embedding and the LM head are one tensor, and "groups" lists the open broadcast groups.
        If the trainer asks, "direct" says to which node it should send each tensor.
        """
        model_config = await self._coordinator.import_checkpoint()
        update = self._updates.begin(body, body.exclusive)
        direct = None
        if body.direct:
            with self._dropping_on_error(update):
                direct = await (await self._staging(update)).accept_uploads()
        return {
            "message": "The update has begun.",
            "transaction": update.id,
            "direct": direct,
            "base": self._weight_store.state.current.manifest,
            "dtype": resolve_dtype(self._coordinator.settings, model_config.spec),
            "tied": model_config.spec.has_tied_embeddings,
            "groups": self._groups.names(),
        }

    async def end(self, options: UpdateOptions) -> TrainerReply:
        """Commits the update that the options name, or else the open one."""
        return await self._commit_update(self._updates.end(options))

    async def cancel(self, options: UpdateOptions) -> TrainerReply:
        """Drops the update that the options name."""
        if not options.transaction:
            raise RefusedError("give the transaction, as /begin_weight_update gave it")
        update = self._updates.end(options)
        self._updates.drop(update, "it was cancelled")
        self._updates.finish(update)
        return {"message": "Nothing of the update is left."}

    async def stage_upload(self, options: UpdateOptions, gateway_id: str, ticket: str) -> TrainerReply:
        """Waits for a bucket that a gateway has begun to receive, and stages it. No commit overtakes it meanwhile."""
        delivery = self._deliveries.setdefault(ticket, asyncio.Future())
        async with self._receiving_bucket(options, None) as (update, reply):
            try:
                while not (await asyncio.wait([delivery], timeout=HEARTBEAT_SECONDS))[0]:
                    if gateway_id not in self._coordinator.gateway_ids():
                        raise FleetError("the gateway that was taking a bucket was lost")
            finally:
                self._deliveries.pop(ticket, None)
            upload = delivery.result()
            if isinstance(upload, ShoalError):
                raise upload
            await self._add_upload(update, upload, "the body")
        return reply

    async def update_from_node(self, body: UpdateFromNodeBody) -> TrainerReply:
        """Stages a bucket that the trainer has sent straight to a node."""
        async with self._receiving_bucket(body, None) as (update, reply):
            await (await self._staging(update)).add_received(body.node, body.name)
        return reply

    async def deliver_upload(self, ticket: str, upload: UploadedFile | ShoalError) -> None:
        """Hands `stage_upload` its bucket, or the reason why there is none."""
        # The `stage_upload` call has either not arrived yet or given up. In case it has given up, the entry expires.
        if ticket not in self._deliveries:
            asyncio.get_running_loop().call_later(_DELIVERY_SECONDS, self._deliveries.pop, ticket, None)
        self._deliveries.setdefault(ticket, asyncio.Future()).set_result(upload)

    async def reject_bucket(self, options: UpdateOptions, reason: str) -> None:
        """Drops the update of a bucket whose call could not be understood, so that it cannot commit without it."""
        self._updates.drop(self._updates.assign_bucket(options, None), reason)

    async def update_from_broadcast(self, body: UpdateFromDistributedBody) -> TrainerReply:
        """Receives a call's buckets from a trainer's group, and stages them."""
        async with self._receiving_bucket(body, body.group_name) as (update, reply):
            budget = staging_budget_bytes(await self._coordinator.import_checkpoint())
            async with self._groups.receive(body, self._coordinator.store_location, budget) as uploads:
                async for upload in uploads:
                    await self._add_upload(update, upload, "the broadcast")
        return reply

    async def update_from_disk(self, body: UpdateFromDiskBody, allowed_folders: tuple[str, ...]) -> TrainerReply:
        """Stages and commits the weights in a folder, which must lie under an allowed one."""
        coordinator = self._coordinator
        async with coordinator.open_staging(StagingPlan()) as staging:
            await self._weight_store.add_folder(
                staging,
                await coordinator.import_checkpoint(),
                body.model_path,
                allowed_folders,
                coordinator.publish_replica_target,
            )
            return await self._commit(staging, body.weight_version, body.in_flight)

    async def roll_back(self, options: UpdateOptions) -> TrainerReply:
        """Commits the previous weights."""
        return await self._commit(None, options.weight_version, options.in_flight)

    async def open_group(self, body: InitUpdateGroupBody) -> TrainerReply:
        """Joins a trainer's process group, and meanwhile imports the checkpoint into the store."""
        await asyncio.gather(
            self._groups.open(body, self._coordinator.serving_heartbeats()), self._coordinator.import_checkpoint()
        )
        self._updates.on_group_created()
        return {"message": "The fleet has joined the group."}

    async def close_group(self, name: str) -> TrainerReply:
        """Leaves a trainer's process group."""
        if not self._groups.close(name, GroupEnd.DESTROYED):
            raise RefusedError(f"there is no group {quote_for_error(name)}")
        return {"message": "The fleet has left the group."}

    async def pause(self, mode: FleetPauseMode) -> TrainerReply:
        """Saves the pause, and returns once every gateway and replica has applied it."""
        async with self._pause_lock:
            self._weight_store.save(paused=mode)
            self._updates.pause()
            await self._coordinator.apply_pause_state()
        return {"message": "Generation is paused."}

    async def resume(self) -> TrainerReply:
        """Ends the pause. If buckets came during it, it first commits them."""
        async with self._pause_lock:
            if update := self._updates.awaiting_resume():
                return await self._resume_with_update(update)
            self._weight_store.save(paused=None)
            self._updates.resume()
            await self._coordinator.apply_pause_state()
            message = "Generation goes on."
            if self._updates.current and self._updates.current.num_buckets:
                message += " An update waits for /end_weight_update."
            return {"message": message}

    async def _resume_with_update(self, update: PendingWeightUpdate) -> TrainerReply:
        """Commits the buckets that came during a pause, and ends the pause.

        The model stays paused only if the update had not been dropped before, and its commit raises FleetError.
        """
        was_intact = not update.drop_reason
        self._updates.resume()
        try:
            return await self._commit_update(update)
        except FleetError as error:
            if was_intact and self._weight_store.state.paused:
                self._updates.undo_resume(update, error)
            raise
        finally:
            await self._resume_unless_pause_requested()

    # An update's life

    @contextlib.asynccontextmanager
    async def _receiving_bucket(
        self, options: UpdateOptions, group: str | None
    ) -> AsyncIterator[tuple[PendingWeightUpdate, TrainerReply]]:
        """Yields the update that a bucket belongs to, and the reply for the trainer.

        An error in the block drops the update. A bucket outside any update is committed when the block ends.
        """
        update = self._updates.assign_bucket(options, group)
        reply = {"message": "The tensors are staged."}
        # A bucket that belongs to no open update is a whole update by itself.
        commits_alone = update is not self._updates.current
        with self._dropping_on_error(update):
            self._save_unfinished_label()
            yield update, reply
        if commits_alone:
            reply |= await self._commit_update(update)
        else:
            self._coordinator.publish_replica_target()

    @contextlib.contextmanager
    def _dropping_on_error(self, update: PendingWeightUpdate) -> Iterator[None]:
        """Holds back an update's commit during the block, and drops the update if the block raises."""
        update.num_arriving_buckets += 1
        try:
            yield
        except Exception as error:
            self._updates.drop(update, str(error), type(error) if isinstance(error, FleetError) else RefusedError)
            raise
        finally:
            update.num_arriving_buckets -= 1
            self._release_if_dropped(update)

    async def _add_upload(self, update: PendingWeightUpdate, upload: UploadedFile, origin: str) -> None:
        staging = await self._staging(update, upload.address.host)
        await staging.add_upload(upload, origin)

    async def _staging(self, update: PendingWeightUpdate, source_host: str | None = None) -> StagingArea:
        """Returns an update's staging area, which the first call opens near its bucket. Raises if it was dropped."""
        async with update.lock:
            try:
                update.raise_if_dropped()
            except ShoalError as error:
                raise type(error)(f"{error}; to start anew, call /begin_weight_update") from None
            if not update.staging:
                plan = await self._coordinator.plan_staging(source_host)
                update.staging = await update.exit_stack.enter_async_context(self._coordinator.open_staging(plan))
            return update.staging

    async def _commit_update(self, update: PendingWeightUpdate) -> TrainerReply:
        """Waits for an update's last buckets and commits it, or raises the reason why it was dropped."""
        if update.is_committing:
            raise RefusedError("another call is committing the update")
        update.is_committing = True
        try:
            while update.num_arriving_buckets:
                await asyncio.sleep(0.005)
            if update is self._updates.current:
                await asyncio.gather(*map(self._groups.close_if_dead, update.groups))
            self._updates.finish(update)
            update.raise_if_dropped()
            if not (update.staging and update.num_buckets):
                return {"message": "Nothing was staged."}
            return await self._commit(update.staging, update.label, update.in_flight)
        finally:
            await update.exit_stack.aclose()

    async def _commit(self, staging: StagingArea | None, label: str | None, in_flight: InFlight | None) -> TrainerReply:
        """Commits staged tensors, or rolls back if `staging` is None, and returns the reply for the trainer.

        The reply's "base" is the name of the manifest that is now current, which the trainer's next deltas apply to.
        """
        version = await self._coordinator.commit(staging, label, in_flight)
        self._updates.on_committed()
        self._emit_event(f"the weights are now version {version.label}")
        message = f"The fleet serves version {version.label}."
        return {"message": message, "weight_version": version.label, "base": version.manifest}

    def _save_unfinished_label(self) -> None:
        """Saves which buckets a restarted controller must refuse; see `WeightUpdateTracker.unfinished_label`."""
        self._weight_store.save_best_effort(unfinished_label=self._updates.unfinished_label)

    def _on_dropped(self, update: PendingWeightUpdate) -> None:
        if update.staging and update.num_buckets:
            self._emit_event(f"an update was dropped: {update.drop_reason}")
        self._release_if_dropped(update)

    def _release_if_dropped(self, update: PendingWeightUpdate) -> None:
        """Removes a dropped update's files, once none of its buckets is still arriving."""
        if update.drop_reason and not update.num_arriving_buckets:
            self._tasks.start(update.exit_stack.aclose())

    def _abandon(self, reason: str) -> None:
        """Gives the trainer up for dead: ends its pause and drops its update."""
        if self._updates.is_pause_requested:
            self._emit_event(f"the pause has ended: {reason}")
            self._tasks.start(self._end_pause())
        self._updates.expire(reason)

    async def _end_pause(self) -> None:
        async with self._pause_lock:
            await self._resume_unless_pause_requested()

    async def _resume_unless_pause_requested(self) -> None:
        """Resumes generation unless a pause is wanted, whether or not the disk can save that."""
        if not self._updates.is_pause_requested:
            self._weight_store.save_best_effort(paused=None, unfinished_label=self._updates.unfinished_label)
            await self._coordinator.apply_pause_state()

    def _on_group_closed(self, name: str, reason: GroupEnd) -> None:
        update = self._updates.current
        if update and name in update.groups:
            if reason is GroupEnd.LOST:
                self._abandon(f"its group {quote_for_error(name)} {reason}")
            else:
                self._updates.drop(update, f"its group {quote_for_error(name)} {reason}")
