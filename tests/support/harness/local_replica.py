"""A replica's real `RankGroup`, with plain processes where Ray would give it actors. They start in a moment."""

import asyncio
import itertools
import os
import threading
import time
import traceback
from pathlib import Path
from unittest import mock

import torch

from shoal.actors.protocol.control import Heartbeat, RankInfo
from shoal.actors.replica import worker, worker_group
from shoal.engine.engine import Engine
from shoal.models.config import read_model_config
from tests.support.harness.rank_processes import PROCESS_CONTEXT


def _serve(pipe, scratch, pace):
    torch.set_num_threads(1)
    worker.session_folder = lambda: Path(scratch)
    RankInfo.for_this_process = lambda: RankInfo("127.0.0.1", "node", os.getpid())
    step, loop, own = Engine.step, asyncio.new_event_loop(), worker.Worker()
    own.ask = lambda question: asyncio.to_thread(question, own._runner)
    Engine.step = lambda engine: time.sleep(pace.value) or step(engine)
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def answer(ticket, method, arguments):
        try:
            pipe.send((ticket, await getattr(own, method)(*arguments)))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send((ticket, error))

    while True:
        asyncio.run_coroutine_threadsafe(answer(*pipe.recv()), loop)


class _RankProcess:
    """Stands for the replica's own rank, and for the handle of any other."""

    def __init__(self, card, scratch, pace):
        self.model_config, self._tickets, self._waiting = card, itertools.count(), {}
        self._pipe, theirs = PROCESS_CONTEXT.Pipe()
        self._process = PROCESS_CONTEXT.Process(target=_serve, args=(theirs, scratch, pace), daemon=True)
        self._process.start()
        asyncio.get_running_loop().add_reader(self._pipe, self._hear)

    def __getattr__(self, method):
        async def call(*arguments):
            self._waiting[ticket := next(self._tickets)] = done = asyncio.Future()
            self._pipe.send((ticket, method, arguments))
            return await done

        call.remote = call
        return call

    def stop(self):
        asyncio.get_running_loop().remove_reader(self._pipe)
        self._process.kill()
        self._process.join()

    def _hear(self):
        ticket, answer = self._pipe.recv()
        if not (done := self._waiting.pop(ticket)).done():
            done.set_exception(answer) if isinstance(answer, Exception) else done.set_result(answer)


class _FakeLongPollClient:
    """As a `Listener` to the controller."""

    def __init__(self, *posted):
        self._posted, self._answers = asyncio.Queue(), asyncio.Queue()
        for value in posted:
            self._posted.put_nowait(value)

    async def next_value(self, answer=None):
        self._answers.put_nowait(answer)
        return await self._posted.get()

    async def post(self, value):
        """Gives the answer, once it has been carried out."""
        self._answers = asyncio.Queue()
        self._posted.put_nowait(value)
        return await self._answers.get()


class LocalReplica:
    """Each of its steps takes `pace.value` seconds longer."""

    def __init__(self, name, settings, scratch, pace):
        self.name, self.regimes, self._ranks, card = name, _FakeLongPollClient(), [], read_model_config(settings)

        def new_rank(*_):
            self._ranks.append(_RankProcess(card, scratch, pace))
            return self._ranks[-1]

        with mock.patch.multiple(worker_group, Worker=new_rank, _new_actor=new_rank):
            self.group = worker_group.WorkerGroup(settings, {}, print)

    async def start(self, regime, catalog, prefills):
        await self.group.locate_workers()
        started = await self.group.start([], regime)
        await self.group.start_lora_manager(_FakeLongPollClient(catalog))
        await self.group.follow_targets(self.regimes, regime)
        return Heartbeat(self.name, "m", (), "ready", self.group.engine_infos(started), is_prefill=prefills)

    async def ask(self, question):
        """Of each rank's runner."""
        return [await rank.ask(question) for rank in self._ranks]

    def kill(self):
        with mock.patch.object(worker_group.ray, "kill", _RankProcess.stop):
            self.group.shutdown()
