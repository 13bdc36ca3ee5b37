"""Reading a machine's limits, from copies of the files that the kernel would show."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.kernels.cpu import native
from shoal.kernels.cpu.host import free_memory, read_cpu_topology


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


# Two nodes of four cores; CPU n + 8 is the hyperthread of CPU n.
TWO_SOCKETS = {
    "sys/devices/system/node/node0/cpulist": "0-3,8-11",
    "sys/devices/system/node/node1/cpulist": "4-7,12-15",
} | {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
NODES = frozenset({0, 1, 2, 3, 8, 9, 10, 11}), frozenset({4, 5, 6, 7, 12, 13, 14, 15})


def test_one_engine_gets_a_thread_per_physical_core_and_two_get_a_node_each(tmp_path):
    host = read_cpu_topology(machine(tmp_path, TWO_SOCKETS), set(range(16)))
    assert host.thread_affinities(0, 1) == [NODES[0]] * 4 + [NODES[1]] * 4
    assert [host.thread_affinities(i, 2) for i in range(2)] == [[NODES[0]] * 4, [NODES[1]] * 4]
    assert [host.thread_affinities(i, 20) for i in (0, 19)] == [[NODES[0]], [NODES[1]]]
    assert host.thread_affinities(0, 1, threads=2) == list(NODES)


def test_affinity_limits_the_cores(tmp_path):
    assert read_cpu_topology(machine(tmp_path, TWO_SOCKETS), {4, 5, 12}).thread_affinities(0, 1) == [None, None]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            "sys/fs/cgroup/a/cpu.max": "350 100",
        },
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/hidden\n3:pids:/",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_cgroup_quota_limits_the_threads(tmp_path, files):
    assert len(read_cpu_topology(machine(tmp_path, TWO_SOCKETS | files), set(range(16))).thread_affinities(0, 1)) == 3


def test_a_cgroup_limits_memory_and_its_file_cache_counts_as_free(tmp_path):
    files = {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": "5000",
        "sys/fs/cgroup/memory.stat": "anon 1000\nfile 3500\nshmem 500",
    }
    assert free_memory(machine(tmp_path, files)) == 3500


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_threads_are_bound_to_their_cpus():
    first, last = (frozenset({pick(os.sched_getaffinity(0))}) for pick in (min, max))

    def start():
        before = set(os.listdir("/proc/self/task"))
        pool = native.NativeThreadPool(native.load_library("portable"), [first, last])
        (worker,) = set(os.listdir("/proc/self/task")) - before
        return pool, os.sched_getaffinity(0), os.sched_getaffinity(int(worker))

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(start).result()[1:] == (first, last)
