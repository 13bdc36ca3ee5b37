"""The ranks of a gloo group as plain processes, for tests of what ranks exchange without a model."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
from torch import distributed as dist

from shoal.kernels.distributed.peers import RankPeers
from tests.support.harness.rank_processes import PROCESS_CONTEXT


def _serve(rank, size, path, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(path)
    store.set_timeout(timedelta(hours=1))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(hours=1))
    for call, (work, ranks, hosts, arguments) in enumerate(iter(connection.recv, None)):
        group = dist.new_group(list(range(ranks)))
        try:
            if rank < ranks:
                work(RankPeers(dist.PrefixStore(f"call-{call}", store), group, list(range(ranks)), hosts), *arguments)
            connection.send(None)
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")


class GlooGroupProcesses:
    """Runs functions that take a `RankPeers` and make assertions, on every rank at once."""

    def __init__(self, size):
        self._store = os.memfd_create("store")
        self._connections = []
        self._processes = []
        for rank in range(size):
            parent_end, child_end = PROCESS_CONTEXT.Pipe()
            path = f"/proc/{os.getpid()}/fd/{self._store}"
            process = PROCESS_CONTEXT.Process(target=_serve, args=(rank, size, path, child_end), daemon=True)
            process.start()
            self._connections.append(parent_end)
            self._processes.append(process)

    def run(self, work, *arguments, hosts="aaaa"):
        """Calls `work` on one rank for each letter of `hosts`, which names its host. A failure closes the group."""
        for connection in self._connections:
            connection.send((work, len(hosts), list(hosts), arguments))
        waiting = set(self._connections)
        while waiting:
            for connection in multiprocessing.connection.wait(waiting):
                failure = connection.recv()
                if failure:
                    self.close()
                    raise AssertionError(failure)
                waiting.remove(connection)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            os.close(self._store)
        self._processes = []
