"""Moves LoRA adapters in and out of one replica's device slots, while its engines keep stepping.

An adapter is in the same slot on every worker, because an engine's ranks share one batch, and expert parallelism sends
a token to other engines' ranks. The choice of what to load and evict is `plan_lora_paging`'s; this module
gathers its inputs and carries out its plans.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Iterable, Sequence
from typing import Protocol, TypeVar

from shoal.actors.policies.lora_paging import LoraDemand, LoraPagingPlan, ResidentLora, plan_lora_paging
from shoal.actors.protocol.lora_messages import LoraCatalog, LoraStats
from shoal.configs.errors import FleetError
from shoal.engine.lora import LoraSlotUsage
from shoal.models.lora.file import num_adapter_params

Error = TypeVar("Error")


class LoraWorker(Protocol):
    """The calls that the manager makes to a worker. `WorkerLoraCache` does the work, behind a `WorkerHandle`."""

    async def get_lora_budget(self) -> tuple[int, int]:
        """Returns the device's bytes for adapters, and the bytes that one parameter takes."""

    async def apply_lora_catalog(self, catalog: LoraCatalog) -> FleetError | None:
        """Takes a new catalog and reads its incoming adapters. Returns the reason why one cannot be read, or None."""

    async def set_lora_slot(self, slot: int, adapter_id: str | None) -> str | None:
        """Copies an adapter into a device slot, or empties the slot. Returns the reason why that failed, or None."""

    # These three are called only on an engine's leader.

    async def wait_for_lora_demand(self) -> None:
        """Returns when the adapters that the engine's requests use or wait for may have changed."""

    async def publish_lora_slots(self, slots: dict[str, int]) -> LoraSlotUsage:
        """Tells the engine the slot of each adapter that new requests may use, and returns what its requests need."""

    async def fail_lora_requests(self, adapter_id: str, reason: str) -> None:
        """Ends with an error every request that is waiting for the adapter."""


class LoraManager:
    """Keeps the adapters that a replica's requests need, and the pinned ones, in its workers' slots."""

    def __init__(self, workers: Sequence[LoraWorker], leaders: Sequence[LoraWorker], num_slots: int) -> None:
        """Takes all the replica's workers in rank order, and those among them that lead an engine."""
        self._workers = workers
        self._leaders = leaders
        self._num_slots = num_slots
        self._budget_bytes = 0
        self._bytes_per_param = 0
        self._is_asleep = False

        # What is in the slots. Adapters are named by id throughout.
        self._slot_of: dict[str, int] = {}
        self._last_used: dict[str, int] = {}  # readings of `_clock`
        self._clock = itertools.count()
        self._evicting: set[str] = set()  # in a slot, but closed to new requests
        # A running total of the loads into a slot.
        self._num_loads = 0

        # What the catalog and the engines want.
        self._in_catalog: set[str] = set()
        self._pinned: set[str] = set()
        # How many of the engines' sequences use each adapter now.
        self._num_users = Counter[str]()
        self._awaited: list[str] = []  # adapters that requests wait for, the longest wait first

        self._needs_paging = asyncio.Event()
        self._paging_lock = asyncio.Lock()

    def stats(self) -> LoraStats:
        return LoraStats(tuple(self._slot_of), tuple(self._num_users), tuple(self._awaited), self._num_loads)

    async def apply_catalog(self, catalog: LoraCatalog) -> FleetError | None:
        """Gives every worker a new catalog. It must be called once before `run`.

        Returns the reason why some worker cannot read an incoming adapter, or None.
        """
        error = await _first_error(worker.apply_lora_catalog(catalog) for worker in self._workers)
        self._in_catalog = catalog.live_ids
        self._pinned = {entry.id for entry in catalog.entries.values() if entry.pinned}
        self._needs_paging.set()
        return error

    async def set_asleep(self, asleep: bool) -> None:
        """Empties the slots as the replica goes to sleep, or fills them again as it wakes."""
        if asleep != self._is_asleep:
            self._is_asleep = asleep
            await self._page_until_stable()

    async def run(self) -> None:
        """Pages adapters whenever the catalog or an engine's demand changes. It never returns."""

        async def watch_demand(leader: LoraWorker) -> None:
            while True:
                await leader.wait_for_lora_demand()
                self._needs_paging.set()

        async def page_on_change() -> None:
            while True:
                await self._needs_paging.wait()
                self._needs_paging.clear()
                await self._page_until_stable()

        await asyncio.gather(page_on_change(), *(watch_demand(leader) for leader in self._leaders))

    async def _page_until_stable(self) -> None:
        """Evicts and loads adapters until nothing more can be done without waiting for requests to finish."""
        async with self._paging_lock:
            self._budget_bytes, self._bytes_per_param = await self._workers[0].get_lora_budget()
            while True:
                await self._sync_with_engines()
                await self._reject_oversized()
                already_closed = self._evicting
                plan = self._plan()
                self._evicting = plan.to_evict
                if not plan.to_evict <= already_closed:
                    # The plan closes more adapters to new requests. Until the engines know that, such an adapter can
                    # still get a new user, so go round again to tell them before anything is evicted.
                    continue
                unused = {adapter_id for adapter_id in plan.to_evict if not self._num_users[adapter_id]}
                if not unused and not plan.to_load and plan.to_evict == already_closed:
                    return
                self._evicting = plan.to_evict - unused
                for adapter_id in unused:
                    await self._evict(adapter_id)
                for adapter_id in plan.to_load:
                    await self._load(adapter_id)

    async def _sync_with_engines(self) -> None:
        """Tells the engines which adapters new requests may use, and records which they use and wait for."""
        open_slots = {
            adapter_id: slot for adapter_id, slot in self._slot_of.items() if adapter_id not in self._evicting
        }
        usages = await asyncio.gather(*(leader.publish_lora_slots(open_slots) for leader in self._leaders))

        num_users = sum((Counter(usage.num_users) for usage in usages), Counter[str]())
        recently_used = (num_users.keys() | self._num_users.keys()) & self._slot_of.keys()
        self._last_used |= dict.fromkeys(recently_used, next(self._clock))
        self._num_users = num_users

        waits = sorted((since, adapter_id) for usage in usages for adapter_id, since in usage.waiting_since.items())
        self._awaited = list(dict.fromkeys(adapter_id for _, adapter_id in waits))

    def _plan(self) -> LoraPagingPlan:
        """Returns what to evict and load next. Adapters that have left the catalog go once no request needs them."""
        if self._is_asleep:
            return LoraPagingPlan(set(self._slot_of), [])
        obsolete = {adapter_id for adapter_id in self._slot_of if self._is_obsolete(adapter_id)}
        resident = {
            adapter_id: ResidentLora(
                self._size_bytes(adapter_id),
                self._num_users[adapter_id],
                adapter_id in self._pinned,
                adapter_id in self._evicting,
                self._last_used[adapter_id],
            )
            for adapter_id in self._slot_of.keys() - obsolete
        }
        demands = (
            LoraDemand(adapter_id, self._size_bytes(adapter_id), adapter_id in self._awaited)
            for adapter_id in dict.fromkeys([*self._awaited, *sorted(self._pinned)])
        )
        plan = plan_lora_paging(resident, demands, self._num_slots, self._budget_bytes)
        return LoraPagingPlan(plan.to_evict | obsolete, plan.to_load)

    def _is_obsolete(self, adapter_id: str) -> bool:
        return not (adapter_id in self._in_catalog or self._num_users[adapter_id] or adapter_id in self._awaited)

    async def _evict(self, adapter_id: str) -> None:
        del self._last_used[adapter_id]
        await self._set_slot(self._slot_of.pop(adapter_id), None)

    async def _load(self, adapter_id: str) -> None:
        """Loads an adapter into the first free slot. If any worker cannot, the requests that wait for it fail."""
        slot = min(set(range(self._num_slots)) - set(self._slot_of.values()))
        if error := await self._set_slot(slot, adapter_id):
            await self._set_slot(slot, None)
            await self._reject(adapter_id, error)
            return
        self._slot_of[adapter_id] = slot
        self._last_used[adapter_id] = next(self._clock)
        self._num_loads += 1
        await self._sync_with_engines()

    async def _set_slot(self, slot: int, adapter_id: str | None) -> str | None:
        return await _first_error(worker.set_lora_slot(slot, adapter_id) for worker in self._workers)

    async def _reject_oversized(self) -> None:
        for adapter_id in {*self._awaited, *self._pinned}:
            if self._size_bytes(adapter_id) > self._budget_bytes:
                await self._reject(adapter_id, "--max-loras or --lora-memory-bytes leaves no room for it")

    async def _reject(self, adapter_id: str, reason: str) -> None:
        """Fails the requests that wait for an adapter, and unpins it until the next catalog."""
        self._pinned.discard(adapter_id)
        self._awaited = [other for other in self._awaited if other != adapter_id]
        await asyncio.gather(*(leader.fail_lora_requests(adapter_id, reason) for leader in self._leaders))

    def _size_bytes(self, adapter_id: str) -> int:
        return num_adapter_params(adapter_id) * self._bytes_per_param


async def _first_error(calls: Iterable[Awaitable[Error | None]]) -> Error | None:
    """Waits for all the calls, and returns the first error that any of them returned, or None."""
    errors = await asyncio.gather(*calls)
    return next((error for error in errors if error), None)
