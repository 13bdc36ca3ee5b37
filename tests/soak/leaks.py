"""What a fleet at rest must not hold: pages, stray processes, and more memory or descriptors than it had."""

import asyncio
import contextlib
import statistics
import time
from collections import defaultdict

import psutil

from tests.soak.fleet import GATEWAYS, processes, role_of

SLACK_BYTES = 16 << 20
SLACK_DESCRIPTORS = 16  # that a process may gain over the second half of its life
MIN_LIFETIME_SECONDS = 120  # seconds; a younger process is still filling its pools
GRACE_SECONDS = 60
ROLES = {"launcher", "gateway", "controller", "replica", "rank", "grammar checker", "watchdog"}


async def find_leaks(fleet):
    """Describes what the fleet still holds. Call it when no request is open and no fault is under way."""
    deadline = None
    while True:
        try:
            replicas = await fleet.settled()
        except TimeoutError:
            return ["the fleet never came to rest"]
        listed = {pid for replica in replicas for pid in replica["pids"]}
        found = [
            f"replica {replica['id']} holds {replica['running'] + replica['waiting']} requests "
            f"and {replica['kv_usage']:%} of its pages"
            for replica in replicas
            if replica["running"] or replica["waiting"] or replica["kv_usage"]
        ]
        roles = {process: role_of(title) for process, title in processes().items()}
        found += describe_stray_processes(
            {p: role for p, role in roles.items() if role in ("replica", "rank") and p.pid not in listed}
        )
        for role, wanted in {"gateway": GATEWAYS, "watchdog": GATEWAYS, "controller": 1}.items():
            if (count := [*roles.values()].count(role)) != wanted:
                found.append(f"there are {count} {role}s")
        deadline = deadline or time.monotonic() + GRACE_SECONDS
        if not found or time.monotonic() > deadline:
            return found
        await asyncio.sleep(0.5)


def describe_stray_processes(roles):
    return [f"a {role} is left, as process {process.pid}" for process, role in roles.items() if role]


class ResourceGrowthTracker:
    """Samples each process's memory and file descriptors, to find those that keep growing."""

    def __init__(self):
        self._readings = defaultdict(list)  # by role and process: the time, private bytes and descriptors

    async def watch(self):
        while True:
            for process, title in processes().items():
                with contextlib.suppress(psutil.Error):
                    if role := role_of(title):
                        memory = process.memory_info()
                        reading = time.monotonic(), memory.rss - memory.shared, process.num_fds()
                        self._readings[role, process].append(reading)
            await asyncio.sleep(3)

    def gains(self):
        """For each role: the longest life, and the most bytes and descriptors that any process gained."""
        gains = {}
        for (role, _), readings in self._readings.items():
            if (life := readings[-1][0] - readings[0][0]) >= MIN_LIFETIME_SECONDS:
                tenth = len(readings) // 10
                middle = len(readings) // 2
                before = readings[middle - tenth : middle]
                after = readings[-tenth:]
                figures = [life, *(_median(after, column) - _median(before, column) for column in (1, 2))]
                gains[role] = list(map(max, figures, gains.get(role, figures)))
        return gains

    def curve(self, role):
        """Returns the private MiB of that role's longest-lived process, in each tenth of its life."""
        lives = [
            readings
            for (process_role, _), readings in self._readings.items()
            if process_role == role and len(readings) >= 10
        ]
        readings = max(lives, key=len, default=[])
        tenths = [readings[n * len(readings) // 10 : (n + 1) * len(readings) // 10] for n in range(10)]
        return [round(_median(tenth, 1) / 2**20, 1) for tenth in tenths if tenth]

    def leaks(self):
        return [
            f"a {role} gained {size / 2**20:.0f} MiB and {descriptors:.0f} descriptors"
            for role, (_, size, descriptors) in self.gains().items()
            if size > SLACK_BYTES or descriptors > SLACK_DESCRIPTORS
        ]


def _median(readings, column):
    return statistics.median(reading[column] for reading in readings)
