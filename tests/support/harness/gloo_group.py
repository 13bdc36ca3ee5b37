"""The members of a gloo group as plain processes, for tests of what ranks exchange without a model."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
from torch import distributed as dist

from shoal.kernels.distributed.peers import RankPeers
from tests.support.harness.rank_processes import PROCESS_CONTEXT


def _serve(rank, size, path, link):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(path)
    store.set_timeout(timedelta(hours=1))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(hours=1))
    for call, (work, ranks, hosts, arguments) in enumerate(iter(link.recv, None)):
        group = dist.new_group(list(range(ranks)))
        try:
            if rank < ranks:
                work(RankPeers(dist.PrefixStore(f"call-{call}", store), group, list(range(ranks)), hosts), *arguments)
            link.send(None)
        except BaseException:
            link.send(f"rank {rank}: {traceback.format_exc()}")


class GlooGroupProcesses:
    """Runs functions that take a `Peers` and make assertions, on every member at once."""

    def __init__(self, size):
        self._store = os.memfd_create("store")
        self._links = []
        self._processes = []
        for rank in range(size):
            ours, theirs = PROCESS_CONTEXT.Pipe()
            path = f"/proc/{os.getpid()}/fd/{self._store}"
            process = PROCESS_CONTEXT.Process(target=_serve, args=(rank, size, path, theirs), daemon=True)
            process.start()
            self._links.append(ours)
            self._processes.append(process)

    def run(self, work, *arguments, hosts="aaaa"):
        """`hosts` has a letter for each member that takes part. After a failure the members are of no more use."""
        for link in self._links:
            link.send((work, len(hosts), list(hosts), arguments))
        waiting = set(self._links)
        while waiting:
            for link in multiprocessing.connection.wait(waiting):
                failure = link.recv()
                if failure:
                    self.close()
                    raise AssertionError(failure)
                waiting.remove(link)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            os.close(self._store)
        self._processes = []
