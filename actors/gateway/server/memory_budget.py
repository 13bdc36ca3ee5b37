"""Limits the memory that a gateway's calls use together. Each call holds a reservation in the budget."""

import asyncio

from shoal.api.errors import ApiError

MEMORY_WAIT_SECONDS = 60  # a call that waits longer for memory gets a 429
SMALL_CALL_BYTES = 4 << 20  # the most that a small call holds


class MemoryBudget:
    """Grants memory to whichever waiting call it fits, oldest first.

    - A grant must leave as much again free, up to an eighth of the budget. So large calls cannot shut out smaller ones.
    - Small calls can always have an eighth of the budget among them.
    - A large call is granted anything while the other large ones at work hold under an eighth. So a call that needs
      more than the whole budget is served, and calls that each hold a part and wait for more cannot block each other.

    Outputs cannot wait for memory. They grow a reservation without a grant, and `should_evict` then ends the call.
    """

    def __init__(self, size: int) -> None:
        self.capacity_bytes = size
        self.used_bytes = 0
        self._headroom_bytes = size // 8
        self._used_by_small = 0
        self._large: dict[MemoryReservation, None] = {}  # oldest first
        # Each waiting reservation, with the bytes that it wants and the future that its grant completes.
        self._waiting: dict[MemoryReservation, tuple[int, asyncio.Future[None]]] = {}
        self._review_due = False

    def resize(self, reservation: "MemoryReservation", size: int) -> None:
        """Sets a reservation's size in bytes, whether or not there is room."""
        self.used_bytes += size - reservation.size_bytes
        if reservation.size_bytes <= SMALL_CALL_BYTES:
            self._used_by_small -= reservation.size_bytes
        if size > SMALL_CALL_BYTES:
            self._large[reservation] = None
        else:
            self._used_by_small += size
            self._large.pop(reservation, None)
        if size < reservation.size_bytes:
            self._review_soon()
        reservation.size_bytes = size

    async def grow(self, reservation: "MemoryReservation", size: int) -> None:
        """Waits until a reservation may have `size` bytes, and resizes it. Raises a 429 if that takes too long."""
        if self.can_grant(reservation, size):
            self.resize(reservation, size)
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting[reservation] = size, granted
        if reservation in self._large:  # others may have been waiting for it to finish
            self._review_soon()
        try:
            async with asyncio.timeout(MEMORY_WAIT_SECONDS):
                await granted
        except TimeoutError:
            raise out_of_memory_error() from None
        finally:
            self._waiting.pop(reservation, None)

    def should_evict(self, reservation: "MemoryReservation") -> bool:
        """Returns whether a call whose reservation grew without a grant must fail.

        It must if the budget is exceeded, it is a large call with over 1/32 of the budget, and an older such call is at
        work.
        """
        threshold = self.capacity_bytes // 32
        if self.used_bytes <= self.capacity_bytes or reservation.size_bytes <= max(SMALL_CALL_BYTES, threshold):
            return False
        working = (other for other in self._large if other is reservation or other not in self._waiting)
        oldest = next(other for other in working if other.size_bytes > threshold)
        return oldest is not reservation

    def _review_soon(self) -> None:
        """Schedules one review of the waiting calls, however many reservations shrink before it runs."""
        if self._waiting and not self._review_due:
            self._review_due = True
            asyncio.get_running_loop().call_soon(self._review)

    def _review(self) -> None:
        """Grants memory to every waiting call that now fits, oldest first."""
        self._review_due = False
        for reservation, (size, granted) in list(self._waiting.items()):
            if not granted.done() and self.can_grant(reservation, size):
                self.resize(reservation, size)
                del self._waiting[reservation]
                granted.set_result(None)

    def can_grant(self, reservation: "MemoryReservation", size: int) -> bool:
        """Returns whether the class's rules let a reservation grow to `size` bytes now."""
        extra_bytes = size - reservation.size_bytes
        if extra_bytes <= 0 or self.used_bytes + extra_bytes + min(size, self._headroom_bytes) <= self.capacity_bytes:
            return True
        if size <= SMALL_CALL_BYTES:
            other_small_bytes = self._used_by_small - reservation.size_bytes
            return not other_small_bytes or other_small_bytes + size <= self._headroom_bytes
        working = sum(
            other.size_bytes for other in self._large if other is not reservation and other not in self._waiting
        )
        return working < self._headroom_bytes


class MemoryReservation:
    """The bytes that one call holds in a budget."""

    __slots__ = ("budget", "size_bytes")

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self.size_bytes = 0

    async def grow_to(self, size: int) -> None:
        """Waits until the budget grants `size` bytes in all. Raises a 429 if that takes too long."""
        await self.budget.grow(self, size)

    def resize(self, size: int) -> None:
        """Sets the size in bytes at once, whether or not there is room."""
        self.budget.resize(self, size)


def out_of_memory_error() -> ApiError:
    """Returns the 429 for a call that could not get memory."""
    message = "the gateway's memory is taken by other calls; try again shortly, or raise --gateway-memory-bytes"
    return ApiError(message, 429, code="gateway_memory")
