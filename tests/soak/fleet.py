"""The fleet under test, as its operator and its machine see it."""

import asyncio
import contextlib
import time
from collections import Counter

import aiohttp
import psutil

from tests.soak.traffic import BROKEN_CONNECTION, TIMEOUT_SECONDS

GATEWAYS = 2


class SoakFleet:
    """An operator's client of the fleet, used as an asynchronous context manager."""

    def __init__(self, server):
        timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
        connector = aiohttp.TCPConnector(limit=0)
        self.session = aiohttp.ClientSession(f"http://127.0.0.1:{server.port}", connector=connector, timeout=timeout)
        self.refusals = Counter()  # of control calls, by status

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.session.close()

    async def call_admin(self, path, body=None):
        """Calls a control route, and again while the controller is away, the disk is full or a gateway is lost."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                async with self.session.request("GET" if body is None else "POST", path, json=body) as reply:
                    if reply.ok:
                        return await reply.json()
                    self.refusals[reply.status] += 1
                    if reply.status not in (503, 507) or time.monotonic() > deadline:
                        raise RuntimeError(f"{path} answered {reply.status}: {await reply.text()}")
            except BROKEN_CONNECTION:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.5)

    async def model(self):
        return (await self.call_admin("/admin/status"))["models"][0]

    async def ready(self):
        return [replica for replica in (await self.model())["replicas"] if replica["state"] == "ready"]

    async def settled(self):
        """Returns the replicas, once they match the target. It lifts quarantines, which would last ten minutes."""
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while True:
                status = await self.call_admin("/admin/status")
                for node in status["nodes"]:
                    if node["state"] == "quarantined":
                        await self.call_admin("/admin/undrain", {"node": node["id"]})
                model = status["models"][0]
                states = [(replica["state"], replica["outdated"]) for replica in model["replicas"]]
                if states == [("ready", False)] * model["desired_replicas"] and not model["changing"]:
                    return model["replicas"]
                await asyncio.sleep(0.5)


def processes():
    """Returns this process's descendants, with their titles. It must be a subreaper, or orphans would be missed."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                found[process] = " ".join(process.cmdline())
    return found


def role_of(title):
    """Returns the role of one of Shoal's processes, or None for any other process."""
    if title.startswith("ray::ServeReplica"):
        return "gateway" if ":Gateway" in title else "replica"
    if " -m shoal.engine.sampling.grammar " in title:
        return "grammar checker"
    if " -m shoal.actors.gateway.watchdog " in title:
        return "watchdog"
    roles = {"ray::Worker": "rank", "ray::Controller": "controller", "ray::ConversationActor": "conversations"}
    return "launcher" if " -m shoal serve " in title else roles.get(title.partition(".")[0].strip())
