"""An acknowledged long poll: the controller publishes a value, and can wait until every subscriber has applied it.

Each value has a serial number. A subscriber's next poll names the serial that it has applied, and carries its answer.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, TypeVar

_LONG_POLL_SECONDS = 30
_RECHECK_SECONDS = 0.1  # a subscriber that dies sends nothing, so the required ones are listed again this often

Value = TypeVar("Value")
Answer = TypeVar("Answer")


@dataclass
class _LongPollSubscriber(Generic[Value, Answer]):
    """What the host knows of one subscriber. Each value comes with its serial."""

    sent: tuple[int, Value]
    applied: tuple[int, Value] | None = None
    answer: Answer | None = None  # its answer to the value that it applied


class LongPollHost(Generic[Value, Answer]):
    """The controller's end of one long-poll channel. `LongPollClient` is the other end."""

    def __init__(self, value: Value, required: Callable[[], Collection[str]]) -> None:
        """`required` returns the ids of the subscribers that `publish_and_wait` waits for."""
        self._required = required
        self._value = value
        self._serial = secrets.randbits(62)  # random, so that no serial of an earlier controller is mistaken for it
        self._last_awaited_serial = self._serial
        self._published = asyncio.Event()
        self._acknowledged = asyncio.Event()
        self._subscribers: dict[str, _LongPollSubscriber[Value, Answer]] = {}

    @property
    def value(self) -> Value:
        """The value that was last published."""
        return self._value

    async def poll(self, subscriber_id: str, applied_serial: int | None, answer: Answer | None) -> tuple[int, Value]:
        """Records what a subscriber has applied, and returns the latest serial and value.

        If the subscriber has applied the latest value, it first waits a while for another.
        """
        subscriber = self._subscribers.setdefault(subscriber_id, _LongPollSubscriber((self._serial, self._value)))
        if subscriber.sent[0] == applied_serial:
            subscriber.applied = subscriber.sent
            subscriber.answer = answer
            self._acknowledged.set()
            self._acknowledged = asyncio.Event()
        if applied_serial == self._serial:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._published.wait(), _LONG_POLL_SECONDS)
        latest = (self._serial, self._value)
        subscriber = self._subscribers.setdefault(subscriber_id, _LongPollSubscriber(latest))  # it may be pruned by now
        subscriber.sent = latest
        return latest

    def publish(self, value: Value) -> None:
        """Sends a new value to the subscribers, without waiting for them."""
        self._serial += 1
        self._value = value
        self._published.set()
        self._published = asyncio.Event()

    async def publish_and_wait(self, value: Value) -> list[Answer | None]:
        """Publishes a value, and returns the answers once each required subscriber has applied it or a later one."""
        self.publish(value)
        serial = self._serial
        self._last_awaited_serial = serial
        while not all(self._has_applied(name, serial) for name in self._required()):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._acknowledged.wait(), _RECHECK_SECONDS)
        return [self._subscribers[name].answer for name in self._required() if self._has_applied(name, serial)]

    def is_up_to_date(self, subscriber_id: str) -> bool:
        """Returns whether a subscriber has applied the last value that `publish_and_wait` sent, or a later one."""
        return self._has_applied(subscriber_id, self._last_awaited_serial)

    def acknowledged_value(self, subscriber_id: str) -> Value | None:
        """Returns the last value that a subscriber has applied, or None."""
        subscriber = self._subscribers.get(subscriber_id)
        return subscriber.applied[1] if subscriber and subscriber.applied else None

    def retain_subscribers(self, living: Collection[str]) -> None:
        """Forgets every subscriber whose id is not in `living`."""
        self._subscribers = {name: subscriber for name, subscriber in self._subscribers.items() if name in living}

    def last_sent_values(self) -> list[Value]:
        """Returns the value that was last sent to each subscriber."""
        return [subscriber.sent[1] for subscriber in self._subscribers.values()]

    def _has_applied(self, subscriber_id: str, serial: int) -> bool:
        subscriber = self._subscribers.get(subscriber_id)
        return bool(subscriber and subscriber.applied and subscriber.applied[0] >= serial)
