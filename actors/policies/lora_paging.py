"""Which adapters leave a replica's devices, and which come."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class ResidentLora(NamedTuple):
    size: int
    num_users: int
    pinned: bool
    is_evicting: bool  # by the last plan
    last_used: int


class LoraDemand(NamedTuple):
    adapter: str
    size: int
    has_waiting_request: bool  # by a request; otherwise it is only pinned


class LoraPagingPlan(NamedTuple):
    to_evict: set[str]  # these take no new requests, and go as soon as they have no users
    to_load: list[str]  # there is room for these once those that have none are gone


def plan_lora_paging(
    resident: Mapping[str, ResidentLora], demands: Iterable[LoraDemand], num_slots: int, budget: int
) -> LoraPagingPlan:
    """Wishes are met in order. The first that must wait for an adapter in use closes it, so none waits for ever."""
    plan, sizes = LoraPagingPlan(set(), []), {adapter: own.size for adapter, own in resident.items()}

    def worth(adapter: str) -> tuple[bool, bool, bool, int, int]:
        own = resident[adapter]
        return own.pinned, own.num_users > 0, not own.is_evicting, own.num_users, own.last_used

    spare = sorted(resident, key=worth)
    for wish in demands:
        if wish.adapter in sizes:
            spare = [adapter for adapter in spare if adapter != wish.adapter]
            continue
        pins = [size for adapter, size in sizes.items() if adapter in resident and resident[adapter].pinned]
        unpins = wish.has_waiting_request and (
            len(pins) >= num_slots or sum(pins) + wish.size > budget
        )  # waiting would not help
        offered = (
            a
            for a in spare
            if (unpins or not resident[a].pinned) and (wish.has_waiting_request or not resident[a].num_users)
        )
        victims, count, size = [], len(sizes) + 1, sum(sizes.values()) + wish.size
        while (count > num_slots or size > budget) and (victim := next(offered, None)):
            victims.append(victim)
            count, size = count - 1, size - sizes[victim]
        if count > num_slots or size > budget:
            break
        plan.to_evict.update(victims)
        if any(resident[victim].num_users for victim in victims):
            break
        spare = [adapter for adapter in spare if adapter not in victims]
        sizes = {adapter: own for adapter, own in sizes.items() if adapter not in victims} | {wish.adapter: wish.size}
        plan.to_load.append(wish.adapter)
    return plan
