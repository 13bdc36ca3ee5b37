"""Several hosts on one machine: each has its own network, processes, home and sshd. It needs root."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from huggingface_hub import constants as hub

from tests.support.services.server import wait_for

NETWORK = "192.0.2"  # reserved for documentation, and what cluster/hosts.yaml comes with

BOOT = """
mount --bind {home}/passwd /etc/passwd && mount --bind {home}/shadow /etc/shadow
mount -t tmpfs none /run && mkdir /run/sshd
hostname {name}
read -r wired
ip link set lo up && ip address add {address}/24 dev eth0 && ip link set eth0 up && ip route add default dev eth0
/usr/sbin/sshd -D -e -f {home}/sshd_config &
while :; do wait; done
"""


def run_command(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


class NamespacedHost:
    """One simulated host: Linux namespaces with an sshd, joined to the bridge that `namespaced_hosts` makes."""

    def __init__(self, folder, number, key, memory):
        self.address = f"{NETWORK}.{number}"
        self._link = f"to{number}"
        self.home = folder / str(number)
        # There is no network to install from, so `make setup` finds its work done.
        (self.home / "shoal").mkdir(parents=True)
        (self.home / "shoal/.venv").symlink_to(sys.prefix)
        variables = {
            "HF_HUB_CACHE": hub.HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
            "RAY_TMPDIR": self.home,
            "RAY_OVERRIDE_RESOURCES": json.dumps({"memory": memory, "TPU": 0}),
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": 100 << 20,
        }
        (self.home / ".bashrc").write_text("".join(f"export {k}={shlex.quote(str(v))}\n" for k, v in variables.items()))
        others = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")]
        (self.home / "passwd").write_text("\n".join([f"root:x:0:0::{self.home}:/bin/bash", *others, ""]))
        (self.home / "shadow").write_text("root:*:::::::\n")
        (self.home / "sshd_config").write_text(f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\n")

        boot = BOOT.format(home=self.home, name=f"host{number}", address=self.address)
        spaces = ["--net", "--pid", "--uts", "--mount-proc", "--fork", "--kill-child"]
        self.process = psutil.Popen(["unshare", *spaces, "bash", "-c", boot], stdin=subprocess.PIPE)
        wait_for(self.process.children)
        run_command("ip", "link", "add", f"to{number}", "type", "veth", "peer", "eth0", "netns", self.process.pid)
        run_command("ip", "link", "set", f"to{number}", "master", "switch", "up")
        self.process.stdin.close()
        wait_for(lambda: self.listens(22))

    def remove(self):
        """Ends the host. Its link is deleted first, since the kernel would take a while to do that."""
        run_command("ip", "link", "delete", self._link)
        self.process.kill()

    def listens(self, port):
        with contextlib.suppress(OSError), socket.create_connection((self.address, port), 1):
            return True
        return False

    def run(self, *command, **options):
        """Runs a command on the host, to its end."""
        spaces = ["--net", "--pid", "--uts", "--mount"]
        return run_command("nsenter", "--target", self.process.children()[0].pid, *spaces, *command, **options)

    def traffic(self):
        """Returns the bytes that the host has received, and those that it has sent."""
        counters = psutil.net_io_counters(pernic=True)[self._link]  # of the switch's end
        return counters.bytes_sent, counters.bytes_recv

    def programs(self):
        """Returns the start of each command line that runs on the host, apart from its shell and ssh."""
        names = []
        for process in self.process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() not in ("bash", "sshd", "ssh"):
                    names.append(" ".join(process.cmdline()[:3]))
        return names


@contextlib.contextmanager
def namespaced_hosts(folder, memory, count):
    """Starts that many hosts, and yields them with the key that logs in to all."""
    assert set(psutil.net_if_addrs()) - {"sit0", "tunl0"} == {"lo"} and os.getppid() == 1, "use `make test-cluster`"
    key = folder / "key"
    run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    run_command("ip", "link", "add", "switch", "type", "bridge")
    run_command("ip", "address", "add", f"{NETWORK}.1/24", "dev", "switch")
    run_command("ip", "link", "set", "switch", "up")
    with contextlib.ExitStack() as stack:
        stack.callback(run_command, "ip", "link", "delete", "switch")
        hosts = []
        for number in range(10, 10 + count):
            hosts.append(NamespacedHost(folder, number, key, memory))
            stack.callback(hosts[-1].remove)
        yield *hosts, key
