"""Where experts and their copies should be, and whether moving them is worth it.

A `load` is [layers, experts]: the tokens that each expert got. An expert's copies take equal turns.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shoal.models.shard import ExpertPlacement

ExpertLoad = NDArray[np.float64]

IMBALANCE_TOLERANCE = 0.01  # of the mean load: no expert moves for less
_LEAST_SWAP = 0.001  # of the mean load
_INCUMBENCY = 1.1  # a copy that exists keeps its slot against one that is up to this much better
_FAR = 0.5  # a swap across hosts must gain twice as much as one within

LOAD_DECAY_TOKENS = 8192  # tokens for the average expert, after which older ones count half

# For moving unasked:
REBALANCE_INTERVAL_SECONDS = 10  # between two looks
MIN_REBALANCE_TOKENS = 256  # for the average expert, or the load is mostly chance
MIN_REBALANCE_GAIN = 0.05  # of the busiest ranks' load
MOVE_COST_TOKENS = 64  # tokens that an expert computes in about the time that it takes to copy


def accumulate_load(load: ExpertLoad, new: ExpertLoad) -> ExpertLoad:
    return load * (0.5 if load.mean() > LOAD_DECAY_TOKENS else 1.0) + new


def rank_loads(load: ExpertLoad, placement: ExpertPlacement) -> ExpertLoad:
    """[layers, ranks]."""
    return np.stack([_slot_loads(*layer).sum(1) for layer in zip(load, placement, strict=True)])


def imbalance(load: ExpertLoad, placement: ExpertPlacement) -> float:
    """The busiest rank's load over the mean, averaged over the layers that have any."""
    ranks = rank_loads(load, placement)[load.any(1)]
    return float((ranks.max(1) / ranks.mean(1)).mean()) if len(ranks) else 1.0


def plan_placement(load: ExpertLoad, current: ExpertPlacement, hosts: NDArray[np.int32]) -> ExpertPlacement:
    """Improves on `current` by small changes, so that few experts move. `hosts` is [layers, ranks].

    Changes stay within a host where that is nearly as good. They are cheaper, and keep together the groups
    of experts that began there, so a token's choices span few hosts.
    """
    return np.stack([_plan_layer(*layer) for layer in zip(load, current, hosts, strict=True)])


def is_worth_moving(load: ExpertLoad, current: ExpertPlacement, planned: ExpertPlacement) -> bool:
    """Whether it would have paid for itself over the traffic that it was planned on."""
    before, after = (float(rank_loads(load, placement).max(1).sum()) for placement in (current, planned))
    cost = MOVE_COST_TOKENS * int((current != planned).sum((0, 2)).max())  # ranks copy side by side
    return bool(load.mean() >= MIN_REBALANCE_TOKENS) and before - after > max(MIN_REBALANCE_GAIN * before, cost)


def split_into_rounds(current: ExpertPlacement, planned: ExpertPlacement) -> Iterator[ExpertPlacement]:
    """The way there, in placements that each bring a rank no more experts than it has spare cells for."""
    step, spare = current.copy(), current.shape[2]
    for layer, arrivals in enumerate((current != planned).sum(2)):
        if ((step != current).sum((0, 2)) + arrivals).max() > spare:
            yield (current := step.copy())
        step[layer] = planned[layer]
    if (step != current).any():
        yield step


def _slot_loads(load: ExpertLoad, held: ExpertPlacement) -> ExpertLoad:
    loads: ExpertLoad = load[held] / np.bincount(held.ravel())[held]
    return loads


def _plan_layer(load: ExpertLoad, before: ExpertPlacement, hosts: NDArray[np.int32]) -> ExpertPlacement:
    def peak(held: ExpertPlacement) -> float:
        return float(_slot_loads(load, held).sum(1).max())

    tolerance = IMBALANCE_TOLERANCE * load.sum() / len(before)
    if peak(before) <= load.sum() / len(before) + tolerance:
        return before
    after = _level(load, _recopy(load, before), hosts)
    if peak(after) > peak(before) - tolerance:  # other copies were no help; swaps alone may be
        after = _level(load, before, hosts)
    return _in_old_slots(before, after) if peak(after) <= peak(before) - tolerance else before


def _recopy(load: ExpertLoad, held: ExpertPlacement) -> ExpertPlacement:
    """Gives the spare slots to the experts with the most load for each copy."""
    held, extra, copies = held.copy(), held.size - len(load), np.bincount(held.ravel())
    if not extra:
        return held
    had = np.arange(1, min(len(held), extra + 1))  # copies before the one that is claimed
    claims = (load[:, None] + 1e-9) / had * np.where(had < copies[:, None], _INCUMBENCY, 1)
    wanted = 1 + np.bincount(np.argpartition(-claims.ravel(), extra - 1)[:extra] // len(had), minlength=len(load))

    each = np.append(load / wanted, 0)  # the last is for a vacant slot, which holds -1
    for expert in np.repeat(np.arange(len(load)), np.maximum(copies - wanted, 0)):
        ranks, slots = np.nonzero(held == expert)
        busiest = each[held[ranks]].sum(1).argmax()
        held[ranks[busiest], slots[busiest]] = -1
    lacking = np.repeat(np.arange(len(load)), np.maximum(wanted - copies, 0))
    for expert in lacking[np.argsort(-each[lacking])]:
        vacant, has = held.min(1) < 0, (held == expert).sum(1)
        rank = np.lexsort((each[held].sum(1), ~vacant, has))[0]
        if not vacant[rank]:  # only ranks that have it have room, so one of them takes another from this one
            taker = held[vacant.argmax()]
            slot = np.where(np.isin(held[rank], taker), np.inf, each[held[rank]]).argmin()
            taker[taker.argmin()], held[rank, slot] = held[rank, slot], -1
        held[rank, held[rank].argmin()] = expert
    return held


def _level(load: ExpertLoad, held: ExpertPlacement, hosts: NDArray[np.int32]) -> ExpertPlacement:
    """Again and again, makes the swap that most relieves the busiest rank."""
    held, loads, mean = held.copy(), _slot_loads(load, held), load.sum() / len(held)
    has = np.zeros((len(held), len(load)), bool)
    has[np.arange(len(held))[:, None], held] = True
    worth = np.where(hosts[:, None] == hosts, 1, _FAR)[:, :, None]
    while (totals := loads.sum(1)).max() > mean * (1 + IMBALANCE_TOLERANCE):
        busiest = totals.argmax()
        # [the busiest's slot, the other rank, its slot]
        shed = loads[busiest, :, None, None] - loads
        gains = np.minimum(shed, (totals[busiest] - totals)[:, None] - shed) * worth[busiest]
        gains[has[:, held[busiest]].T[:, :, None] | has[busiest, held]] = 0
        own, rank, slot = np.unravel_index(gains.argmax(), gains.shape)
        if gains[own, rank, slot] < mean * _LEAST_SWAP:
            break
        ranks, slots = [busiest, rank], [own, slot]
        has[ranks, held[ranks, slots]] = False
        for table in (held, loads):
            table[ranks, slots] = table[ranks[::-1], slots[::-1]]
        has[ranks, held[ranks, slots]] = True
    return held


def _in_old_slots(before: ExpertPlacement, after: ExpertPlacement) -> ExpertPlacement:
    """An expert that ends on the rank where it began has not moved."""
    same = before[:, :, None] == after[:, None, :]
    result = before.copy()
    result[~same.any(2)] = after[~same.any(1)]
    return result
