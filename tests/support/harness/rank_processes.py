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

from shoal.actors.policies.expert_placement import split_into_rounds
from shoal.actors.replica.engine_server import EngineServer
from shoal.configs.engine import EngineConfig
from shoal.configs.layout import read_parallel_layout
from shoal.engine.distributed.expert_moves import stage_expert_moves
from shoal.engine.distributed.parallel_state import Rendezvous
from shoal.engine.loop import EngineLoop
from shoal.engine.worker import runner
from shoal.kernels.distributed import peers
from shoal.models.config import read_model_config
from shoal.models.lora.file import open_adapter
from shoal.models.shard import ModelShard

PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    [__name__, "shoal.kernels.cpu.backend", "shoal.actors.replica.worker", "transformers.modeling_utils"]
)


class _EngineLoopRank:
    def __init__(self, config, rendezvous, outputs):
        size = len(rendezvous.hosts)
        self.loop = EngineLoop(config, (rendezvous.rank, size), outputs.send, rendezvous if size > 1 else None)
        self.loop.ended.add_done_callback(lambda ended: outputs.send(ended.exception()))

    def start(self):
        self.runner = self.loop.started.result()
        return self.runner.numerics

    def add(self, requests):
        self.loop.add_requests(requests)

    def ask(self, question):
        return question(self.runner)

    def stats(self):
        return self.loop.stats

    def offer(self, slots):
        self.loop.lora_slots.set_slots(slots)

    def stage(self, placement):
        store = self.runner.model.expert_store
        flip = (
            stage_expert_moves(
                store, self.runner.parallel_state.expert_transfer_group, placement[store.shard.moe_layers]
            )
            if store
            else int
        )
        self.flipped = self.runner.stage_change(flip)

    def commit(self, count):
        self.loop.submit(lambda worker: worker.apply_changes_up_to(count))
        return self.flipped.result()


class ServingRank:
    """As a replica has it: behind its sockets."""

    def __init__(self, config, rendezvous, outputs):
        self._loop, self._arguments = (
            asyncio.new_event_loop(),
            (config, (rendezvous.rank, len(rendezvous.hosts)), rendezvous),
        )
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def start(self):
        async def listen():
            self._server = EngineServer(*self._arguments)
            return await self._server.listen("127.0.0.1")

        self._started = asyncio.run_coroutine_threadsafe(listen(), self._loop).result()
        return self._server.engine_loop.started.result().numerics

    def ask_started(self):
        return self._started

    def meet(self, endpoints):
        self._server.page_server.engine_endpoints = endpoints

    def stats(self):
        return self._server.engine_loop.stats


def _serve(kind, config, rendezvous, make_backend, patience, commands, outputs):
    torch.set_num_threads(1)
    peers.COLLECTIVE_TIMEOUT_SECONDS = patience
    if make_backend:
        runner.open_device = lambda *_: make_backend()
    rank = kind(config, rendezvous, outputs)
    while True:
        method, arguments = commands.recv()
        try:
            commands.send(getattr(rank, method)(*arguments))
        except Exception as error:
            error.add_note(traceback.format_exc())
            commands.send(error)


class RankProcesses:
    """`hosts` has a letter for each rank's machine. `ops` makes a backend in place of the config's."""

    def __init__(
        self, folder, hosts=None, make_backend=None, patience=100, kind=_EngineLoopRank, config=EngineConfig, **settings
    ):
        config = config(model=str(folder), **{"kv_cache_memory_bytes": 64 << 20} | settings)
        layout = read_parallel_layout(config)
        self.leaders = [rank for rank in range(layout.world_size) if layout.is_leader(rank)]
        self.placement = ModelShard(read_model_config(config).spec, layout, 0).initial_placement()
        self.processes, self._commands, self._outputs = [], [], []
        self._store, self._commits, self._unfinished = os.memfd_create("store"), 0, set()
        hosts, secret = tuple(hosts or "a" * layout.world_size), secrets.token_bytes(32)
        for rank in range(layout.world_size):
            rendezvous = Rendezvous(rank, hosts, "127.0.0.1", f"/proc/{os.getpid()}/fd/{self._store}", secret)
            (ours, theirs), (outputs, emit) = PROCESS_CONTEXT.Pipe(), PROCESS_CONTEXT.Pipe(duplex=False)
            process = PROCESS_CONTEXT.Process(
                target=_serve, args=(kind, config, rendezvous, make_backend, patience, theirs, emit), daemon=True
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
        connections = [self._commands[rank] for rank in ranks] if ranks else self._commands
        for connection in connections:
            connection.send((method, arguments))
        answers = {}
        while len(answers) < len(connections):
            for connection in wait(connections):
                answers[connection] = _raising(connection.recv())
        return [answers[connection] for connection in connections]

    def add(self, *requests, num_engines=None):
        leaders = self.leaders[:num_engines]
        self._unfinished |= {request.id for request in requests}
        for nth, rank in enumerate(leaders):
            self.call("add", list(requests[nth :: len(leaders)]), ranks=[rank])

    def collect(self, between=int):
        """Every request's outputs, by id. `between` is called after each step's."""
        outputs = defaultdict(list)
        while self._unfinished:
            for connection in wait([self._outputs[rank] for rank in self.leaders]):
                for output in _raising(connection.recv()):
                    outputs[output.id].append(output)
                    self._unfinished -= {output.id} if output.finish_reason else set()
            between()
        return outputs

    def run(self, *requests, num_engines=None):
        self.add(*requests, num_engines=num_engines)
        return self.collect()

    def move(self, target):
        for placement in split_into_rounds(self.placement, target):
            self.call("stage", placement)
            self._commits += 1
            self.call("commit", self._commits)
            self.placement = placement


def _raising(answer):
    if isinstance(answer, Exception):
        raise answer
    return answer


def expert_counts(runner):
    return runner.model.expert_store.token_counts.numpy() if runner.model.expert_store else None


def placement_in_use(runner):
    """Read back from the table that routes the tokens, for the rank's layers."""
    store = runner.model.expert_store
    slots = np.full(store.placement.shape, -1)
    for layer, expert in np.ndindex(store.copy_table.shape[:2]):
        count, *own = store.copy_table[layer, expert].tolist()
        slots[layer].flat[own[:count]] = expert
    return store.shard.moe_layers, slots


def put_adapters(stored, runner):
    bank = runner.model.lora_bank
    for slot, (adapter, path) in enumerate(stored):
        bank.set_slot(slot, bank.pack(open_adapter(path, adapter)))


def pairs_computed(runner):
    return runner.backend.pairs


def model_hash(runner):
    return runner.model_hash


def shrink_socket_buffers(runner):
    for connection in runner.parallel_state.broadcast.sockets.values():
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)


def weight_bytes(runner):
    return runner.model.weight_bytes()
