"""One rank's view of a process group, with helpers for exchanging values and sharing memory at start-up."""

import contextlib
import itertools
import json
import mmap
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

COLLECTIVE_TIMEOUT_SECONDS = 300  # no collective waits longer. A replica's supervisor gives up much sooner


class RankPeers:
    """A group of ranks that communicate with each other. All of them must make the same calls in the same order.

    `ranks` and `hosts` give the global rank and the host of each rank in the group.
    """

    def __init__(self, store: dist.Store, group: dist.ProcessGroup | None, ranks: list[int], hosts: list[str]) -> None:
        self.group = group
        self.ranks = ranks
        self.hosts = hosts
        self.rank_in_group = ranks.index(dist.get_rank())
        self.world_size = len(ranks)
        self._store = store
        self._calls = itertools.count()  # numbers the exchanges, so that each has different keys in the store

    @property
    def is_single_host(self) -> bool:
        return len(set(self.hosts)) == 1

    def all_gather_json(self, value: Any) -> list[Any]:
        """Returns every rank's value, passed through JSON. It is for start-up, so it waits out a slow load."""
        call = next(self._calls)
        self._store.set(f"{call}/{self.rank_in_group}", json.dumps(value))
        return [json.loads(self._store.get(f"{call}/{index}")) for index in range(self.world_size)]

    @contextlib.contextmanager
    def store_timeout(self, seconds: float) -> Iterator[None]:
        """Shortens the waits on the store, torch's own included, for work that may fail on one rank alone."""
        before = self._store.timeout  # type: ignore[attr-defined]
        self._store.set_timeout(timedelta(seconds=seconds))
        try:
            yield
        finally:
            self._store.set_timeout(before)

    def all_gather(self, gathered: Tensor, local: Tensor, async_op: bool = False) -> Any:
        """Fills `gathered` with every rank's tensor, one after another. With `async_op` it returns torch's `Work`."""
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.11 has only the second
        return gather(gathered, local, self.group, async_op)

    def share_memory(self, size: int) -> mmap.mmap | None:
        """Returns `size` zeroed bytes that the first rank shares with the ranks on its host, or None on other hosts.

        The memory has no name in any file system, so it is freed when its last user exits, even by a crash.
        """
        path = None
        if self.rank_in_group == 0:
            descriptor = os.memfd_create("shoal")
            os.ftruncate(descriptor, size)
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        path = self.all_gather_json(path)[0]
        memory = None
        if self.hosts[self.rank_in_group] == self.hosts[0]:
            with open(path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
        self.all_gather_json(None)  # a barrier: the descriptor must stay open until every rank has mapped it
        if self.rank_in_group == 0:
            os.close(descriptor)
        return memory

    def share_tensor(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Returns zeros [rows, width] in memory that all the ranks share. They must be on one host."""
        memory = self.share_memory(rows * width * dtype.itemsize)
        return torch.frombuffer(memory, dtype=dtype).view(rows, width)
