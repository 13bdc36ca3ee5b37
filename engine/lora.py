"""Tracks which LoRA adapters an engine's sequences use, and which they wait for.

The replica's LoRA manager loads the adapters, and tells the tracker which slot each is in.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from shoal.engine.sequence import Sequence


class LoraSlotUsage(NamedTuple):
    """The demand for adapters in one engine, by adapter id."""

    num_users: dict[str, int]  # sequences that have been given the adapter's slot, and may have a step in flight
    waiting_since: dict[str, float]  # the Unix time at which the adapter's first waiting sequence arrived


class LoraSlotTracker:
    """Gives sequences their adapters' slots, and counts the users of each. It is thread-safe.

    `on_change` is called when a sequence begins to wait for an adapter, and when an adapter gets its first user or
    loses its last.
    """

    def __init__(self) -> None:
        self.on_change: Callable[[], object] = lambda: None
        self.slots: Mapping[str, int] = {}  # the slots that a sequence may take, by adapter id
        self._lock = threading.Lock()
        self._users = Counter[str]()
        self._waiting: dict[str, dict[Sequence, float]] = {}
        self._rejected: set[Sequence] = set()  # sequences that `reject_waiting` took, and that await their `release`

    def acquire(self, seq: Sequence) -> None:
        """Gives the sequence its adapter's slot, or records that it waits for one."""
        if adapter := seq.request.adapter:
            with self._lock:
                if adapter in self.slots:
                    self._assign_slot(seq)
                else:
                    self._waiting.setdefault(adapter, {})[seq] = time.time()
                has_changed = adapter in self._waiting or self._users[adapter] == 1
            if has_changed:
                self.on_change()

    def release(self, seq: Sequence) -> None:
        """Ends a sequence's use of its adapter, or its wait for it. It must have no step in flight."""
        if adapter := seq.request.adapter:
            with self._lock:
                if seq in self._rejected:
                    self._rejected.remove(seq)
                    was_last = False
                elif seq.inputs.lora_slot is None:
                    del self._waiting[adapter][seq]
                    was_last = not self._waiting[adapter]
                    if was_last:
                        del self._waiting[adapter]
                else:
                    self._users -= Counter([adapter])
                    was_last = adapter not in self._users
            if was_last:
                self.on_change()

    def set_slots(self, slots: Mapping[str, int]) -> LoraSlotUsage:
        """Replaces the slots that sequences may take, gives them to those that wait, and returns the demand.

        An adapter that is left out gets no new users, so its slot can be reused once it has none.
        """
        with self._lock:
            self.slots = slots
            for adapter in self._waiting.keys() & slots.keys():
                for seq in self._waiting.pop(adapter):
                    self._assign_slot(seq)
            return LoraSlotUsage(
                dict(self._users),
                {adapter: min(arrival_times.values()) for adapter, arrival_times in self._waiting.items()},
            )

    def reject_waiting(self, adapter: str) -> list[str]:
        """Ends the wait of every sequence that waits for the adapter, and returns the ids of their requests.

        The caller must abort those requests.
        """
        with self._lock:
            waiting = self._waiting.pop(adapter, {})
            self._rejected.update(waiting)
            return [seq.request.id for seq in waiting]

    def clear(self) -> None:
        """Forgets every sequence."""
        with self._lock:
            self._users = Counter()
            self._waiting = {}
            self._rejected = set()

    def _assign_slot(self, seq: Sequence) -> None:
        self._users[seq.request.adapter] += 1
        seq.inputs.lora_slot = self.slots[seq.request.adapter]
