"""A rank that schedules nothing, and runs what its lane's leader sends."""

import socket

from shoal.engine.channel import wait_for_any
from shoal.engine.order import Order
from shoal.engine.request import Output, Stats
from shoal.engine.runner import Runner


class Follower:
    """As much of an `Engine` as its loop needs."""

    encoding = False  # only a leader has a vision tower

    def __init__(self, runner: Runner) -> None:
        assert runner.group.broadcast
        self.runner, self._orders = runner, runner.group.broadcast
        self.callers: list[socket.socket] = [self._orders.links[0]]

    @property
    def busy(self) -> bool:
        return wait_for_any(self.callers, 0)

    def step(self) -> list[Output]:
        self.runner.run(Order.unpack(self._orders.receive()))
        return []

    def commit(self, count: int) -> None:
        """Its leader's orders say when."""

    def stats(self) -> Stats:
        return Stats()
