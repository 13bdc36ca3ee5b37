"""Who goes next when calls wait, who is turned away, and who has used up a quota."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

STARVATION_SECONDS = 30  # seconds, after which the oldest calls get an eighth of the turns whatever their priority

T = TypeVar("T")


class FairQueueEntry(NamedTuple):
    priority: int
    arrival_index: int
    tenant: str
    weight: float
    num_sequences: int  # in choices
    arrival_time: float


class FairQueue(Generic[T]):
    """By priority; then the tenant that has had the fewest tokens for its weight; then by arrival."""

    def __init__(self) -> None:
        self._tickets: dict[T, FairQueueEntry] = {}  # oldest first
        self._lines: dict[str, list[tuple[FairQueueEntry, T]]] = {}  # by tenant, each sorted and none empty
        self._served: defaultdict[str, float] = defaultdict(float)
        self._numbers = itertools.count()
        self._turns, self._last = 0, ""

    def __iter__(self) -> Iterator[T]:
        return iter(self._tickets)

    def __len__(self) -> int:
        return len(self._tickets)

    def __contains__(self, item: T) -> bool:
        return item in self._tickets

    def add(self, item: T, priority: int, tenant: str, weight: float, num_sequences: int, now: float) -> None:
        if tenant not in self._lines:  # it saves up nothing while it asks for nothing
            level = min(self._served[other] for other in self._lines or [self._last])
            self._served[tenant] = max(self._served[tenant], level)
        self._tickets[item] = ticket = FairQueueEntry(priority, next(self._numbers), tenant, weight, num_sequences, now)
        bisect.insort(self._lines.setdefault(tenant, []), (ticket, item))

    def charge(self, tenant: str, weight: float, tokens: int) -> None:
        self._served[tenant] += tokens / weight

    def peek(self, now: float, eligible: Callable[[T], bool] = lambda item: True) -> T | None:
        if (oldest := next(filter(eligible, self._tickets), None)) is None:
            return None
        if self._turns % 8 == 7 and now - self._tickets[oldest].arrival_time > STARVATION_SECONDS:
            return oldest
        heads = filter(None, (next((own for own in line if eligible(own[1])), None) for line in self._lines.values()))
        return min(heads, key=lambda head: (head[0].priority, self._served[head[0].tenant], head[0].arrival_index))[1]

    def admit(self, item: T, tokens: int) -> None:
        ticket = self._tickets[item]
        self._turns, self._last = self._turns + 1, ticket.tenant
        self.charge(ticket.tenant, ticket.weight, tokens)
        self.remove(item)

    def remove(self, item: T) -> None:
        ticket = self._tickets.pop(item)
        line = self._lines[ticket.tenant]
        del line[bisect.bisect_left(line, ticket, key=lambda entry: entry[0])]
        if not line:
            del self._lines[ticket.tenant]

    def select_to_shed(self, num_sequences: int) -> list[T]:
        """Enough to free that many, if there are: the worst priority, then the longest line, then the newest."""
        left, victims = {tenant: len(line) for tenant, line in self._lines.items()}, []

        def dispensable(tenant: str) -> tuple[int, float, int]:
            ticket, _ = self._lines[tenant][left[tenant] - 1]
            return ticket.priority, left[tenant] / ticket.weight, ticket.arrival_index

        while num_sequences > 0 and any(left.values()):
            tenant = max(filter(left.get, left), key=dispensable)
            left[tenant] -= 1
            ticket, item = self._lines[tenant][left[tenant]]
            victims.append(item)
            num_sequences -= ticket.num_sequences
        return victims


class TokenQuota:
    """A bucket that holds a minute's tokens. A call that has begun always finishes, so it can go into debt."""

    def __init__(self, tokens_per_minute: int, now: float) -> None:
        self._size, self._level, self._at = tokens_per_minute, float(tokens_per_minute), now

    def spend(self, tokens: int, now: float) -> None:
        refilled = min(self._size, self._level + (now - self._at) * self._size / 60)
        self._level, self._at = refilled - tokens, now

    def wait_seconds(self, now: float) -> float:
        """Seconds until it is out of debt."""
        self.spend(0, now)
        return max(0.0, -self._level) * 60 / self._size
