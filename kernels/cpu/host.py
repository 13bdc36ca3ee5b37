"""What this process may use of the machine: cores by affinity, cgroup and NUMA node, and memory."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class CpuTopology:
    numa_nodes: tuple[frozenset[int], ...]  # the allowed CPUs of each NUMA node
    core_nodes: tuple[int, ...]  # the node of each allowed physical core, in node order
    cgroup_quota_cores: int | None  # whole cores' worth of time that the cgroup grants

    @property
    def num_usable_cores(self) -> int:
        return min(len(self.core_nodes), self.cgroup_quota_cores or len(self.core_nodes))

    def thread_affinities(self, index: int, count: int, threads: int | None = None) -> list[frozenset[int] | None]:
        """Where each thread of engine `index` of `count` may run.

        Engines take equal runs of cores, so one spans as few nodes as it can. A thread is held to
        its node but not to a core, which leaves the kernel free to dodge other processes.
        """
        threads = threads or max(
            1, self.num_usable_cores * (index + 1) // count - self.num_usable_cores * index // count
        )
        if len(self.numa_nodes) == 1:
            return [None] * threads
        first = len(self.core_nodes) * index // count
        mine = self.core_nodes[first : max(first + 1, len(self.core_nodes) * (index + 1) // count)]
        return [self.numa_nodes[mine[thread * len(mine) // threads]] for thread in range(threads)]


def read_cpu_topology(root: Path = Path("/"), allowed: set[int] | None = None) -> CpuTopology:
    if allowed is None:
        everywhere = set(range(os.cpu_count() or 1))
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else everywhere
    system = root / "sys/devices/system"
    listed = (_cpu_list(path) & allowed for path in sorted(system.glob("node/node*/cpulist")))
    nodes = tuple(filter(None, listed)) or (frozenset(allowed),)
    cores: list[int] = []
    for node, cpus in enumerate(nodes):
        # Hyperthreads share the units that the kernels keep full, so a core counts once.
        siblings = {_cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list") | {cpu} for cpu in cpus}
        cores += [node] * len(siblings)
    return CpuTopology(nodes, tuple(cores), _cpu_quota(root))


def free_memory(root: Path = Path("/")) -> int:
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
    quotas = []
    for group in _cgroups(root, "cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit():
            quotas.append(max(1, math.floor(int(quota) / int(period))))
    return min(quotas, default=None)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, under cgroup v2 or v1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in [group, *group.parents])


def _cpu_list(path: Path) -> frozenset[int]:
    """Parses the kernel's form, such as `0-3,8`."""
    spans = [part.split("-") for part in _read(path).split(",") if part]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
