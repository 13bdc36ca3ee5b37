"""A budget of memory, of which each call holds a share."""

import asyncio

from shoal.api.errors import ApiError

WAIT_SECONDS = 60  # for memory, after which a call gets 429
SMALL_BYTES = 4 << 20  # the most that a small call holds


class Budget:
    """Grants memory to whichever waiting call it fits, oldest first.

    - A grant must leave as much again free, up to an eighth of the budget. So large calls cannot shut out smaller ones.
    - Small calls can always have an eighth of the budget among them.
    - A large call is granted anything while the other large ones at work hold under an eighth. So a call that needs
      more than the whole budget is served, and calls that each hold a part and wait for more cannot block each other.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self._reserve = size // 8
        self._used_by_small = 0
        self._large: dict[Share, None] = {}  # oldest first
        self._waiting: dict[Share, tuple[int, asyncio.Future[None]]] = {}  # each with the size that it wants
        self._review_due = False

    def resize(self, share: "Share", size: int) -> None:
        """Records what a share holds, whether or not there is room."""
        self.used += size - share.size
        self._used_by_small += (size if size <= SMALL_BYTES else 0) - (share.size if share.size <= SMALL_BYTES else 0)
        if size > SMALL_BYTES:
            self._large[share] = None
        else:
            self._large.pop(share, None)
        if size < share.size:
            self._review_soon()
        share.size = size

    async def grow(self, share: "Share", size: int) -> None:
        """Waits until the share may have that size. Raises ApiError if that takes too long."""
        if self.fits(share, size):
            self.resize(share, size)
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting[share] = size, granted
        if share in self._large:  # others may have been waiting for it to finish
            self._review_soon()
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await granted
        except TimeoutError:
            raise out_of_memory() from None
        finally:
            self._waiting.pop(share, None)

    def must_yield(self, share: "Share") -> bool:
        """Whether a share that grew without asking has to go: it is large, memory is short, and another was first."""
        if self.used <= self.size or share.size <= max(SMALL_BYTES, self.size // 32):
            return False
        working = (other for other in self._large if other is share or other not in self._waiting)
        return next(other for other in working if other.size > self.size // 32) is not share

    def _review_soon(self) -> None:
        """Looks through the waiting calls once, however many shares shrink in this turn of the loop."""
        if self._waiting and not self._review_due:
            self._review_due = True
            asyncio.get_running_loop().call_soon(self._review)

    def _review(self) -> None:
        self._review_due = False
        for share, (size, granted) in list(self._waiting.items()):
            if not granted.done() and self.fits(share, size):
                self.resize(share, size)
                del self._waiting[share]
                granted.set_result(None)

    def fits(self, share: "Share", size: int) -> bool:
        more = size - share.size
        if more <= 0 or self.used + more + min(size, self._reserve) <= self.size:
            return True
        if size <= SMALL_BYTES:
            others = self._used_by_small - share.size
            return not others or others + size <= self._reserve
        working = sum(other.size for other in self._large if other is not share and other not in self._waiting)
        return working < self._reserve


class Share:
    __slots__ = ("budget", "size")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = 0

    async def grow_to(self, size: int) -> None:
        await self.budget.grow(self, size)

    def resize(self, size: int) -> None:
        self.budget.resize(self, size)


def out_of_memory() -> ApiError:
    message = "the gateway's memory is taken by other calls; try again shortly, or raise --gateway-memory-bytes"
    return ApiError(message, 429, code="gateway_memory")
