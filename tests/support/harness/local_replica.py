"""A replica's real `WorkerGroup`, whose workers are plain processes rather than Ray actors, so they start quickly."""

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


def _serve_worker(pipe, scratch, step_delay):
    """Runs a real `Worker` in this process, and answers the calls that come through the pipe."""
    torch.set_num_threads(1)
    worker.session_folder = lambda: Path(scratch)
    RankInfo.for_this_process = lambda: RankInfo("127.0.0.1", "node", os.getpid())
    real_worker = worker.Worker()
    real_worker.inspect_runner = lambda inspect: asyncio.to_thread(inspect, real_worker._runner)

    real_step = Engine.step

    def delayed_step(engine):
        time.sleep(step_delay.value)
        return real_step(engine)

    Engine.step = delayed_step
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def answer(call_id, method, arguments):
        try:
            pipe.send((call_id, await getattr(real_worker, method)(*arguments)))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send((call_id, error))

    while True:
        asyncio.run_coroutine_threadsafe(answer(*pipe.recv()), loop)


class _WorkerProcess:
    """Passes calls to a worker in another process. It stands in both for rank 0's `Worker` and for an actor handle."""

    def __init__(self, model_config, scratch, step_delay):
        self.model_config = model_config
        self._call_ids = itertools.count()
        self._pending = {}
        self._pipe, child_pipe = PROCESS_CONTEXT.Pipe()
        arguments = (child_pipe, scratch, step_delay)
        self._process = PROCESS_CONTEXT.Process(target=_serve_worker, args=arguments, daemon=True)
        self._process.start()
        asyncio.get_running_loop().add_reader(self._pipe, self._on_reply)

    def __getattr__(self, method):
        async def call(*arguments):
            call_id = next(self._call_ids)
            reply = asyncio.Future()
            self._pending[call_id] = reply
            self._pipe.send((call_id, method, arguments))
            return await reply

        call.remote = call
        return call

    def stop(self):
        asyncio.get_running_loop().remove_reader(self._pipe)
        self._process.kill()
        self._process.join()

    def _on_reply(self):
        call_id, result = self._pipe.recv()
        reply = self._pending.pop(call_id)
        if reply.done():
            return
        if isinstance(result, Exception):
            reply.set_exception(result)
        else:
            reply.set_result(result)


class _FakeLongPollClient:
    """Stands in for a `LongPollClient`, with the test in the controller's place."""

    def __init__(self, *initial_values):
        self._values = asyncio.Queue()
        self._answers = asyncio.Queue()
        for value in initial_values:
            self._values.put_nowait(value)

    async def next_value(self, answer=None):
        self._answers.put_nowait(answer)
        return await self._values.get()

    async def publish(self, value):
        """Publishes a value, and returns the replica's answer once it has applied the value."""
        self._answers = asyncio.Queue()
        self._values.put_nowait(value)
        return await self._answers.get()


class LocalReplica:
    """A replica with no Ray. Each of its steps takes `step_delay.value` seconds longer."""

    def __init__(self, name, settings, scratch, step_delay):
        self.name = name
        self.targets = _FakeLongPollClient()
        self._workers = []
        model_config = read_model_config(settings)

        def new_worker(*_):
            self._workers.append(_WorkerProcess(model_config, scratch, step_delay))
            return self._workers[-1]

        with mock.patch.multiple(worker_group, Worker=new_worker, _new_actor=new_worker):
            self.group = worker_group.WorkerGroup(settings, {}, print)

    async def start(self, target, catalog, is_prefill):
        """Starts the workers as the deployment does, and returns the replica's first heartbeat as a ready one."""
        await self.group.locate_workers()
        results = await self.group.start([], target)
        await self.group.start_lora_manager(_FakeLongPollClient(catalog))
        await self.group.follow_targets(self.targets, target)
        return Heartbeat(self.name, "m", (), "ready", self.group.engine_infos(results), is_prefill=is_prefill)

    async def inspect_runners(self, inspect):
        """Calls `inspect` on each worker's `ModelRunner`, in that worker's process, and returns the results."""
        return [await process.inspect_runner(inspect) for process in self._workers]

    def kill(self):
        with mock.patch.object(worker_group.ray, "kill", _WorkerProcess.stop):
            self.group.shutdown()
