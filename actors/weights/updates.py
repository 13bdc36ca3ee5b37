"""Decides which of a trainer's calls make up one update of a model's weights.

If the trainer called /begin_weight_update, its buckets are committed at /end_weight_update. Otherwise, buckets that
come during a pause are committed when the pause ends, and any other bucket is committed by itself.

To drop an update is to give it up without committing it. SGLang's calls carry no transaction id, so a dropped update is
remembered until its trainer ends it or starts anew. Its remaining buckets are thus refused, where they would otherwise
be committed without the earlier ones.
"""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from shoal.actors.weights.nodes.staging_area import StagingArea
from shoal.api.protocol.training import InFlight, UpdateOptions
from shoal.configs.errors import FleetError, RefusedError, ShoalError

SUPERSEDED_REASON = "another has taken its place"

_MAX_DROPPED_UPDATES = 16
_UNLABELLED_ONLY = ""  # as an update's label: no bucket with a label may join it
_ANY_LABEL = ""  # as the saved `unfinished_label`: buckets are refused whatever their label


@dataclass(eq=False)
class PendingWeightUpdate:
    """One update, from its first call until it is committed or its drop has been reported."""

    # Whether /begin_weight_update opened it, rather than its first bucket.
    begun: bool = False
    exclusive: bool = False  # only calls that give its id belong to it
    # The `weight_version` that the trainer gave, or None while a bucket of any label may still join. It becomes
    # `_UNLABELLED_ONLY` if none was given before a pause. Without a label, the commit picks the next number.
    label: str | None = None
    in_flight: InFlight | None = None
    # The names of the broadcast groups over which its buckets have come.
    groups: set[str] = field(default_factory=set)
    # A running total of the buckets that were assigned to it, including those still arriving.
    num_buckets: int = 0
    drop_reason: str | None = None
    error_type: type[ShoalError] = RefusedError  # what a drop raises: the trainer's fault, or the fleet's
    # If set, the end of a pause does not report the drop. It is set if the update never had a bucket, or if another
    # update has been committed since, and is cleared if a further bucket comes for it.
    suppress_error: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    # While its buckets are taken and committed:
    staging: StagingArea | None = None
    num_arriving_buckets: int = 0
    is_committing: bool = False
    exit_stack: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def apply_options(self, options: UpdateOptions) -> None:
        """Takes the label and the in-flight policy from a call that gives them."""
        self.label = options.weight_version or self.label
        self.in_flight = options.in_flight or self.in_flight

    def can_accept(self, options: UpdateOptions) -> bool:
        """Returns whether a bucket that names no transaction may belong to this update."""
        return not self.exclusive and (options.weight_version in (None, self.label) or self.label is None)

    def raise_if_dropped(self) -> None:
        if self.drop_reason:
            raise self.error_type(f"the update was dropped, and the fleet keeps its weights: {self.drop_reason}")


class WeightUpdateTracker:
    """Tracks a model's one open update, and the dropped ones whose buckets may still come."""

    def __init__(
        self, paused: bool, unfinished_label: str | None, dropped: Callable[[PendingWeightUpdate], None]
    ) -> None:
        """Creates the tracker. `dropped` is called with each update that is dropped.

        `unfinished_label` is that property as it was saved before the controller restarted. Unless it is None, it is
        remembered as a dropped update, so that the buckets which still come for it are refused.
        """
        self.current: PendingWeightUpdate | None = None
        # Whether the trainer wants a pause. The fleet's own pause, in the store's state, lasts until the update that
        # gathered during it has been committed.
        self.is_pause_requested = paused
        self._on_dropped = dropped
        self._dropped: deque[PendingWeightUpdate] = deque(maxlen=_MAX_DROPPED_UPDATES)
        if unfinished_label is not None:
            self._dropped.append(
                PendingWeightUpdate(
                    label=unfinished_label or None, drop_reason="the controller restarted", error_type=FleetError
                )
            )

    @property
    def unfinished_label(self) -> str | None:
        """The label of the open or dropped updates whose buckets may still arrive with no transaction id.

        It is saved so that a restarted controller, which has lost their earlier buckets, refuses the rest. It is
        `_ANY_LABEL` if those updates have no label or differing labels, and None if there is no such update.
        """
        updates = (self.current, *self._dropped)
        labels = {update.label or _ANY_LABEL for update in updates if update and not update.exclusive}
        if not labels:
            return None
        return labels.pop() if len(labels) == 1 else _ANY_LABEL

    def begin(self, options: UpdateOptions, exclusive: bool) -> PendingWeightUpdate:
        """Opens an update, and drops the one that was open."""
        self.drop(self.current, SUPERSEDED_REASON)
        if not exclusive:
            self._dropped.clear()
        update = PendingWeightUpdate(begun=True, exclusive=exclusive)
        self.current = update
        update.apply_options(options)
        return update

    def assign_bucket(self, options: UpdateOptions, group: str | None) -> PendingWeightUpdate:
        """Returns the update that a bucket belongs to. `group` names the bucket's broadcast group, if it has one.

        The result is the open update, or a dropped update, or a new update that this bucket makes up by itself.
        """
        if options.transaction:
            update = self._find(options.transaction) or PendingWeightUpdate(
                exclusive=True, drop_reason=SUPERSEDED_REASON
            )
        elif self.current and self.current.can_accept(options):
            update = self.current
        elif dropped := self._find_dropped_for(options, group):
            update = dropped
            update.suppress_error = False
        else:
            update = PendingWeightUpdate()
            if self.is_pause_requested:
                self.drop(self.current, SUPERSEDED_REASON)
                self.current = update
        if not update.drop_reason:
            update.apply_options(options)
            if group:
                update.groups.add(group)
            update.num_buckets += 1
        return update

    def end(self, options: UpdateOptions) -> PendingWeightUpdate:
        """Returns the update to commit, or the one whose drop must be reported."""
        if options.transaction:
            update = self._find(options.transaction)
        else:
            if self.current and not self.current.begun and any(update.begun for update in self._dropped):
                # A bucket with another label displaced the begun update during a pause, so the open update holds only
                # the later part of what the trainer sent.
                self.drop(self.current, "its buckets have different labels")
            if self.current and not self.current.exclusive:
                update = self.current
            else:
                update = next(reversed(self._dropped), None)
        if not update:
            raise RefusedError(f"no such update is open: it was never begun, or {SUPERSEDED_REASON}")
        update.apply_options(options)
        return update

    def pause(self) -> None:
        """Notes a pause, during which buckets gather in one update."""
        if (
            not self.is_pause_requested
            and self.current
            and self.current.begun
            and self.current.num_buckets
            and not self.current.label
        ):
            # If labelled buckets follow, they are taken to be from a new trainer, and replace this update.
            self.current.label = _UNLABELLED_ONLY
        self.is_pause_requested = True
        self._forget(lambda update: not update.begun)

    def awaiting_resume(self) -> PendingWeightUpdate | None:
        """Returns the update that the end of a pause would commit, or whose drop reason it would report."""
        unreported = [update for update in self._dropped if not (update.begun or update.suppress_error)]
        return self.current if self.current and not self.current.begun else next(reversed(unreported), None)

    def resume(self) -> PendingWeightUpdate | None:
        """Ends the pause, and returns what `awaiting_resume` returned."""
        update = self.awaiting_resume()
        self.is_pause_requested = False
        self._forget(lambda other: not other.begun)
        return update

    def undo_resume(self, update: PendingWeightUpdate, error: FleetError) -> None:
        """Takes back a `resume` whose commit has failed, so that the model stays paused.

        The update is remembered as dropped, and the next attempt to end the pause reports the same error.
        """
        self.is_pause_requested = True
        self.drop(update, str(error), type(error))
        self._dropped.append(update)

    def expire(self, reason: str) -> None:
        """Drops a silent trainer's update and ends its pause. It may only be slow, so its later buckets are refused."""
        if self.is_pause_requested and not (self.current or self._dropped):
            # No bucket has come yet. An empty update is dropped, so that buckets which come late are refused.
            self.current = PendingWeightUpdate(suppress_error=True)
        self.drop(self.current, reason)
        self.is_pause_requested = False

    def on_group_created(self) -> None:
        """Forgets the dropped updates, since a new group means that a trainer has started anew."""
        self._dropped.clear()

    def on_committed(self) -> None:
        """Drops the open update if it has buckets, since another update has just been committed."""
        if self.current and self.current.num_buckets:
            self.drop(self.current, "another update has committed since it began")
        for update in self._dropped:
            update.suppress_error = True

    def drop(self, update: PendingWeightUpdate | None, reason: str, kind: type[ShoalError] = RefusedError) -> None:
        """Marks an update as dropped, unless it is already. Its trainer later gets an error of that kind."""
        if update and not update.drop_reason:
            update.drop_reason = reason
            update.error_type = kind
            if update is self.current and not update.exclusive:
                self.current = None
                self._dropped.append(update)
            self._on_dropped(update)

    def finish(self, update: PendingWeightUpdate) -> None:
        """Forgets an update, so that no more buckets can belong to it."""
        if update is self.current:
            self.current = None
        self._forget(lambda other: other is update)

    def _find(self, transaction: str) -> PendingWeightUpdate | None:
        return next((update for update in (self.current, *self._dropped) if update and update.id == transaction), None)

    def _find_dropped_for(self, options: UpdateOptions, group: str | None) -> PendingWeightUpdate | None:
        """Returns the first dropped update that a bucket which names no transaction may belong to."""
        for update in self._dropped:
            if update.can_accept(options) and (group or not update.groups):
                return update
        return None

    def _forget(self, should_forget: Callable[[PendingWeightUpdate], bool]) -> None:
        self._dropped = deque((update for update in self._dropped if not should_forget(update)), _MAX_DROPPED_UPDATES)
