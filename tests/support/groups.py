"""A replica's ranks as plain processes, with no Ray: they start in a moment."""

import asyncio
import multiprocessing
import os
import secrets
import socket
import threading
import traceback
from collections import defaultdict
from multiprocessing.connection import wait

import numpy as np
import torch

from shoal.actors.engine_server import EngineServer
from shoal.actors.policies.placement import rounds
from shoal.configs.engine import EngineConfig
from shoal.configs.layout import read_layout
from shoal.engine import runner
from shoal.engine.group import Meeting
from shoal.engine.loop import EngineLoop
from shoal.engine.moves import stage_moves
from shoal.kernels import peers
from shoal.models.adapter_file import open_adapter
from shoal.models.card import read_card
from shoal.models.shard import Shard

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [__name__, "shoal.kernels.cpu.backend", "shoal.actors.rank", "transformers.modeling_utils"]
)


class _Rank:
    def __init__(self, config, meeting, outputs):
        size = len(meeting.hosts)
        self.loop = EngineLoop(config, (meeting.rank, size), outputs.send, meeting if size > 1 else None)
        self.loop.ended.add_done_callback(lambda ended: outputs.send(ended.exception()))

    def start(self):
        self.runner = self.loop.started.result()
        return self.runner.numerics

    def add(self, requests):
        self.loop.add(requests)

    def ask(self, question):
        return question(self.runner)

    def stats(self):
        return self.loop.stats

    def offer(self, slots):
        self.loop.lodging.offer(slots)

    def stage(self, placement):
        store = self.runner.model.experts
        flip = stage_moves(store, self.runner.group.movers, placement[store.shard.sparse]) if store else int
        self.flipped = self.runner.stage(flip)

    def commit(self, count):
        self.loop.call(lambda worker: worker.commit(count))
        return self.flipped.result()


class ServingRank:
    """As a replica has it: behind its sockets."""

    def __init__(self, config, meeting, outputs):
        self._loop, self._seat = asyncio.new_event_loop(), (config, (meeting.rank, len(meeting.hosts)), meeting)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def start(self):
        async def listen():
            self._server = EngineServer(*self._seat)
            return await self._server.listen("127.0.0.1")

        self._started = asyncio.run_coroutine_threadsafe(listen(), self._loop).result()
        return self._server.engine.started.result().numerics

    def ask_started(self):
        return self._started

    def meet(self, team):
        self._server.pages.team = team

    def stats(self):
        return self._server.engine.stats


def _serve(kind, config, meeting, ops, patience, commands, outputs):
    torch.set_num_threads(1)
    peers.COLLECTIVE_SECONDS = patience
    if ops:
        runner.open_device = lambda *_: ops()
    rank = kind(config, meeting, outputs)
    while True:
        method, arguments = commands.recv()
        try:
            commands.send(getattr(rank, method)(*arguments))
        except Exception as error:
            error.add_note(traceback.format_exc())
            commands.send(error)


class Ranks:
    """`hosts` has a letter for each rank's machine. `ops` makes a backend in place of the config's."""

    def __init__(self, folder, hosts=None, ops=None, patience=100, kind=_Rank, config=EngineConfig, **settings):
        config = config(model=str(folder), **{"kv_cache_memory_bytes": 64 << 20} | settings)
        layout = read_layout(config)
        self.leaders = [rank for rank in range(layout.size) if layout.leads(rank)]
        self.placement = Shard(read_card(config).spec, layout, 0).first_placement()
        self.processes, self._commands, self._outputs = [], [], []
        self._store, self._commits, self._unfinished = os.memfd_create("store"), 0, set()
        hosts, secret = tuple(hosts or "a" * layout.size), secrets.token_bytes(32)
        for rank in range(layout.size):
            meeting = Meeting(rank, hosts, "127.0.0.1", f"/proc/{os.getpid()}/fd/{self._store}", secret)
            (ours, theirs), (outputs, emit) = CONTEXT.Pipe(), CONTEXT.Pipe(duplex=False)
            process = CONTEXT.Process(
                target=_serve, args=(kind, config, meeting, ops, patience, theirs, emit), daemon=True
            )
            process.start()
            self.processes.append(process), self._commands.append(ours), self._outputs.append(outputs)

    def __enter__(self):
        try:
            self.numerics = self.call("start")[0]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        os.close(self._store)

    def call(self, method, *arguments, ranks=None):
        links = [self._commands[rank] for rank in ranks] if ranks else self._commands
        for link in links:
            link.send((method, arguments))
        answers = {}
        while len(answers) < len(links):
            for link in wait(links):
                answers[link] = _raising(link.recv())
        return [answers[link] for link in links]

    def add(self, *requests, lanes=None):
        leaders = self.leaders[:lanes]
        self._unfinished |= {request.id for request in requests}
        for nth, rank in enumerate(leaders):
            self.call("add", list(requests[nth :: len(leaders)]), ranks=[rank])

    def collect(self, between=int):
        """Every request's outputs, by id. `between` is called after each step's."""
        outputs = defaultdict(list)
        while self._unfinished:
            for link in wait([self._outputs[rank] for rank in self.leaders]):
                for output in _raising(link.recv()):
                    outputs[output.id].append(output)
                    self._unfinished -= {output.id} if output.finish else set()
            between()
        return outputs

    def run(self, *requests, lanes=None):
        self.add(*requests, lanes=lanes)
        return self.collect()

    def move(self, target):
        for placement in rounds(self.placement, target):
            self.call("stage", placement)
            self._commits += 1
            self.call("commit", self._commits)
            self.placement = placement


def _raising(answer):
    if isinstance(answer, Exception):
        raise answer
    return answer


def expert_counts(runner):
    return runner.model.experts.counts.numpy() if runner.model.experts else None


def placement_in_use(runner):
    """Read back from the table that routes the tokens, for the rank's layers."""
    store = runner.model.experts
    slots = np.full(store.placement.shape, -1)
    for layer, expert in np.ndindex(store.copies.shape[:2]):
        count, *own = store.copies[layer, expert].tolist()
        slots[layer].flat[own[:count]] = expert
    return store.shard.sparse, slots


def put_adapters(stored, runner):
    bank = runner.model.adapters
    for slot, (adapter, path) in enumerate(stored):
        bank.put(slot, bank.pack(open_adapter(path, adapter)))


def pairs_computed(runner):
    return runner.ops.pairs


def model_hash(runner):
    return runner.model_hash


def shrink_socket_buffers(runner):
    for link in runner.group.broadcast.links.values():
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)


def weight_bytes(runner):
    return runner.model.weight_bytes()
