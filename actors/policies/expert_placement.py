"""Decides where an MoE model's experts and their redundant copies go, and whether moving them is worthwhile.

A `load` is [layers, experts]: the tokens that each expert received. An expert's copies share its load equally. A
placement is [layers, ranks, slots]: the expert in each slot. The private functions work on one layer, so their arrays
lack the first dimension.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shoal.models.shard import ExpertPlacement

ExpertLoad = NDArray[np.float64]

IMBALANCE_TOLERANCE = 0.01  # no expert moves to gain less than this share of a rank's mean load
_MIN_SWAP_GAIN = 0.001  # the share of a rank's mean load that a single swap must gain
_EXISTING_COPY_BONUS = 1.1  # an existing copy keeps its slot against a new one that is up to this much better
_CROSS_HOST_DISCOUNT = 0.5  # a swap across hosts must gain twice as much as a swap within one

LOAD_DECAY_TOKENS = 8192  # once the average expert has had this many tokens, older tokens count half

# Thresholds for automatic rebalancing.
REBALANCE_INTERVAL_SECONDS = 10
MIN_REBALANCE_TOKENS = 256  # with fewer tokens for the average expert, the load is mostly noise
MIN_REBALANCE_GAIN = 0.05  # the share of their load that the busiest ranks must lose
MOVE_COST_TOKENS = 64  # tokens that an expert computes in about the time that it takes to copy


def accumulate_load(load: ExpertLoad, new: ExpertLoad) -> ExpertLoad:
    """Returns the load with new token counts added, after halving the old ones if they have grown large."""
    return load * (0.5 if load.mean() > LOAD_DECAY_TOKENS else 1.0) + new


def rank_loads(load: ExpertLoad, placement: ExpertPlacement) -> ExpertLoad:
    """Returns the tokens that each rank computes under a placement, as [layers, ranks]."""
    return np.stack([_slot_loads(*layer).sum(1) for layer in zip(load, placement, strict=True)])


def imbalance(load: ExpertLoad, placement: ExpertPlacement) -> float:
    """Returns the busiest rank's load divided by the mean, averaged over the layers that have any load."""
    ranks = rank_loads(load, placement)[load.any(1)]
    return float((ranks.max(1) / ranks.mean(1)).mean()) if len(ranks) else 1.0


def plan_placement(load: ExpertLoad, current: ExpertPlacement, hosts: NDArray[np.int32]) -> ExpertPlacement:
    """Returns a more balanced placement that is close to `current`, so that few experts move.

    `hosts` is [layers, ranks], and identifies each rank's host. Changes stay within a host where that is nearly as
    good. They are cheaper, and keep together the groups of experts that began there, so a token's experts span few
    hosts.
    """
    return np.stack([_plan_layer(*layer) for layer in zip(load, current, hosts, strict=True)])


def is_worth_moving(load: ExpertLoad, current: ExpertPlacement, planned: ExpertPlacement) -> bool:
    """Returns whether the planned placement would have repaid the cost of moving, over the traffic in `load`."""
    before = float(rank_loads(load, current).max(1).sum())
    after = float(rank_loads(load, planned).max(1).sum())
    cost = MOVE_COST_TOKENS * int((current != planned).sum((0, 2)).max())  # ranks copy in parallel
    return bool(load.mean() >= MIN_REBALANCE_TOKENS) and before - after > max(MIN_REBALANCE_GAIN * before, cost)


def split_into_rounds(current: ExpertPlacement, planned: ExpertPlacement) -> Iterator[ExpertPlacement]:
    """Yields the placements that lead from `current` to `planned`.

    No round brings a rank more experts than its spare memory holds, which is as many as it has slots in one layer.
    """
    step = current.copy()
    num_spare_slots = current.shape[2]
    for layer, arrivals in enumerate((current != planned).sum(2)):
        if ((step != current).sum((0, 2)) + arrivals).max() > num_spare_slots:
            current = step.copy()
            yield current
        step[layer] = planned[layer]
    if (step != current).any():
        yield step


def _slot_loads(load: ExpertLoad, placement: ExpertPlacement) -> ExpertLoad:
    """Returns the tokens that each slot computes, as [ranks, slots]."""
    loads: ExpertLoad = load[placement] / np.bincount(placement.ravel())[placement]
    return loads


def _plan_layer(load: ExpertLoad, before: ExpertPlacement, hosts: NDArray[np.int32]) -> ExpertPlacement:
    """Returns one layer's new placement, or `before` if no change gains more than the tolerance."""

    def peak_load(placement: ExpertPlacement) -> float:
        return float(_slot_loads(load, placement).sum(1).max())

    tolerance = IMBALANCE_TOLERANCE * load.sum() / len(before)
    if peak_load(before) <= load.sum() / len(before) + tolerance:
        return before
    after = _balance_by_swaps(load, _reassign_copies(load, before), hosts)
    if peak_load(after) > peak_load(before) - tolerance:  # changing the copies did not help, but swaps alone may
        after = _balance_by_swaps(load, before, hosts)
    return _keep_old_slots(before, after) if peak_load(after) <= peak_load(before) - tolerance else before


def _reassign_copies(load: ExpertLoad, placement: ExpertPlacement) -> ExpertPlacement:
    """Returns a placement that gives the redundant slots to the experts with the most load per copy."""
    placement = placement.copy()
    if placement.size == len(load):
        return placement
    copies = np.bincount(placement.ravel())
    wanted = _wanted_copies(load, copies, num_ranks=len(placement))
    load_per_copy = np.append(load / wanted, 0)  # the last element is for a vacant slot, which holds -1

    # Each surplus copy is removed from the busiest rank that has one.
    for expert in np.repeat(np.arange(len(load)), np.maximum(copies - wanted, 0)):
        ranks, slots = np.nonzero(placement == expert)
        busiest = load_per_copy[placement[ranks]].sum(1).argmax()
        placement[ranks[busiest], slots[busiest]] = -1

    # Each missing copy, heaviest first, goes to the least loaded rank that lacks that expert and has a vacant slot.
    missing = np.repeat(np.arange(len(load)), np.maximum(wanted - copies, 0))
    for expert in missing[np.argsort(-load_per_copy[missing])]:
        has_vacancy = placement.min(1) < 0
        copies_on_rank = (placement == expert).sum(1)
        rank = np.lexsort((load_per_copy[placement].sum(1), ~has_vacancy, copies_on_rank))[0]
        if not has_vacancy[rank]:  # only ranks that have this expert have room, so one takes another expert from here
            receiver = placement[has_vacancy.argmax()]
            slot = np.where(np.isin(placement[rank], receiver), np.inf, load_per_copy[placement[rank]]).argmin()
            receiver[receiver.argmin()] = placement[rank, slot]
            placement[rank, slot] = -1
        placement[rank, placement[rank].argmin()] = expert
    return placement


def _wanted_copies(load: ExpertLoad, copies: NDArray[np.intp], num_ranks: int) -> NDArray[np.intp]:
    """Returns how many copies each expert should have, as [experts], given how many it has now."""
    num_redundant = int(copies.sum()) - len(load)
    # claims[expert, i] is the load per copy that an expert with prior_copies[i] copies would relieve with one more.
    prior_copies = np.arange(1, min(num_ranks, num_redundant + 1))
    bonus = np.where(prior_copies < copies[:, None], _EXISTING_COPY_BONUS, 1)
    claims = (load[:, None] + 1e-9) / prior_copies * bonus
    winners = np.argpartition(-claims.ravel(), num_redundant - 1)[:num_redundant] // len(prior_copies)
    return 1 + np.bincount(winners, minlength=len(load))


def _balance_by_swaps(load: ExpertLoad, placement: ExpertPlacement, hosts: NDArray[np.int32]) -> ExpertPlacement:
    """Returns the placement after repeatedly making the swap that most relieves the busiest rank."""
    placement = placement.copy()
    loads = _slot_loads(load, placement)
    mean = load.sum() / len(placement)
    has_expert = np.zeros((len(placement), len(load)), bool)
    has_expert[np.arange(len(placement))[:, None], placement] = True
    discount = np.where(hosts[:, None] == hosts, 1, _CROSS_HOST_DISCOUNT)[:, :, None]
    totals = loads.sum(1)
    while totals.max() > mean * (1 + IMBALANCE_TOLERANCE):
        busiest = totals.argmax()
        # The next two are [slot of the busiest rank, other rank, slot of that rank].
        load_moved = loads[busiest, :, None, None] - loads
        gains = np.minimum(load_moved, (totals[busiest] - totals)[:, None] - load_moved) * discount[busiest]
        # A swap may not give a rank an expert that it already has.
        gains[has_expert[:, placement[busiest]].T[:, :, None] | has_expert[busiest, placement]] = 0
        busiest_slot, rank, slot = np.unravel_index(gains.argmax(), gains.shape)
        if gains[busiest_slot, rank, slot] < mean * _MIN_SWAP_GAIN:
            break
        ranks = [busiest, rank]
        slots = [busiest_slot, slot]
        has_expert[ranks, placement[ranks, slots]] = False
        for table in (placement, loads):
            table[ranks, slots] = table[ranks[::-1], slots[::-1]]
        has_expert[ranks, placement[ranks, slots]] = True
        totals = loads.sum(1)
    return placement


def _keep_old_slots(before: ExpertPlacement, after: ExpertPlacement) -> ExpertPlacement:
    """Returns `after`, reordered so that each expert that stays on its rank keeps its slot and need not be copied."""
    same = before[:, :, None] == after[:, None, :]
    result = before.copy()
    result[~same.any(2)] = after[~same.any(1)]
    return result
