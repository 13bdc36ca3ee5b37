"""A value that many processes converge on, and a way to wait until all have."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

_WATCH_SECONDS = 30
_RECOUNT_SECONDS = 0.1  # a follower that dies says nothing

T = TypeVar("T")


@dataclass
class _LongPollSubscriber(Generic[T]):
    handed: tuple[int, T]
    obeyed: tuple[int, T] | None = None
    answer: Any = None


class LongPollHost(Generic[T]):
    def __init__(self, value: T, required: Callable[[], Collection[str]]) -> None:
        """`required` gives the followers that are waited for."""
        self._required = required
        self._serial = self._binding = secrets.randbits(62)  # so none of an earlier controller's is taken for one
        self._value, self._posted, self._heard = value, asyncio.Event(), asyncio.Event()
        self._followers: dict[str, _LongPollSubscriber[T]] = {}

    async def poll(self, who: str, done: int | None, answer: object) -> tuple[int, T]:
        """For a follower that has carried out that serial. Waits, for a while, until there is another."""
        if (follower := self._followers.setdefault(who, _LongPollSubscriber((self._serial, self._value)))).handed[
            0
        ] == done:
            follower.obeyed, follower.answer = follower.handed, answer
            self._heard.set()
            self._heard = asyncio.Event()
        if done == self._serial:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._posted.wait(), _WATCH_SECONDS)
        latest = self._serial, self._value
        self._followers.setdefault(who, _LongPollSubscriber(latest)).handed = latest
        return latest

    def publish(self, value: T) -> None:
        self._serial, self._value = self._serial + 1, value
        self._posted.set()
        self._posted = asyncio.Event()

    async def publish_and_wait(self, value: T) -> list[Any]:
        """Gives the answers, once each required follower has carried out this or a later value."""
        self.publish(value)
        self._binding = serial = self._serial
        while not all(self._has_done(who, serial) for who in self._required()):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._heard.wait(), _RECOUNT_SECONDS)
        return [self._followers[who].answer for who in self._required() if self._has_done(who, serial)]

    def is_up_to_date(self, who: str) -> bool:
        """Whether it has done all that the others were waited for."""
        return self._has_done(who, self._binding)

    def acknowledged_value(self, who: str) -> T | None:
        follower = self._followers.get(who)
        return follower.obeyed[1] if follower and follower.obeyed else None

    def retain_subscribers(self, living: Collection[str]) -> list[T]:
        """The values that those followers were last given. All others are forgotten."""
        self._followers = {who: follower for who, follower in self._followers.items() if who in living}
        return [follower.handed[1] for follower in self._followers.values()]

    def _has_done(self, who: str, serial: int) -> bool:
        follower = self._followers.get(who)
        return bool(follower and follower.obeyed and follower.obeyed[0] >= serial)
