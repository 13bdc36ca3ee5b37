"""Runs one rank on a thread of its own, which sleeps when there is nothing to do."""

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
from shoal.engine.sequence_parts import ExternalMatch
from shoal.engine.worker.runner import ModelRunner

RankDriver = Engine | WorkerLoop
T = TypeVar("T")


class EngineLoop:
    """The thread that steps a rank: an `Engine` on the leader, and a `WorkerLoop` on any other.

    Other threads reach the rank only through commands, which run between two steps. `emit` is called on the rank's
    thread, once for each step that has outputs.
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
        self.ended: Future[None] = Future()  # resolves when the loop ends, with the exception if one ended it
        self.stats = EngineStats()
        self.kv_events: KVEvents = deque()  # the cache appends to it without limit, so the loop's owner must empty it
        self.lora_slots = LoraSlotTracker()
        # The loop's turns since start-up. If this stands still while the rank is not idle, the rank may be hung.
        self.num_iterations = 0
        self.is_idle = False
        self.num_steps = 0  # the calls to `step` since start-up
        self._driver: RankDriver | None = None
        self._emit = emit
        self._commands: queue.SimpleQueue[Callable[[RankDriver], None] | None] = queue.SimpleQueue()
        self._wake_receiver, self._wake_sender = socket.socketpair()
        self._wake_sender.setblocking(False)
        threading.Thread(target=self._main, args=(config, host_share, rendezvous), name="engine", daemon=True).start()

    @property
    def is_blocked_by_encoder(self) -> bool:
        """Returns whether steps may be waiting on the device behind the work of a vision tower."""
        driver = self._driver
        return bool(driver and driver.is_encoding and driver.runner.backend.asynchronous)

    @property
    def weight_version(self) -> str:
        """The label of the weights that the leader's engine serves. Any thread may read it."""
        assert isinstance(self._driver, Engine)
        return self._driver.weight_version

    def submit(self, command: Callable[[RankDriver], None] | None) -> None:
        """Queues a command for the rank's thread. None ends the loop."""
        self._commands.put(command)
        self.wake()

    def wake(self) -> None:
        """Makes the rank's thread check for work, if it is asleep."""
        with contextlib.suppress(BlockingIOError):  # the buffer is full, so a wake-up is pending already
            self._wake_sender.send(b"\0")

    def add_requests(
        self, requests: list[Request], external_matches: Mapping[str, ExternalMatch] | None = None
    ) -> None:
        """Queues the requests. One that cannot run gets an error as its output."""

        def add_all(engine: RankDriver) -> None:
            assert isinstance(engine, Engine)
            for request in requests:
                try:
                    match = external_matches.get(request.id) if external_matches else None
                    engine.add_request(request, match)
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

    def call_with_cache(self, function: Callable[[KVCacheManager], T]) -> Future[T]:
        """Like `call_with_engine`, but passes the engine's cache manager."""
        return self.call_with_engine(lambda engine: function(engine.cache))

    def call_with_engine(self, function: Callable[[Engine], T]) -> Future[T]:
        """Calls the function on the engine's thread. The future resolves once the steps then in flight have ended."""
        result = Future[T]()

        def run(engine: RankDriver) -> None:
            assert isinstance(engine, Engine)
            value = function(engine)
            engine.call_after_in_flight_steps(lambda: result.set_result(value))

        result.set_running_or_notify_cancel()
        self.submit(run)
        return result

    def stop(self) -> None:
        self.submit(None)

    def _main(self, config: EngineConfig, host_share: tuple[int, int], rendezvous: Rendezvous | None) -> None:
        try:
            driver: RankDriver
            if self.is_leader:
                driver = Engine(config, None, host_share, rendezvous, self.kv_events, self.lora_slots, self.wake)
            else:
                driver = WorkerLoop(ModelRunner(config, None, host_share, rendezvous))
            driver.runner.kv_memory.prefault()
            self._driver = driver
            self.stats = driver.stats()
            self.started.set_result(driver.runner)
            self._run(driver)
            self.ended.set_result(None)
        except Exception as error:
            self._fail(error)
        except SystemExit as error:  # a plug-in's `sys.exit` would otherwise end only this thread, unnoticed
            self._fail(RuntimeError(f"code on the engine's thread called sys.exit({error.code!r})"))

    def _fail(self, error: Exception) -> None:
        future = self.ended if self.started.done() else self.started
        future.set_exception(error)

    def _run(self, driver: RankDriver) -> None:
        while True:
            self.stats = driver.stats()
            self.num_iterations = self.num_iterations + 1
            if not self._commands.empty():
                command = self._commands.get()
                if command is None:
                    return
                command(driver)
            elif not driver.has_work:
                self._sleep(driver)
            else:
                outputs = driver.step()
                self.num_steps = self.num_steps + 1
                if outputs:
                    self._emit(outputs)

    def _sleep(self, driver: RankDriver) -> None:
        self.is_idle = True
        wait_readable([self._wake_receiver, *driver.wakeup_sockets])
        self.is_idle = False
        with contextlib.suppress(BlockingIOError):
            self._wake_receiver.recv(1 << 16, socket.MSG_DONTWAIT)
