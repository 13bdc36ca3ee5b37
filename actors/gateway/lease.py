"""Tells a gateway whether it may have missed a change to the fleet.

A change, such as new weights or a replaced adapter, returns only once every gateway that the controller has recently
heard from has applied it. The controller stops waiting for a gateway after `GATEWAY_TIMEOUT_TICKS` of silence. A
gateway holds a lease that is shorter than that, and renews it with each heartbeat. As long as the lease has not lapsed,
the controller has been waiting for this gateway, so the gateway has missed nothing. Once it has lapsed, new calls wait
until the gateway has read the fleet's state again.
"""

import asyncio
import time

from shoal.actors.protocol.control import GATEWAY_TIMEOUT_TICKS, HEARTBEAT_SECONDS
from shoal.api.errors import ApiError

# Two ticks are subtracted: the controller's first may come just after a heartbeat, and one allows for clock drift.
LEASE_SECONDS = (GATEWAY_TIMEOUT_TICKS - 2) * HEARTBEAT_SECONDS


def lease_clock() -> float:
    """Returns seconds on a clock that also counts the time for which the machine was suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class GatewayLease:
    """The lease within which a gateway knows that it has every change.

    A term is a period during which the lease did not lapse. The lease is valid once the gateway has read the whole
    state within the current term. Each `since` is the `lease_clock` time just before the renewing message was sent.
    """

    def __init__(self) -> None:
        self.term = 0
        self._confirmed_term = 0
        self._expiry: float | None = None  # a gateway that has not joined a fleet has no changes to miss
        self._confirmed = asyncio.Event()

    @property
    def is_valid(self) -> bool:
        """Whether the gateway is certain to have every change."""
        return self.term == self._confirmed_term and not self._has_lapsed()

    def renew(self, since: float) -> None:
        """Extends the lease because the controller has answered a heartbeat. After a lapse, a new term begins."""
        if self._expiry is None or self._has_lapsed():
            self.term += 1
        self._expiry = max(self._expiry or 0, since + LEASE_SECONDS)

    def renew_if_valid(self, since: float) -> None:
        """Extends the lease on weaker evidence than the controller's answer, which cannot begin a term."""
        if self.is_valid:
            self.renew(since)

    def confirm(self, term: int) -> None:
        """Records that the gateway has read the whole state, in a read that began during `term`."""
        self._confirmed_term = term
        self._confirmed.set()
        self._confirmed = asyncio.Event()

    async def wait_until_valid(self, seconds: float) -> None:
        """Returns once the lease is valid, or raises a 503 after that long."""
        try:
            async with asyncio.timeout(seconds):
                while not self.is_valid:
                    await self._confirmed.wait()
        except TimeoutError:
            message = "this gateway may have missed a change to the fleet, and cannot reach the controller to catch up"
            raise ApiError(message, 503) from None

    def _has_lapsed(self) -> bool:
        return self._expiry is not None and lease_clock() >= self._expiry
