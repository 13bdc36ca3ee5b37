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
from shoal.configs.layout import read_parallel_layout
from shoal.engine.cache.allocator import KVEvents
from shoal.engine.cache.manager import KVCacheManager
from shoal.engine.distributed.channel import wait_readable
from shoal.engine.distributed.follower import WorkerLoop
from shoal.engine.distributed.parallel_state import Rendezvous
from shoal.engine.engine import Engine
from shoal.engine.lora import LoraSlotTracker
from shoal.engine.request import EngineStats, Request, TokenOutput
from shoal.engine.sequence import ExternalMatch
from shoal.engine.worker.runner import ModelRunner

RankDriver = Engine | WorkerLoop
T = TypeVar("T")


class EngineLoop:
    """Other threads reach the rank only through commands, which run between two steps.

    `emit` is called on the rank's thread, once for each step that has outputs.
    """

    def __init__(
        self,
        config: EngineConfig,
        host_share: tuple[int, int],
        emit: Callable[[list[TokenOutput]], None],
        rendezvous: Rendezvous | None = None,
    ) -> None:
        self.is_leader = not rendezvous or read_parallel_layout(config).is_leader(rendezvous.rank)
        self.started: Future[ModelRunner] = Future()
        self.ended: Future[None] = Future()  # holds the exception, if one ended it
        self.stats = EngineStats()
        self.kv_events: KVEvents = deque()  # for the owner to empty
        self.lora_slots = LoraSlotTracker()
        self.num_iterations, self.is_idle = 0, False  # a rank that is awake and takes no turns may be hung
        self.num_steps = 0
        self._worker: RankDriver | None = None
        self._emit = emit
        self._commands: queue.SimpleQueue[Callable[[RankDriver], None] | None] = queue.SimpleQueue()
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)
        threading.Thread(target=self._main, args=(config, host_share, rendezvous), name="engine", daemon=True).start()

    @property
    def is_blocked_by_encoder(self) -> bool:
        """Whether steps may be waiting on the device behind the work of a vision tower."""
        worker = self._worker
        return bool(worker and worker.is_encoding and worker.runner.backend.asynchronous)

    def submit(self, command: Callable[[RankDriver], None] | None) -> None:
        self._commands.put(command)
        self.wake()

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # it is ringing already
            self._rope.send(b"\0")

    def add_requests(self, requests: list[Request], claims: Mapping[str, ExternalMatch] | None = None) -> None:
        def add_all(engine: RankDriver) -> None:
            assert isinstance(engine, Engine)
            for request in requests:
                try:
                    engine.add_request(request, claims.get(request.id) if claims else None)
                except ValueError as error:
                    self._emit(
                        [TokenOutput(request.id, None, finish_reason="error", error=str(error), is_client_error=True)]
                    )

        self.submit(add_all)

    def abort_requests(self, ids: list[str]) -> None:
        def abort_all(engine: RankDriver) -> None:
            assert isinstance(engine, Engine)
            for request_id in ids:
                engine.abort_request(request_id)

        self.submit(abort_all)

    def call_with_cache(self, change: Callable[[KVCacheManager], T]) -> Future[T]:
        return self.call_with_engine(lambda engine: change(engine.cache))

    def call_with_engine(self, change: Callable[[Engine], T]) -> Future[T]:
        """The result comes when no step that was launched before the change is left to accept."""
        result = Future[T]()

        def run(engine: RankDriver) -> None:
            assert isinstance(engine, Engine)
            value = change(engine)
            engine.call_after_in_flight_steps(lambda: result.set_result(value))

        result.set_running_or_notify_cancel()
        self.submit(run)
        return result

    def stop(self) -> None:
        self.submit(None)

    def _main(self, config: EngineConfig, place: tuple[int, int], meeting: Rendezvous | None) -> None:
        try:
            seat = (config, None, place, meeting)
            worker = (
                Engine(*seat, self.kv_events, self.lora_slots, self.wake)
                if self.is_leader
                else WorkerLoop(ModelRunner(*seat))
            )
            worker.runner.kv_memory.prefault()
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

    def _run(self, worker: RankDriver) -> None:
        while True:
            self.stats, self.num_iterations = worker.stats(), self.num_iterations + 1
            if not self._commands.empty():
                command = self._commands.get()
                if command is None:
                    return
                command(worker)
            elif not worker.has_work:
                self._sleep(worker)
            else:
                outputs, self.num_steps = worker.step(), self.num_steps + 1
                if outputs:
                    self._emit(outputs)

    def _sleep(self, worker: RankDriver) -> None:
        self.is_idle = True
        wait_readable([self._bell, *worker.wakeup_sockets])
        self.is_idle = False
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(1 << 16, socket.MSG_DONTWAIT)
