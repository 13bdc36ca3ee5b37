"""Drives a rank that is not its engine's leader: it schedules nothing, and runs the steps that the leader sends."""

import socket

from shoal.engine.distributed.channel import wait_readable
from shoal.engine.distributed.worker_input import WorkerInput
from shoal.engine.request import EngineStats, TokenOutput
from shoal.engine.worker.runner import ModelRunner


class WorkerLoop:
    """Runs the leader's steps on this rank. It has the part of `Engine`'s interface that `EngineLoop` uses."""

    is_encoding = False  # only a leader has a vision tower

    def __init__(self, runner: ModelRunner) -> None:
        assert runner.parallel_state.broadcast
        self.runner = runner
        self._channel = runner.parallel_state.broadcast
        self.wakeup_sockets: list[socket.socket] = [self._channel.sockets[0]]

    @property
    def has_work(self) -> bool:
        return wait_readable(self.wakeup_sockets, 0)

    def step(self) -> list[TokenOutput]:
        """Receives and runs one step. Only the leader has outputs."""
        self.runner.execute(WorkerInput.unpack(self._channel.receive()))
        return []

    def apply_changes_up_to(self, count: int) -> None:
        """Does nothing, since the leader's `WorkerInput` says when to commit."""

    def stats(self) -> EngineStats:
        return EngineStats()
