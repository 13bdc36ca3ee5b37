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

from shoal.actors.weights.staging import Staging
from shoal.api.training import InFlight, Terms
from shoal.configs.errors import FleetError, RefusedError, ShoalError

DISPLACED = "another has taken its place"

_REMEMBERED = 16


@dataclass(eq=False)
class Update:
    begun: bool = False
    exclusive: bool = False  # only calls that name it are its own
    label: str | None = None
    in_flight: InFlight | None = None
    groups: set[str] = field(default_factory=set)
    buckets: int = 0
    fault: str | None = None
    fault_kind: type[ShoalError] = RefusedError  # which says who is to blame
    excused: bool = False  # its trainer need not hear of the fault: nothing that it sent is missed
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    # While its buckets are taken and committed:
    staging: Staging | None = None
    arriving: int = 0
    ending: bool = False
    closing: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def take(self, terms: Terms) -> None:
        self.label, self.in_flight = terms.weight_version or self.label, terms.in_flight or self.in_flight

    def may_own(self, terms: Terms) -> bool:
        return not self.exclusive and (terms.weight_version in (None, self.label) or self.label is None)

    def check(self) -> None:
        if self.fault:
            raise self.fault_kind(f"the update was dropped, and the fleet keeps its weights: {self.fault}")


class Updates:
    """One is open at a time. `dropped` is told of each as it gets its fault."""

    def __init__(self, paused: bool, unfinished: str | None, dropped: Callable[[Update], None]) -> None:
        """`unfinished` is as an earlier controller left it."""
        self.open: Update | None = None
        self.paused, self._tell = paused, dropped
        self._dropped: deque[Update] = deque(maxlen=_REMEMBERED)
        if unfinished is not None:
            self._dropped.append(
                Update(label=unfinished or None, fault="the controller restarted", fault_kind=FleetError)
            )

    @property
    def unfinished(self) -> str | None:
        """The label that a stray bucket would have, or "" for any; None if there can be none."""
        labels = {update.label or "" for update in (self.open, *self._dropped) if update and not update.exclusive}
        return None if not labels else labels.pop() if len(labels) == 1 else ""

    def begin(self, terms: Terms, exclusive: bool) -> Update:
        self.drop(self.open, DISPLACED)
        if not exclusive:
            self._dropped.clear()
        self.open = update = Update(begun=True, exclusive=exclusive)
        update.take(terms)
        return update

    def join(self, terms: Terms, group: str | None) -> Update:
        """The update of a bucket. Unless that is the open one, it has a fault or commits by itself."""
        if terms.transaction:
            update = self._named(terms.transaction) or Update(exclusive=True, fault=DISPLACED)
        elif self.open and self.open.may_own(terms):
            update = self.open
        elif stray := next((u for u in self._dropped if u.may_own(terms) and (group or not u.groups)), None):
            update, stray.excused = stray, False
        else:
            update = Update()
            if self.paused:
                self.drop(self.open, DISPLACED)
                self.open = update
        if not update.fault:
            update.take(terms)
            update.groups |= {group} if group else set()
            update.buckets += 1
        return update

    def end(self, terms: Terms) -> Update:
        """The one to commit, or whose fault to report."""
        if terms.transaction:
            update = self._named(terms.transaction)
        else:
            if self.open and not self.open.begun and any(update.begun for update in self._dropped):
                self.drop(self.open, "its buckets have different labels")  # it is the rest of the one that was begun
            update = self.open if self.open and not self.open.exclusive else next(reversed(self._dropped), None)
        if not update:
            raise RefusedError(f"no such update is open: it was never begun, or {DISPLACED}")
        update.take(terms)
        return update

    def pause(self) -> None:
        if not self.paused and self.open and self.open.begun and self.open.buckets and not self.open.label:
            self.open.label = ""  # if labelled buckets follow, they are another trainer's, and this one is dead
        self.paused = True
        self._forget(lambda update: not update.begun)

    def awaiting_resume(self) -> Update | None:
        """Returns the update that the end of a pause would commit, or whose fault it would report."""
        faults = [update for update in self._dropped if not (update.begun or update.excused)]
        return self.open if self.open and not self.open.begun else next(reversed(faults), None)

    def proceed(self) -> Update | None:
        """As `end`, for the end of a pause."""
        update = self.awaiting_resume()
        self.paused = False
        self._forget(lambda other: not other.begun)
        return update

    def stay_paused(self, update: Update, error: FleetError) -> None:
        """Takes back `proceed`, whose commit has failed. The next end of the pause reports that once more."""
        self.paused = True
        self.drop(update, str(error), type(error))
        self._dropped.append(update)

    def expire(self, why: str) -> None:
        """Its trainer may only be slow, and go on as if the model were still paused."""
        if self.paused and not (self.open or self._dropped):
            self.open = Update(excused=True)
        self.drop(self.open, why)
        self.paused = False

    def group_made(self) -> None:
        self._dropped.clear()

    def committed(self) -> None:
        """Another update has been."""
        if self.open and self.open.buckets:
            self.drop(self.open, "another update has committed since it began")
        for update in self._dropped:
            update.excused = True

    def drop(self, update: Update | None, why: str, kind: type[ShoalError] = RefusedError) -> None:
        if update and not update.fault:
            update.fault = why
            update.fault_kind = kind
            if update is self.open and not update.exclusive:
                self.open = None
                self._dropped.append(update)
            self._tell(update)

    def finish(self, update: Update) -> None:
        """No more can belong to it."""
        self.open = None if update is self.open else self.open
        self._forget(lambda other: other is update)

    def _named(self, transaction: str) -> Update | None:
        return next((update for update in (self.open, *self._dropped) if update and update.id == transaction), None)

    def _forget(self, which: Callable[[Update], bool]) -> None:
        self._dropped = deque((update for update in self._dropped if not which(update)), _REMEMBERED)
