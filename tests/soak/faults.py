"""The faults and changes that a soak inflicts. Each returns a line about itself, or None if it found no victim."""

import asyncio
import contextlib
import itertools
import time

import psutil

from tests.soak.fleet import GATEWAYS, processes, role_of
from tests.soak.traffic import ADAPTERS, MODEL_NAME
from tests.soak.verification import VersionChange

MOST_REPLICAS = 3
REPLACEMENT_PATIENCE = 80  # seconds, for a gateway on an overloaded machine
IN_FLIGHT = ("recompute", "keep", "finish")

_numbers = itertools.count(1)


class FaultInjector:
    """Injects faults into a running fleet, and records what the verification needs to know of them."""

    def __init__(self, fleet, nodes, store, models, disk):
        self._fleet = fleet
        self._nodes = nodes
        self._store = store
        self._models = models
        self.versions = {"default": (0, "recompute", 0.0)}  # each label's checkpoint, `in_flight` and end of its push
        self.changes = []
        self.gateway_losses = []  # for each, when it was frozen and when it was seen to be dead
        self.replacement_seconds = []  # from freezing a gateway until another listened
        self._disk = disk
        self._gateway_lock = asyncio.Lock()
        self._disk_lock = asyncio.Lock()
        self._node_lock, self._store_lock, self._weights_lock = (asyncio.Lock() for _ in range(3))

    def menu(self, gentle, spare_controller):
        """Returns the faults to draw from, with their weights. The gentle ones end none of Shoal's processes."""
        mild = {self.push_weights: 3, self.replace_adapter: 3, self.flush_cache: 1}
        mild |= {self.move_experts: 2} if self._models.has_experts else {}
        mild |= {self.kill_store: 1, self.freeze_store: 1, self.freeze_controller: 1, self.stall_replica: 1}
        mild |= {self.stall_gateway: 2} | ({self.fill_disk: 2} if self._disk.is_mounted else {})
        harsh = {self.kill_replica: 2, self.kill_rank: 2, self.freeze_replica: 1, self.freeze_rank: 1}
        harsh |= {self.hang_step: 1, self.kill_node: 1, self.freeze_node: 1, self.kill_raylet: 1}
        harsh |= {self.freeze_gateway: 1} | ({} if spare_controller else {self.kill_controller: 4})
        harsh |= {self.scale: 3, self.drain_node: 1, self.change_settings: 1}
        return mild if gentle else mild | harsh

    # Processes

    async def kill_replica(self, rng):
        return await self._signal_rank(rng, 0, psutil.Process.kill)

    async def kill_rank(self, rng):
        return await self._signal_rank(rng, -1, psutil.Process.kill)

    async def freeze_replica(self, rng):
        """Freezes a replica for good, so that the fleet has to end it."""
        return await self._signal_rank(rng, 0, psutil.Process.suspend)

    async def freeze_rank(self, rng):
        return await self._signal_rank(rng, -1, psutil.Process.suspend)

    async def stall_replica(self, rng):
        """Freezes a replica for long enough that gateways give it up, but not so long that the controller does."""
        if replica := await self._victim(rng):
            return await _freeze(_alive(replica["pids"]), rng.uniform(1.8, 2.8))
        return None

    async def hang_step(self, rng):
        if await self._victim(rng):
            (self._nodes.plugin / "hang").touch()
            return "of whichever replica steps next"
        return None

    async def kill_controller(self, rng):
        controllers = _controllers()
        _signal_each(controllers, psutil.Process.kill)
        return f"{len(controllers)} process" if controllers else None

    async def freeze_controller(self, rng):
        return await _freeze(_controllers(), rng.uniform(1, 10))

    # Gateways

    async def stall_gateway(self, rng):
        """Pauses one with its watchdog, as if its machine had, while the other takes changes that it misses."""
        async with self._gateway_lock:
            if not (gateways := _listening_gateways()):
                return None
            gateway = rng.choice(gateways)
            freezing = asyncio.create_task(_freeze([*gateway.children(), gateway], rng.uniform(1, 8)))
            changes = [asyncio.create_task(change(rng)) for change in (self.replace_adapter, self.push_weights)]
            detail = await freezing
        await asyncio.gather(*changes)
        return detail

    async def freeze_gateway(self, rng):
        """Freezes a gateway for good, so that the fleet has to replace it. Its open calls are lost with it."""
        async with self._gateway_lock:
            if len(before := _listening_gateways()) < GATEWAYS:
                return None
            gateway = rng.choice(before)
            began = time.monotonic()
            gateway.suspend()
            async with asyncio.timeout(REPLACEMENT_PATIENCE):
                while gateway in processes():
                    await asyncio.sleep(0.2)
                self.gateway_losses.append((began, time.monotonic()))
                while len(_listening_gateways()) < GATEWAYS:
                    await asyncio.sleep(0.2)
            self.replacement_seconds.append(round(time.monotonic() - began, 1))
            return f"replaced after {self.replacement_seconds[-1]} s"

    # The state's disk

    async def fill_disk(self, rng):
        """Fills the state's disk for a while. Changes are requested meanwhile, and retried until the disk has room."""
        async with self._disk_lock:
            began = time.monotonic()
            seconds = rng.uniform(3, 20)
            await asyncio.to_thread(self._disk.fill)
            changes = [asyncio.create_task(change(rng)) for change in (self.replace_adapter, self.push_weights)]
            try:
                while time.monotonic() < began + seconds:
                    await asyncio.sleep(0.2)
                    await asyncio.to_thread(self._disk.fill)  # the fleet frees files
            finally:
                self._disk.free()
        await asyncio.gather(*changes)
        return f"for {seconds:.0f} s"

    # Nodes

    async def kill_node(self, rng):
        return await self._lose_node(rng, 0)

    async def kill_raylet(self, rng):
        """Kills only a raylet, so that its replicas and ranks are left to end by themselves."""
        return await self._lose_node(rng, 0, with_children=False)

    async def freeze_node(self, rng):
        """Freezes a node until the fleet has given it up, lets it run on for a while, and then replaces it."""
        return await self._lose_node(rng, rng.uniform(8, 30))

    async def drain_node(self, rng):
        async with self._node_lock:
            if not (replica := await self._victim(rng)):
                return None
            node = {"node": replica["ranks"][0]["node_id"]}
            await self._fleet.call_admin("/admin/drain", node)
            await asyncio.sleep(rng.uniform(5, 25))
            await self._fleet.call_admin("/admin/undrain", node)
            return node["node"][:8]

    # The store

    async def kill_store(self, rng):
        async with self._store_lock:
            self._store.__exit__()
            seconds = rng.uniform(0, 10)
            await asyncio.sleep(seconds)
            await asyncio.to_thread(self._store.__enter__)
            return f"for {seconds:.0f} s"

    async def freeze_store(self, rng):
        async with self._store_lock:
            return await _freeze(_alive([self._store.process.pid]), rng.uniform(1, 15))

    # Changes

    async def push_weights(self, rng):
        async with self._weights_lock:
            label = f"step-{next(_numbers)}"
            checkpoint = rng.randrange(len(self._models.checkpoints))
            body = {"model_path": str(self._models.checkpoints[checkpoint]), "in_flight": rng.choice(IN_FLIGHT)}
            self.versions[label] = checkpoint, body["in_flight"], float("inf")
            began = time.monotonic()
            await self._fleet.call_admin("/update_weights_from_disk", body | {"weight_version": label})
            change = VersionChange(MODEL_NAME, label, began, time.monotonic())
            self.changes.append(change)
            self.versions[label] = checkpoint, body["in_flight"], change.ended
            return f"{label}, {body['in_flight']}"

    async def replace_adapter(self, rng):
        name = rng.choice(ADAPTERS)
        folder = rng.choice(self._models.adapters)
        body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        began = time.monotonic()
        loaded = await self._fleet.call_admin("/load_lora_adapter", body)
        self.changes.append(VersionChange(name, loaded["adapter_id"], began, time.monotonic()))
        return f"{name} is now {folder.name}"

    async def move_experts(self, rng):
        if await self._victim(rng):
            moved = (await self._fleet.call_admin("/admin/rebalance", {}))["moved"]
            return f"{moved} moved" if moved else None
        return None

    async def flush_cache(self, rng):
        await self._fleet.call_admin("/flush_cache", {})
        return "of every replica"

    async def scale(self, rng):
        now = (await self._fleet.model())["desired_replicas"]
        size = rng.choice([size for size in range(1, MOST_REPLICAS + 1) if size != now])
        await self._fleet.call_admin("/admin/scale", {"replicas": size})
        return f"from {now} to {size}"

    async def change_settings(self, rng):
        """Changes a setting that needs new replicas but changes no output bit."""
        settings = {"max-num-batched-tokens": 128 + 16 * (next(_numbers) % 16)}
        await self._fleet.call_admin("/admin/configure", {"settings": settings})
        return str(settings)

    async def _victim(self, rng):
        ready = await self._fleet.ready()
        return rng.choice(ready) if ready else None

    async def _signal_rank(self, rng, rank, signal):
        if (replica := await self._victim(rng)) and (victims := _alive([replica["pids"][rank]])):
            _signal_each(victims, signal)
            return replica["id"]
        return None

    async def _lose_node(self, rng, frozen_seconds, with_children=True):
        async with self._node_lock:
            if not (replica := await self._victim(rng)):
                return None
            node = rng.choice(replica["ranks"])["node_id"]
            titles = {p: title for p, title in processes().items() if title.split(" ")[0].endswith("/raylet")}
            raylet = next((p for p, title in titles.items() if f"--node_id={node}" in title), None)
            if not raylet or any(role_of(processes().get(p, "")) == "gateway" for p in raylet.children()):
                return None
            memory = int(float(titles[raylet].partition(",memory,")[2].split(",")[0].split(" ")[0])) >> 20
            if frozen_seconds:
                await _freeze([raylet, *raylet.children(recursive=True)], frozen_seconds)
                await asyncio.sleep(8)
            with contextlib.suppress(psutil.NoSuchProcess):
                children = raylet.children(recursive=True) if with_children else []
                _signal_each([*children, raylet], psutil.Process.kill)
            await asyncio.to_thread(self._nodes.ask, "kill", node)
            await asyncio.to_thread(self._nodes.ask, "add", memory)
            return f"{node[:8]} for {frozen_seconds:.0f} s" if frozen_seconds else node[:8]


def _controllers():
    return [process for process, title in processes().items() if role_of(title) == "controller"]


def _listening_gateways():
    """Returns the gateways that have a watchdog, which is the last thing that a gateway starts."""
    titles = processes()
    parents = set()
    for process, title in titles.items():
        with contextlib.suppress(psutil.NoSuchProcess):
            if role_of(title) == "watchdog":
                parents.add(process.ppid())
    return [process for process, title in titles.items() if role_of(title) == "gateway" and process.pid in parents]


def _alive(pids):
    return [process for process in processes() if process.pid in pids]


def _signal_each(victims, signal):
    for process in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            signal(process)


async def _freeze(victims, seconds):
    _signal_each(victims, psutil.Process.suspend)
    try:
        await asyncio.sleep(seconds)
    finally:
        _signal_each(victims, psutil.Process.resume)
    return f"for {seconds:.1f} s" if victims else None
