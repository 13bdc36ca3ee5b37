"""Lets the code that prepares a call reserve memory, and learn that its client has stopped waiting.

A gateway sets a `MemoryQuota` around each call's preparation. Without one, as in `shoal.LLM`, everything is granted.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol


class MemoryQuota(Protocol):
    """The memory that one call may take in its gateway."""

    def reserve(self, kept: int, working: int) -> None:
        """Adds `kept` bytes, and raises the working memory to `working`. It may block, and raises ApiError."""


_current: ContextVar[MemoryQuota | None] = ContextVar("memory_quota", default=None)


@contextlib.contextmanager
def use_quota(quota: MemoryQuota) -> Iterator[None]:
    """Charges the reservations made within the block to this quota."""
    token = _current.set(quota)
    try:
        yield
    finally:
        _current.reset(token)


def reserve_for_request(size: int) -> None:
    """Reserves bytes that the call holds until it ends."""
    if quota := _current.get():
        quota.reserve(size, 0)


def reserve_scratch(size: int) -> None:
    """Reserves bytes that the next step of the preparation needs, and frees again."""
    if quota := _current.get():
        quota.reserve(0, size)
