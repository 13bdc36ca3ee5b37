"""Which calls make up one update of a model's weights.

A bucket commits at the update's end if one was begun, else when the pause ends if there is one, else by itself.
SGLang's calls name no update, so one that has been dropped is remembered until its trainer ends it or starts
anew: the rest of its buckets would otherwise commit without the first.
"""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from shoal.actors.weights.staging import StagedUpdate
from shoal.api.protocol.training import InFlight, UpdateOptions
from shoal.configs.errors import FleetError, RefusedError, ShoalError

SUPERSEDED_REASON = "another has taken its place"

_REMEMBERED = 16


@dataclass(eq=False)
class PendingWeightUpdate:
    begun: bool = False
    exclusive: bool = False  # only calls that name it are its own
    label: str | None = None
    in_flight: InFlight | None = None
    groups: set[str] = field(default_factory=set)
    num_buckets: int = 0
    drop_reason: str | None = None
    error_type: type[ShoalError] = RefusedError  # which says who is to blame
    suppress_error: bool = False  # its trainer need not hear of the fault: nothing that it sent is missed
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    # While its buckets are taken and committed:
    staging: StagedUpdate | None = None
    num_arriving_buckets: int = 0
    is_committing: bool = False
    exit_stack: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def apply_options(self, terms: UpdateOptions) -> None:
        self.label, self.in_flight = terms.weight_version or self.label, terms.in_flight or self.in_flight

    def can_accept(self, terms: UpdateOptions) -> bool:
        return not self.exclusive and (terms.weight_version in (None, self.label) or self.label is None)

    def raise_if_dropped(self) -> None:
        if self.drop_reason:
            raise self.error_type(f"the update was dropped, and the fleet keeps its weights: {self.drop_reason}")


class WeightUpdateTracker:
    """One is open at a time. `dropped` is told of each as it gets its fault."""

    def __init__(self, paused: bool, unfinished: str | None, dropped: Callable[[PendingWeightUpdate], None]) -> None:
        """`unfinished` is as an earlier controller left it."""
        self.current: PendingWeightUpdate | None = None
        self.paused, self._tell = paused, dropped
        self._dropped: deque[PendingWeightUpdate] = deque(maxlen=_REMEMBERED)
        if unfinished is not None:
            self._dropped.append(
                PendingWeightUpdate(
                    label=unfinished or None, drop_reason="the controller restarted", error_type=FleetError
                )
            )

    @property
    def unfinished_label(self) -> str | None:
        """The label that a stray bucket would have, or "" for any; None if there can be none."""
        labels = {update.label or "" for update in (self.current, *self._dropped) if update and not update.exclusive}
        return None if not labels else labels.pop() if len(labels) == 1 else ""

    def begin(self, terms: UpdateOptions, exclusive: bool) -> PendingWeightUpdate:
        self.drop(self.current, SUPERSEDED_REASON)
        if not exclusive:
            self._dropped.clear()
        self.current = update = PendingWeightUpdate(begun=True, exclusive=exclusive)
        update.apply_options(terms)
        return update

    def assign_bucket(self, terms: UpdateOptions, group: str | None) -> PendingWeightUpdate:
        """The update of a bucket. Unless that is the open one, it has a fault or commits by itself."""
        if terms.transaction:
            update = self._named(terms.transaction) or PendingWeightUpdate(
                exclusive=True, drop_reason=SUPERSEDED_REASON
            )
        elif self.current and self.current.can_accept(terms):
            update = self.current
        elif stray := next((u for u in self._dropped if u.can_accept(terms) and (group or not u.groups)), None):
            update, stray.suppress_error = stray, False
        else:
            update = PendingWeightUpdate()
            if self.paused:
                self.drop(self.current, SUPERSEDED_REASON)
                self.current = update
        if not update.drop_reason:
            update.apply_options(terms)
            update.groups |= {group} if group else set()
            update.num_buckets += 1
        return update

    def end(self, terms: UpdateOptions) -> PendingWeightUpdate:
        """The one to commit, or whose fault to report."""
        if terms.transaction:
            update = self._named(terms.transaction)
        else:
            if self.current and not self.current.begun and any(update.begun for update in self._dropped):
                self.drop(self.current, "its buckets have different labels")  # it is the rest of the one that was begun
            update = (
                self.current if self.current and not self.current.exclusive else next(reversed(self._dropped), None)
            )
        if not update:
            raise RefusedError(f"no such update is open: it was never begun, or {SUPERSEDED_REASON}")
        update.apply_options(terms)
        return update

    def pause(self) -> None:
        if (
            not self.paused
            and self.current
            and self.current.begun
            and self.current.num_buckets
            and not self.current.label
        ):
            self.current.label = ""  # if labelled buckets follow, they are another trainer's, and this one is dead
        self.paused = True
        self._forget(lambda update: not update.begun)

    def awaiting_resume(self) -> PendingWeightUpdate | None:
        """Returns the update that the end of a pause would commit, or whose fault it would report."""
        faults = [update for update in self._dropped if not (update.begun or update.suppress_error)]
        return self.current if self.current and not self.current.begun else next(reversed(faults), None)

    def resume(self) -> PendingWeightUpdate | None:
        """As `end`, for the end of a pause."""
        update = self.awaiting_resume()
        self.paused = False
        self._forget(lambda other: not other.begun)
        return update

    def undo_resume(self, update: PendingWeightUpdate, error: FleetError) -> None:
        """Takes back `proceed`, whose commit has failed. The next end of the pause reports that once more."""
        self.paused = True
        self.drop(update, str(error), type(error))
        self._dropped.append(update)

    def expire(self, why: str) -> None:
        """Its trainer may only be slow, and go on as if the model were still paused."""
        if self.paused and not (self.current or self._dropped):
            self.current = PendingWeightUpdate(suppress_error=True)
        self.drop(self.current, why)
        self.paused = False

    def on_group_created(self) -> None:
        self._dropped.clear()

    def on_committed(self) -> None:
        """Another update has been."""
        if self.current and self.current.num_buckets:
            self.drop(self.current, "another update has committed since it began")
        for update in self._dropped:
            update.suppress_error = True

    def drop(self, update: PendingWeightUpdate | None, why: str, kind: type[ShoalError] = RefusedError) -> None:
        if update and not update.drop_reason:
            update.drop_reason = why
            update.error_type = kind
            if update is self.current and not update.exclusive:
                self.current = None
                self._dropped.append(update)
            self._tell(update)

    def finish(self, update: PendingWeightUpdate) -> None:
        """No more can belong to it."""
        self.current = None if update is self.current else self.current
        self._forget(lambda other: other is update)

    def _named(self, transaction: str) -> PendingWeightUpdate | None:
        return next((update for update in (self.current, *self._dropped) if update and update.id == transaction), None)

    def _forget(self, which: Callable[[PendingWeightUpdate], bool]) -> None:
        self._dropped = deque((update for update in self._dropped if not which(update)), _REMEMBERED)
