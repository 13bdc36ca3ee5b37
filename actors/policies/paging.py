"""Which adapters leave a replica's devices, and which come."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Seated(NamedTuple):
    size: int
    users: int
    pinned: bool
    leaving: bool  # by the last plan
    last_used: int


class Wish(NamedTuple):
    adapter: str
    size: int
    awaited: bool  # by a request; otherwise it is only pinned


class Plan(NamedTuple):
    leaving: set[str]  # these take no new requests, and go as soon as they have no users
    coming: list[str]  # there is room for these once those that have none are gone


def plan_paging(seated: Mapping[str, Seated], wishes: Iterable[Wish], slots: int, budget: int) -> Plan:
    """Wishes are met in order. The first that must wait for an adapter in use closes it, so none waits for ever."""
    plan, sizes = Plan(set(), []), {adapter: own.size for adapter, own in seated.items()}

    def worth(adapter: str) -> tuple[bool, bool, bool, int, int]:
        own = seated[adapter]
        return own.pinned, own.users > 0, not own.leaving, own.users, own.last_used

    spare = sorted(seated, key=worth)
    for wish in wishes:
        if wish.adapter in sizes:
            spare = [adapter for adapter in spare if adapter != wish.adapter]
            continue
        pins = [size for adapter, size in sizes.items() if adapter in seated and seated[adapter].pinned]
        unpins = wish.awaited and (len(pins) >= slots or sum(pins) + wish.size > budget)  # waiting would not help
        offered = (a for a in spare if (unpins or not seated[a].pinned) and (wish.awaited or not seated[a].users))
        victims, count, size = [], len(sizes) + 1, sum(sizes.values()) + wish.size
        while (count > slots or size > budget) and (victim := next(offered, None)):
            victims.append(victim)
            count, size = count - 1, size - sizes[victim]
        if count > slots or size > budget:
            break
        plan.leaving.update(victims)
        if any(seated[victim].users for victim in victims):
            break
        spare = [adapter for adapter in spare if adapter not in victims]
        sizes = {adapter: own for adapter, own in sizes.items() if adapter not in victims} | {wish.adapter: wish.size}
        plan.coming.append(wish.adapter)
    return plan
