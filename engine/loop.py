"""A rank on a thread of its own, which sleeps when there is nothing to do."""

import contextlib
import queue
import socket
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TypeVar

from shoal.configs.engine import EngineConfig
from shoal.configs.layout import read_layout
from shoal.engine.cache import PageCache
from shoal.engine.channel import wait_for_any
from shoal.engine.engine import Engine
from shoal.engine.follower import Follower
from shoal.engine.group import Meeting
from shoal.engine.index import Journal
from shoal.engine.lodging import Lodging
from shoal.engine.request import Output, Request, Stats
from shoal.engine.runner import Runner
from shoal.engine.sequence import Claim

Worker = Engine | Follower
T = TypeVar("T")


class EngineLoop:
    """Other threads reach the rank only through commands, which run between two steps.

    `emit` is called on the rank's thread, once for each step that has outputs.
    """

    def __init__(
        self,
        config: EngineConfig,
        place: tuple[int, int],
        emit: Callable[[list[Output]], None],
        meeting: Meeting | None = None,
    ) -> None:
        self.leads = not meeting or read_layout(config).leads(meeting.rank)
        self.started: Future[Runner] = Future()
        self.ended: Future[None] = Future()  # holds the exception, if one ended it
        self.stats = Stats()
        self.journal: Journal = deque()  # for the owner to empty
        self.lodging = Lodging()
        self.turns, self.asleep = 0, False  # a rank that is awake and takes no turns may be hung
        self.steps = 0
        self._worker: Worker | None = None
        self._emit = emit
        self._commands: queue.SimpleQueue[Callable[[Worker], None] | None] = queue.SimpleQueue()
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)
        threading.Thread(target=self._main, args=(config, place, meeting), name="engine", daemon=True).start()

    @property
    def shares_device(self) -> bool:
        """Whether steps may be waiting on the device behind the work of a vision tower."""
        worker = self._worker
        return bool(worker and worker.encoding and worker.runner.ops.asynchronous)

    def call(self, command: Callable[[Worker], None] | None) -> None:
        self._commands.put(command)
        self.wake()

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # it is ringing already
            self._rope.send(b"\0")

    def add(self, requests: list[Request], claims: Mapping[str, Claim] | None = None) -> None:
        def add_all(engine: Worker) -> None:
            assert isinstance(engine, Engine)
            for request in requests:
                try:
                    engine.add(request, claims.get(request.id) if claims else None)
                except ValueError as error:
                    self._emit([Output(request.id, None, finish="error", error=str(error), refused=True)])

        self.call(add_all)

    def abort(self, ids: list[str]) -> None:
        def abort_all(engine: Worker) -> None:
            assert isinstance(engine, Engine)
            for request_id in ids:
                engine.abort(request_id)

        self.call(abort_all)

    def with_cache(self, change: Callable[[PageCache], T]) -> Future[T]:
        return self.with_engine(lambda engine: change(engine.cache))

    def with_engine(self, change: Callable[[Engine], T]) -> Future[T]:
        """The result comes when no step that was launched before the change is left to accept."""
        result = Future[T]()

        def run(engine: Worker) -> None:
            assert isinstance(engine, Engine)
            value = change(engine)
            engine.after_launched(lambda: result.set_result(value))

        result.set_running_or_notify_cancel()
        self.call(run)
        return result

    def stop(self) -> None:
        self.call(None)

    def _main(self, config: EngineConfig, place: tuple[int, int], meeting: Meeting | None) -> None:
        try:
            seat = (config, None, place, meeting)
            worker = Engine(*seat, self.journal, self.lodging, self.wake) if self.leads else Follower(Runner(*seat))
            worker.runner.kv.touch()
            self._worker = worker
            self.stats = worker.stats()
            self.started.set_result(worker.runner)
            self._run(worker)
            self.ended.set_result(None)
        except Exception as error:
            self._fail(error)
        except SystemExit as error:  # from a plug-in. It would end this thread alone, and nobody would hear of it
            self._fail(RuntimeError(f"code on the engine's thread called sys.exit({error.code!r})"))

    def _fail(self, error: Exception) -> None:
        (self.ended if self.started.done() else self.started).set_exception(error)

    def _run(self, worker: Worker) -> None:
        while True:
            self.stats, self.turns = worker.stats(), self.turns + 1
            if not self._commands.empty():
                command = self._commands.get()
                if command is None:
                    return
                command(worker)
            elif not worker.busy:
                self._sleep(worker)
            else:
                outputs, self.steps = worker.step(), self.steps + 1
                if outputs:
                    self._emit(outputs)

    def _sleep(self, worker: Worker) -> None:
        self.asleep = True
        wait_for_any([self._bell, *worker.callers])
        self.asleep = False
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(1 << 16, socket.MSG_DONTWAIT)
