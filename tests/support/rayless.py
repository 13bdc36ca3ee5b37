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

from shoal.actors import rank, rank_group
from shoal.actors.messages import RankReport, Report
from shoal.engine.engine import Engine
from shoal.models.card import read_card
from tests.support.groups import CONTEXT


def _serve(pipe, scratch, pace):
    torch.set_num_threads(1)
    rank.session_folder = lambda: Path(scratch)
    RankReport.here = lambda: RankReport("127.0.0.1", "node", os.getpid())
    step, loop, own = Engine.step, asyncio.new_event_loop(), rank.Rank()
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
        self.card, self._tickets, self._waiting = card, itertools.count(), {}
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_serve, args=(theirs, scratch, pace), daemon=True)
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


class _Board:
    """As a `Listener` to the controller."""

    def __init__(self, *posted):
        self._posted, self._answers = asyncio.Queue(), asyncio.Queue()
        for value in posted:
            self._posted.put_nowait(value)

    async def next(self, answer=None):
        self._answers.put_nowait(answer)
        return await self._posted.get()

    async def post(self, value):
        """Gives the answer, once it has been carried out."""
        self._answers = asyncio.Queue()
        self._posted.put_nowait(value)
        return await self._answers.get()


class Replica:
    """Each of its steps takes `pace.value` seconds longer."""

    def __init__(self, name, settings, scratch, pace):
        self.name, self.regimes, self._ranks, card = name, _Board(), [], read_card(settings)

        def new_rank(*_):
            self._ranks.append(_RankProcess(card, scratch, pace))
            return self._ranks[-1]

        with mock.patch.multiple(rank_group, Rank=new_rank, _new_actor=new_rank):
            self.group = rank_group.RankGroup(settings, {}, print)

    async def start(self, regime, catalog, prefills):
        await self.group.locate()
        started = await self.group.start([], regime)
        await self.group.page_adapters(_Board(catalog))
        await self.group.obey(self.regimes, regime)
        return Report(self.name, "m", (), "ready", self.group.lanes(started), prefills=prefills)

    async def ask(self, question):
        """Of each rank's runner."""
        return [await rank.ask(question) for rank in self._ranks]

    def kill(self):
        with mock.patch.object(rank_group.ray, "kill", _RankProcess.stop):
            self.group.tear_down()
