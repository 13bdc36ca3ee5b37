"""An engine on a thread of its own, which sleeps when there is nothing to do."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

from shoal.configs.engine import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.request import Output, Request, Stats


class EngineLoop:
    """Other threads reach the engine only through commands, which run between two steps.

    `emit` is called on the engine's thread, once for each step that has outputs.
    """

    def __init__(self, config: EngineConfig, place: tuple[int, int], emit: Callable[[list[Output]], None]) -> None:
        self.started: Future[str] = Future()  # gives the numerics
        self.ended: Future[None] = Future()  # holds the exception, if one ended it
        self.stats = Stats()
        self._emit = emit
        self._commands: queue.SimpleQueue[Callable[[Engine], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._main, args=(config, place), name="engine", daemon=True).start()

    def call(self, command: Callable[[Engine], None]) -> None:
        self._commands.put(command)

    def add(self, requests: list[Request]) -> None:
        def add_all(engine: Engine) -> None:
            for request in requests:
                try:
                    engine.add(request)
                except ValueError as error:
                    self._emit([Output(request.id, None, finish="error", error=str(error))])

        self.call(add_all)

    def abort(self, ids: list[str]) -> None:
        def abort_all(engine: Engine) -> None:
            for request_id in ids:
                engine.abort(request_id)

        self.call(abort_all)

    def stop(self) -> None:
        self._commands.put(None)

    def _main(self, config: EngineConfig, place: tuple[int, int]) -> None:
        try:
            engine = Engine(config, place=place)
            self.stats = engine.stats()
            self.started.set_result(engine.ops.numerics)
            self._run(engine)
            self.ended.set_result(None)
        except Exception as error:
            (self.ended if self.started.done() else self.started).set_exception(error)

    def _run(self, engine: Engine) -> None:
        while True:
            self.stats = engine.stats()
            if not engine.busy or not self._commands.empty():
                command = self._commands.get()
                if command is None:
                    return
                command(engine)
            elif outputs := engine.step():
                self._emit(outputs)
