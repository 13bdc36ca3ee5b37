"""Which adapters a lane's sequences use, and which they wait for. Others bring the adapters, and say where they are."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from shoal.engine.sequence import Sequence


class LoraSlotUsage(NamedTuple):
    num_users: dict[str, int]  # sequences that have been given an adapter's slot, and may have a step under way
    waiting_since: dict[str, float]  # since when, by the clock


class LoraSlotTracker:
    """Any thread may call it. `changed` is called when an adapter is awaited, or gets or loses its only user."""

    def __init__(self) -> None:
        self.on_change: Callable[[], object] = lambda: None
        self.slots: Mapping[str, int] = {}  # those that a sequence may take
        self._lock = threading.Lock()
        self._users = Counter[str]()
        self._waiting: dict[str, dict[Sequence, float]] = {}
        self._refused: set[Sequence] = set()

    def acquire(self, seq: Sequence) -> None:
        if adapter := seq.request.adapter:
            with self._lock:
                if adapter in self.slots:
                    self._seat(seq)
                else:
                    self._waiting.setdefault(adapter, {})[seq] = time.time()
                news = adapter in self._waiting or self._users[adapter] == 1
            if news:
                self.on_change()

    def release(self, seq: Sequence) -> None:
        """For one that waits, or has no step under way."""
        if adapter := seq.request.adapter:
            with self._lock:
                if seq in self._refused:
                    self._refused.remove(seq)
                    last = False
                elif seq.lora_slot is None:
                    del self._waiting[adapter][seq]
                    last = not self._waiting[adapter] and self._waiting.pop(adapter) is not None
                else:
                    self._users -= Counter([adapter])
                    last = adapter not in self._users
            if last:
                self.on_change()

    def set_slots(self, slots: Mapping[str, int]) -> LoraSlotUsage:
        """An adapter that is left out and has no users will get none, so its slot can be changed."""
        with self._lock:
            self.slots = slots
            for adapter in self._waiting.keys() & slots.keys():
                for seq in self._waiting.pop(adapter):
                    self._seat(seq)
            return LoraSlotUsage(
                dict(self._users), {adapter: min(own.values()) for adapter, own in self._waiting.items()}
            )

    def reject_waiting(self, adapter: str) -> list[str]:
        """Gives the requests that were waiting for it, which the caller must abort."""
        with self._lock:
            self._refused.update(waiting := self._waiting.pop(adapter, {}))
            return [seq.request.id for seq in waiting]

    def clear(self) -> None:
        with self._lock:
            self._users, self._waiting, self._refused = Counter(), {}, set()

    def _seat(self, seq: Sequence) -> None:
        self._users[seq.request.adapter] += 1
        seq.lora_slot = self.slots[seq.request.adapter]
