"""How the code that prepares a call asks for memory, and learns that nobody waits for the call any more.

A gateway sets an `Allowance` around each call's preparation. Without one, as in the library, everything is granted.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol


class MemoryQuota(Protocol):
    def reserve(self, kept: int, working: int) -> None:
        """Adds `kept` bytes, and raises the working memory to `working`. It may block, and raises ApiError."""


_current: ContextVar[MemoryQuota | None] = ContextVar("allowance", default=None)


@contextlib.contextmanager
def use_quota(allowance: MemoryQuota) -> Iterator[None]:
    token = _current.set(allowance)
    try:
        yield
    finally:
        _current.reset(token)


def reserve_for_request(size: int) -> None:
    """Asks for bytes that the call holds until it ends."""
    if allowance := _current.get():
        allowance.reserve(size, 0)


def reserve_scratch(size: int) -> None:
    """Asks for bytes that the next step of the preparation needs, and frees again."""
    if allowance := _current.get():
        allowance.reserve(0, size)
