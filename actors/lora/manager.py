"""Moves adapters in and out of one replica's slots, beside its steps. Every rank has an adapter in the same slot,
since a row may go to any of them."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from shoal.actors.policies.lora_paging import LoraDemand, LoraPagingPlan, ResidentLora, plan_lora_paging
from shoal.actors.protocol.lora_messages import LoraCatalog, LoraStats
from shoal.engine.lora import LoraSlotUsage
from shoal.models.lora.file import num_adapter_params

WorkerLoraCall = Callable[..., Awaitable[Any]]  # as `Stock.call`


class LoraManager:
    def __init__(self, ranks: Sequence[WorkerLoraCall], leaders: Sequence[WorkerLoraCall], slots: int) -> None:
        self._ranks, self._leaders, self._slots = ranks, leaders, slots
        self._slot_of: dict[str, int] = {}
        self._last_used: dict[str, int] = {}
        self._leaving: set[str] = set()
        self._live: set[str] = set()
        self._pinned: set[str] = set()
        self._users, self._awaited = Counter[str](), list[str]()
        self._clock, self._loads, self._asleep = itertools.count(), 0, False
        self._budget = self._item_bytes = 0
        self._stirred, self._settling = asyncio.Event(), asyncio.Lock()

    def stats(self) -> LoraStats:
        return LoraStats(tuple(self._slot_of), tuple(self._users), tuple(self._awaited), self._loads)

    async def apply_catalog(self, catalog: LoraCatalog) -> str | None:
        """Gives the reason why some rank cannot read what is coming, if one cannot. It must come before `run`."""
        refusal = await self._ask_all("apply_catalog", catalog)
        self._live, self._pinned = catalog.live_ids, {entry.id for entry in catalog.entries.values() if entry.pinned}
        self._stirred.set()
        return refusal

    async def set_asleep(self, asleep: bool) -> None:
        if asleep != self._asleep:
            self._asleep = asleep
            await self._settle()

    async def run(self) -> None:
        async def listen(leader: WorkerLoraCall) -> None:
            while True:
                await leader("wait_for_demand_change")
                self._stirred.set()

        async def page() -> None:
            while await self._stirred.wait():
                self._stirred.clear()
                await self._settle()

        await asyncio.gather(page(), *map(listen, self._leaders))

    async def _settle(self) -> None:
        async with self._settling:
            self._budget, self._item_bytes = await self._ranks[0]("memory_budget")
            while True:
                await self._offer()
                for adapter in [a for a in {*self._awaited, *self._pinned} if self._size(a) > self._budget]:
                    await self._refuse(adapter, "--max-loras or --lora-memory-bytes leaves no room for it")
                closed, plan = self._leaving, self._plan()
                self._leaving = plan.to_evict
                if not plan.to_evict <= closed:  # only one that is closed is sure to get no user
                    continue
                gone = {adapter for adapter in plan.to_evict if not self._users[adapter]}
                if not (gone or plan.to_load) and plan.to_evict == closed:
                    return
                self._leaving = plan.to_evict - gone
                for adapter in gone:
                    del self._last_used[adapter]
                    await self._ask_all("set_slot", self._slot_of.pop(adapter), None)
                for adapter in plan.to_load:
                    await self._load(adapter)

    async def _offer(self) -> None:
        slots = {adapter: slot for adapter, slot in self._slot_of.items() if adapter not in self._leaving}
        lanes: list[LoraSlotUsage] = await asyncio.gather(*(leader("publish_slots", slots) for leader in self._leaders))
        users = sum((Counter(lane.num_users) for lane in lanes), Counter[str]())
        self._last_used |= dict.fromkeys((users.keys() | self._users.keys()) & self._slot_of.keys(), next(self._clock))
        by_age = sorted((since, adapter) for lane in lanes for adapter, since in lane.waiting_since.items())
        self._users, self._awaited = users, list(dict.fromkeys(adapter for _, adapter in by_age))

    def _plan(self) -> LoraPagingPlan:
        if self._asleep:
            return LoraPagingPlan(set(self._slot_of), [])
        dead = {a for a in self._slot_of if not (a in self._live or self._users[a] or a in self._awaited)}
        seated = {
            a: ResidentLora(self._size(a), self._users[a], a in self._pinned, a in self._leaving, self._last_used[a])
            for a in self._slot_of.keys() - dead
        }
        wanted = dict.fromkeys([*self._awaited, *sorted(self._pinned)])
        wishes = (LoraDemand(adapter, self._size(adapter), adapter in self._awaited) for adapter in wanted)
        plan = plan_lora_paging(seated, wishes, self._slots, self._budget)
        return LoraPagingPlan(plan.to_evict | dead, plan.to_load)

    async def _load(self, adapter: str) -> None:
        slot = min(set(range(self._slots)) - set(self._slot_of.values()))
        if why := await self._ask_all("set_slot", slot, adapter):
            await self._ask_all("set_slot", slot, None)
            await self._refuse(adapter, why)
        else:
            self._slot_of[adapter], self._last_used[adapter] = slot, next(self._clock)
            self._loads += 1
            await self._offer()

    async def _refuse(self, adapter: str, why: str) -> None:
        self._pinned.discard(adapter)  # until the next catalog
        self._awaited = [other for other in self._awaited if other != adapter]
        await asyncio.gather(*(leader("fail_requests", adapter, why) for leader in self._leaders))

    def _size(self, adapter: str) -> int:
        return num_adapter_params(adapter) * self._item_bytes

    async def _ask_all(self, method: str, *arguments: object) -> str | None:
        return next(filter(None, await asyncio.gather(*(rank(method, *arguments) for rank in self._ranks))), None)
