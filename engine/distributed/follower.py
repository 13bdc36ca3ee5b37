"""A rank that schedules nothing, and runs what its lane's leader sends."""

import socket

from shoal.engine.distributed.channel import wait_readable
from shoal.engine.distributed.worker_input import WorkerInput
from shoal.engine.request import EngineStats, TokenOutput
from shoal.engine.worker.runner import ModelRunner


class WorkerLoop:
    """As much of an `Engine` as its loop needs."""

    is_encoding = False  # only a leader has a vision tower

    def __init__(self, runner: ModelRunner) -> None:
        assert runner.parallel_state.broadcast
        self.runner, self._orders = runner, runner.parallel_state.broadcast
        self.wakeup_sockets: list[socket.socket] = [self._orders.sockets[0]]

    @property
    def has_work(self) -> bool:
        return wait_readable(self.wakeup_sockets, 0)

    def step(self) -> list[TokenOutput]:
        self.runner.execute(WorkerInput.unpack(self._orders.receive()))
        return []

    def commit_staged_changes(self, count: int) -> None:
        """Its leader's orders say when."""

    def stats(self) -> EngineStats:
        return EngineStats()
