"""The ranks that take part in one kind of exchange, as one of them sees them."""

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
    """All the members make the same calls in the same order. `ranks` and `hosts` have an entry for each."""

    def __init__(self, store: dist.Store, group: dist.ProcessGroup | None, ranks: list[int], hosts: list[str]) -> None:
        self.group, self.ranks, self.hosts = group, ranks, hosts
        self.rank_in_group, self.world_size = ranks.index(dist.get_rank()), len(ranks)
        self._store, self._calls = store, itertools.count()

    @property
    def is_single_host(self) -> bool:
        return len(set(self.hosts)) == 1

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every member's value, as JSON carries it. For start-up: it waits for as long as loading may take."""
        call = next(self._calls)
        self._store.set(f"{call}/{self.rank_in_group}", json.dumps(value))
        return [json.loads(self._store.get(f"{call}/{index}")) for index in range(self.world_size)]

    @contextlib.contextmanager
    def store_timeout(self, seconds: float) -> Iterator[None]:
        """Shortens the waits on the store, torch's own included, for work that may fail on one member alone."""
        before = self._store.timeout  # type: ignore[attr-defined]
        self._store.set_timeout(timedelta(seconds=seconds))
        try:
            yield
        finally:
            self._store.set_timeout(before)

    def all_gather(self, gathered: Tensor, own: Tensor, async_op: bool = False) -> Any:
        """Fills `gathered` with every member's tensor, one after another. With `async_op` it gives torch's `Work`."""
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.11 has only the second
        return gather(gathered, own, self.group, async_op)

    def share_memory(self, size: int) -> mmap.mmap | None:
        """Zeroes that the first member shares with those on its host; None for the others.

        The memory has no name in any file system, so it goes with its last user, however that one ends.
        """
        if self.rank_in_group == 0:
            os.ftruncate(owned := os.memfd_create("shoal"), size)
        path = self.all_gather_json(f"/proc/{os.getpid()}/fd/{owned}" if self.rank_in_group == 0 else None)[0]
        memory = None
        if self.hosts[self.rank_in_group] == self.hosts[0]:
            with open(path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
        self.all_gather_json(None)
        if self.rank_in_group == 0:
            os.close(owned)
        return memory

    def share_tensor(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        memory = self.share_memory(rows * width * dtype.itemsize)
        return torch.frombuffer(memory, dtype=dtype).view(rows, width)
