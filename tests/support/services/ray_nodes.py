"""A Ray cluster of several nodes on this machine, held by a process of its own."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from shoal.cluster.embedded import private_environment
from tests.support.services.server import serving


class LocalRayCluster:
    """Controls a cluster whose head has room for no rank, and whose two workers each fit two ranks of a small model."""

    def __init__(self, holder, plugin):
        self._holder = holder
        self.plugin = plugin
        self.address, self._environment = json.loads(holder.stdout.readline())

    def serving(self, model, *flags, **options):
        flags = ["--device", "sticky", "--kv-cache-memory-bytes", "48MiB", "--rank-timeout", 5, *flags]
        return serving(model, *flags, "--ray-address", self.address, env=self._environment, **options)

    def kill_controller(self):
        holder = psutil.Process(self._holder.pid)
        titled = (p for p in psutil.process_iter(["cmdline"]) if "ray::Controller" in str(p.info["cmdline"])[:20])
        next(process for process in titled if holder in process.parents()).kill()

    def ask(self, *command):
        """Sends a command to the process that holds the cluster, and returns its answer."""
        print(*command, file=self._holder.stdin, flush=True)
        return json.loads(self._holder.stdout.readline())


@contextlib.contextmanager
def ray_nodes(plugin):
    """Starts a `LocalRayCluster`. `plugin` is an empty folder, in which the sticky device is installed."""
    shutil.copy(Path(__file__).with_name("sticky.py"), plugin)
    metadata = plugin / "sticky-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: sticky\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[shoal.devices]\nsticky = sticky:DEVICE\n")
    environment = os.environ | {"PYTHONPATH": str(plugin), "STICKY": str(plugin)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-m", __name__], cwd=Path(__file__).parents[3], env=environment, **pipes
    ) as holder:
        yield LocalRayCluster(holder, plugin)


def _hold(folder):
    """Runs the cluster, and carries out the commands that arrive on stdin until it closes."""
    os.environ.update(private_environment(Path(folder)), RAY_TMPDIR=folder)
    import ray
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 0, "memory": 1000 << 20, "object_store_memory": 80 << 20, "resources": {"TPU": 0}}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False, "memory": 1 << 20})
    workers = [cluster.add_node(**node) for _ in range(2)]
    print(json.dumps([cluster.address, dict(os.environ)]), flush=True)
    for command, *arguments in map(str.split, sys.stdin):
        answer = None
        if command == "kill":
            cluster.remove_node(next(w for w in workers if [w.node_id] == arguments), allow_graceful=False)
        elif command == "add":
            workers.append(cluster.add_node(**node | {"memory": int(*arguments or [1000]) << 20}))
        else:
            ray.init(cluster.address, log_to_driver=False, ignore_reinit_error=True)
            answer = ray.util.list_named_actors(all_namespaces=True)
        print(json.dumps(answer), flush=True)
    ray.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        _hold(folder)
