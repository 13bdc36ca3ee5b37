"""A budget of memory, of which each call holds a share."""

import asyncio

from shoal.api.errors import ApiError

MEMORY_WAIT_SECONDS = 60  # for memory, after which a call gets 429
SMALL_CALL_BYTES = 4 << 20  # the most that a small call holds


class MemoryBudget:
    """Grants memory to whichever waiting call it fits, oldest first.

    - A grant must leave as much again free, up to an eighth of the budget. So large calls cannot shut out smaller ones.
    - Small calls can always have an eighth of the budget among them.
    - A large call is granted anything while the other large ones at work hold under an eighth. So a call that needs
      more than the whole budget is served, and calls that each hold a part and wait for more cannot block each other.
    """

    def __init__(self, size: int) -> None:
        self.capacity_bytes = size
        self.used_bytes = 0
        self._reserve = size // 8
        self._used_by_small = 0
        self._large: dict[MemoryReservation, None] = {}  # oldest first
        self._waiting: dict[
            MemoryReservation, tuple[int, asyncio.Future[None]]
        ] = {}  # each with the size that it wants
        self._review_due = False

    def resize(self, share: "MemoryReservation", size: int) -> None:
        """Records what a share holds, whether or not there is room."""
        self.used_bytes += size - share.size_bytes
        self._used_by_small += (size if size <= SMALL_CALL_BYTES else 0) - (
            share.size_bytes if share.size_bytes <= SMALL_CALL_BYTES else 0
        )
        if size > SMALL_CALL_BYTES:
            self._large[share] = None
        else:
            self._large.pop(share, None)
        if size < share.size_bytes:
            self._review_soon()
        share.size_bytes = size

    async def grow(self, share: "MemoryReservation", size: int) -> None:
        """Waits until the share may have that size. Raises ApiError if that takes too long."""
        if self.can_grant(share, size):
            self.resize(share, size)
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting[share] = size, granted
        if share in self._large:  # others may have been waiting for it to finish
            self._review_soon()
        try:
            async with asyncio.timeout(MEMORY_WAIT_SECONDS):
                await granted
        except TimeoutError:
            raise out_of_memory_error() from None
        finally:
            self._waiting.pop(share, None)

    def should_evict(self, share: "MemoryReservation") -> bool:
        """Whether a share that grew without asking has to go: it is large, memory is short, and another was first."""
        if self.used_bytes <= self.capacity_bytes or share.size_bytes <= max(
            SMALL_CALL_BYTES, self.capacity_bytes // 32
        ):
            return False
        working = (other for other in self._large if other is share or other not in self._waiting)
        return next(other for other in working if other.size_bytes > self.capacity_bytes // 32) is not share

    def _review_soon(self) -> None:
        """Looks through the waiting calls once, however many shares shrink in this turn of the loop."""
        if self._waiting and not self._review_due:
            self._review_due = True
            asyncio.get_running_loop().call_soon(self._review)

    def _review(self) -> None:
        self._review_due = False
        for share, (size, granted) in list(self._waiting.items()):
            if not granted.done() and self.can_grant(share, size):
                self.resize(share, size)
                del self._waiting[share]
                granted.set_result(None)

    def can_grant(self, share: "MemoryReservation", size: int) -> bool:
        more = size - share.size_bytes
        if more <= 0 or self.used_bytes + more + min(size, self._reserve) <= self.capacity_bytes:
            return True
        if size <= SMALL_CALL_BYTES:
            others = self._used_by_small - share.size_bytes
            return not others or others + size <= self._reserve
        working = sum(other.size_bytes for other in self._large if other is not share and other not in self._waiting)
        return working < self._reserve


class MemoryReservation:
    __slots__ = ("budget", "size_bytes")

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self.size_bytes = 0

    async def grow_to(self, size: int) -> None:
        await self.budget.grow(self, size)

    def resize(self, size: int) -> None:
        self.budget.resize(self, size)


def out_of_memory_error() -> ApiError:
    message = "the gateway's memory is taken by other calls; try again shortly, or raise --gateway-memory-bytes"
    return ApiError(message, 429, code="gateway_memory")
