"""Finds the cores and memory that this process may use, from its CPU affinity, its cgroup and the NUMA topology."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class CpuTopology:
    """The CPUs on which this process is allowed to run."""

    numa_nodes: tuple[frozenset[int], ...]  # the allowed CPUs of each NUMA node
    core_nodes: tuple[int, ...]  # the node of each allowed physical core, in node order
    cgroup_quota_cores: int | None  # whole cores' worth of time that the cgroup grants

    @property
    def num_usable_cores(self) -> int:
        return min(len(self.core_nodes), self.cgroup_quota_cores or len(self.core_nodes))

    def thread_affinities(self, index: int, count: int, threads: int | None = None) -> list[frozenset[int] | None]:
        """Returns the CPUs on which each thread of engine `index` of `count` may run, or None for any.

        Engines take equal runs of cores, so that each spans as few NUMA nodes as it can. A thread is bound to its node
        but not to a core, which lets the OS scheduler move it away from other processes.
        """
        if not threads:
            usable = self.num_usable_cores
            threads = max(1, usable * (index + 1) // count - usable * index // count)
        if len(self.numa_nodes) == 1:
            return [None] * threads
        first = len(self.core_nodes) * index // count
        stop = max(first + 1, len(self.core_nodes) * (index + 1) // count)
        nodes = self.core_nodes[first:stop]
        return [self.numa_nodes[nodes[thread * len(nodes) // threads]] for thread in range(threads)]


def read_cpu_topology(root: Path = Path("/"), allowed: set[int] | None = None) -> CpuTopology:
    """Reads the topology of the `allowed` CPUs, by default this process's, from /sys and /proc under `root`."""
    if allowed is None:
        all_cpus = set(range(os.cpu_count() or 1))
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else all_cpus
    system = root / "sys/devices/system"
    node_cpus = (_cpu_list(path) & allowed for path in sorted(system.glob("node/node*/cpulist")))
    nodes = tuple(filter(None, node_cpus)) or (frozenset(allowed),)
    cores: list[int] = []
    for node, cpus in enumerate(nodes):
        # Hyperthreads share the units that the kernels keep full, so a core counts once.
        siblings = {_cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list") | {cpu} for cpu in cpus}
        cores += [node] * len(siblings)
    return CpuTopology(nodes, tuple(cores), _cpu_quota(root))


def free_memory(root: Path = Path("/")) -> int:
    """Returns the bytes that this process could still allocate, within the limits of the host and of its cgroups."""
    free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            # File pages are given up on demand, so only anonymous and shared memory counts as used.
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            names = ("anon", "shmem") if "anon" in stats else ("total_rss", "total_shmem")
            free = min(free, int(limit) - sum(int(stats.get(name, 0)) for name in names))
    return free


def _cpu_quota(root: Path) -> int | None:
    """Returns the smallest CPU quota of this process's cgroups in whole cores, or None if there is none."""
    quotas = []
    for group in _cgroups(root, "cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit():
            quotas.append(max(1, math.floor(int(quota) / int(period))))
    return min(quotas, default=None)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the directories of this process's cgroup and of its ancestors, under cgroup v2 or v1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in [group, *group.parents])


def _cpu_list(path: Path) -> frozenset[int]:
    """Reads a file that lists CPUs in Linux's notation, such as `0-3,8`."""
    spans = [part.split("-") for part in _read(path).split(",") if part]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def _read(path: Path) -> str:
    """Returns a file's text, or an empty string if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
