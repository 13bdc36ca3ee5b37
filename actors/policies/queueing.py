"""Decides which waiting stream goes next, which are shed under overload, and when a tenant has used its quota."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

# Once the oldest item has waited this long, it gets every eighth turn, whatever its priority.
STARVATION_SECONDS = 30

T = TypeVar("T")


class FairQueueEntry(NamedTuple):
    """What the queue knows about one item. Entries sort by priority, lowest number first, and then by arrival."""

    priority: int
    arrival_index: int
    tenant: str
    weight: float
    num_sequences: int
    arrival_time: float


class FairQueue(Generic[T]):
    """A weighted fair queue across tenants. It iterates over its items oldest first.

    Items leave by priority, then by which tenant has been served the fewest tokens for its weight, then by arrival.
    """

    def __init__(self) -> None:
        self._entries: dict[T, FairQueueEntry] = {}  # oldest first
        self._tenant_queues: dict[str, list[tuple[FairQueueEntry, T]]] = {}  # by tenant, each sorted and none empty
        self._served: defaultdict[str, float] = defaultdict(float)  # by tenant: tokens divided by weight
        self._arrival_indexes = itertools.count()
        self._num_admitted = 0
        self._last_tenant = ""

    def __iter__(self) -> Iterator[T]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: T) -> bool:
        return item in self._entries

    def add(self, item: T, priority: int, tenant: str, weight: float, num_sequences: int, now: float) -> None:
        """Queues an item for a tenant."""
        if tenant not in self._tenant_queues:  # an idle tenant earns no credit, so it starts level with the others
            level = min(self._served[other] for other in self._tenant_queues or [self._last_tenant])
            self._served[tenant] = max(self._served[tenant], level)
        entry = FairQueueEntry(priority, next(self._arrival_indexes), tenant, weight, num_sequences, now)
        self._entries[item] = entry
        bisect.insort(self._tenant_queues.setdefault(tenant, []), (entry, item))

    def charge(self, tenant: str, weight: float, tokens: int) -> None:
        """Counts tokens as served to a tenant, which moves its items back."""
        self._served[tenant] += tokens / weight

    def peek(self, now: float, eligible: Callable[[T], bool] = lambda item: True) -> T | None:
        """Returns the eligible item that should go next, without removing it."""
        oldest = next(filter(eligible, self._entries), None)
        if oldest is None:
            return None
        if self._num_admitted % 8 == 7 and now - self._entries[oldest].arrival_time > STARVATION_SECONDS:
            return oldest
        heads = []  # each tenant's first eligible item, after its sort key
        for tenant, tenant_queue in self._tenant_queues.items():
            for entry, item in tenant_queue:
                if eligible(item):
                    heads.append((entry.priority, self._served[tenant], entry.arrival_index, item))
                    break
        return min(heads)[-1]  # arrival indexes are unique, so items are never compared

    def admit(self, item: T, tokens: int) -> None:
        """Removes an item that has been dispatched, and charges its tenant for `tokens`."""
        entry = self._entries[item]
        self._num_admitted = self._num_admitted + 1
        self._last_tenant = entry.tenant
        self.charge(entry.tenant, entry.weight, tokens)
        self.remove(item)

    def remove(self, item: T) -> None:
        """Removes an item without charging its tenant."""
        entry = self._entries.pop(item)
        tenant_queue = self._tenant_queues[entry.tenant]
        del tenant_queue[bisect.bisect_left(tenant_queue, entry, key=lambda pair: pair[0])]
        if not tenant_queue:
            del self._tenant_queues[entry.tenant]

    def select_to_shed(self, num_sequences: int) -> list[T]:
        """Returns the items to shed in order to free `num_sequences`, or all items if those are too few.

        The worst priority goes first, then the tenant with the longest queue for its weight, then the newest item.
        """
        num_left = {tenant: len(tenant_queue) for tenant, tenant_queue in self._tenant_queues.items()}
        victims = []

        def shed_order(tenant: str) -> tuple[int, float, int]:
            entry, _ = self._tenant_queues[tenant][num_left[tenant] - 1]
            return entry.priority, num_left[tenant] / entry.weight, entry.arrival_index

        while num_sequences > 0 and any(num_left.values()):
            tenant = max(filter(num_left.get, num_left), key=shed_order)
            num_left[tenant] -= 1
            entry, item = self._tenant_queues[tenant][num_left[tenant]]
            victims.append(item)
            num_sequences -= entry.num_sequences
        return victims


class TokenQuota:
    """A token bucket that holds one minute's tokens. A started call always finishes, so it can go into debt."""

    def __init__(self, tokens_per_minute: int, now: float) -> None:
        self._capacity = tokens_per_minute
        self._level = float(tokens_per_minute)
        self._updated_at = now

    def spend(self, tokens: int, now: float) -> None:
        """Refills the bucket for the time that has passed, and then takes tokens from it."""
        refilled = min(self._capacity, self._level + (now - self._updated_at) * self._capacity / 60)
        self._level = refilled - tokens
        self._updated_at = now

    def wait_seconds(self, now: float) -> float:
        """Returns the seconds until the bucket is out of debt."""
        self.spend(0, now)
        return max(0.0, -self._level) * 60 / self._capacity
