"""Decides which LoRA adapters a replica evicts from its devices, and which it loads."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class ResidentLora(NamedTuple):
    """An adapter that is on the replica's devices."""

    size: int
    # The number of sequences that use it now.
    num_users: int
    pinned: bool
    is_evicting: bool  # the previous plan chose it for eviction
    # Higher if it was used more recently.
    last_used: int


class LoraDemand(NamedTuple):
    """An adapter that should be on the devices."""

    adapter: str
    size: int
    has_waiting_request: bool  # False if it is wanted only because it is pinned


class LoraPagingPlan(NamedTuple):
    """The evictions and loads that a replica should carry out next."""

    to_evict: set[str]  # these take no new requests, and are evicted as soon as they have no users
    to_load: list[str]  # these fit once the unused adapters in `to_evict` are gone


def plan_lora_paging(
    resident: Mapping[str, ResidentLora], demands: Iterable[LoraDemand], num_slots: int, budget: int
) -> LoraPagingPlan:
    """Plans to meet the demands in order, within `num_slots` adapters and a total size of `budget`.

    Planning stops at the first demand that must wait for an adapter that is in use. That adapter is marked for
    eviction and so takes no new requests, which ensures that no demand waits for ever.
    """
    plan = LoraPagingPlan(set(), [])
    sizes = {adapter: lora.size for adapter, lora in resident.items()}  # the adapters that the plan leaves loaded
    evictable = sorted(resident, key=lambda adapter: _keep_priority(resident[adapter]))
    for demand in demands:
        if demand.adapter in sizes:
            evictable = [adapter for adapter in evictable if adapter != demand.adapter]
            continue
        pinned_sizes = [size for adapter, size in sizes.items() if adapter in resident and resident[adapter].pinned]
        is_blocked_by_pins = len(pinned_sizes) >= num_slots or sum(pinned_sizes) + demand.size > budget
        candidates = (adapter for adapter in evictable if _may_evict(resident[adapter], demand, is_blocked_by_pins))
        victims = []
        num_loaded = len(sizes) + 1
        total_size = sum(sizes.values()) + demand.size
        while num_loaded > num_slots or total_size > budget:
            victim = next(candidates, None)
            if not victim:
                return plan
            victims.append(victim)
            num_loaded -= 1
            total_size -= sizes[victim]
        plan.to_evict.update(victims)
        if any(resident[adapter].num_users for adapter in victims):
            return plan
        evictable = [adapter for adapter in evictable if adapter not in victims]
        sizes = {adapter: size for adapter, size in sizes.items() if adapter not in victims}
        sizes[demand.adapter] = demand.size
        plan.to_load.append(demand.adapter)
    return plan


def _keep_priority(lora: ResidentLora) -> tuple[bool, bool, bool, int, int]:
    """Returns a sort key by which the adapter to evict first is the lowest."""
    return lora.pinned, lora.num_users > 0, not lora.is_evicting, lora.num_users, lora.last_used


def _may_evict(lora: ResidentLora, demand: LoraDemand, is_blocked_by_pins: bool) -> bool:
    """Returns whether a demand may evict an adapter.

    Only a waiting request may evict an adapter that is in use. It may evict a pinned one only if the pinned adapters
    alone leave it no room, so that waiting would not help.
    """
    if not demand.has_waiting_request:
        return not lora.pinned and not lora.num_users
    return is_blocked_by_pins or not lora.pinned
