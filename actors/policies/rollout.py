"""Which replicas to start and stop next. One rule covers scaling, repair, draining and rolling changes."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

# Crowded: it has waited too long for room. Starting: it is on its way.
RolloutPhase = Literal["crowded", "starting", "ready", "stopping"]
# Unwelcome: to be replaced if there is room. Outdated: to be replaced even if that takes its room.
RolloutStanding = Literal["wanted", "unwelcome", "outdated"]

_ONE_BY_ONE = 8  # of the replicas that go together. Any more are chosen by one sort


class RolloutReplica(NamedTuple):
    id: str
    phase: RolloutPhase
    standing: RolloutStanding
    load: int
    nodes: frozenset[str] = frozenset()


class RolloutActions(NamedTuple):
    num_to_start: int
    to_stop: list[str]


def plan_rollout(size: int, replicas: Sequence[RolloutReplica]) -> RolloutActions:
    """Replacements go one by one: the new first, or the old first if the new finds no room."""
    live = [r for r in replicas if r.phase != "stopping"]
    wanted = [r for r in live if r.standing == "wanted"]
    old = [r for r in live if r.standing != "wanted" and r.phase == "ready"]
    old.sort(key=lambda r: (r.standing != "outdated", r.load))
    stop = [r for r in live if r.standing != "wanted" and r.phase != "ready"]

    if len(wanted) > size + _ONE_BY_ONE:
        wanted, surplus = _thin_out(wanted, size + _ONE_BY_ONE)
        stop += surplus
    while len(wanted) > size:
        stop.append(_most_dispensable(wanted))
        wanted.remove(stop[-1])
    phases = [r.phase for r in wanted]
    needless = max(0, phases.count("ready") + len(old) - size)
    stop, old = stop + old[:needless], old[needless:]
    calm = not stop and len(live) == len(replicas) and "starting" not in phases
    if calm and "crowded" in phases and old and old[0].standing == "outdated":
        return RolloutActions(0, [old[0].id])
    return RolloutActions(max(0, min(size, size + 1 - len(old)) - len(wanted)), [r.id for r in stop])


def _thin_out(replicas: list[RolloutReplica], size: int) -> tuple[list[RolloutReplica], list[RolloutReplica]]:
    """Those that stay, and those that go: whole nodes, the emptiest first, but never all beside the fullest."""
    counts = Counter(node for r in replicas for node in r.nodes)
    size = max(size, max(counts.values(), default=0) + 2)

    def worth(r: RolloutReplica) -> tuple[bool, bool, int, list[str], int]:
        fullness = max(map(counts.__getitem__, r.nodes), default=0)
        return r.phase == "ready", r.phase != "crowded", fullness, sorted(r.nodes), r.load

    ranked = sorted(replicas, key=worth, reverse=True)
    return ranked[:size], ranked[size:]


def _most_dispensable(replicas: list[RolloutReplica]) -> RolloutReplica:
    """From the emptiest node, so that Ray can release it; unless the rest would then all rely on one node."""
    counts, rest = Counter(node for r in replicas for node in r.nodes), len(replicas) - 1
    crowded = [node for node, count in counts.items() if count >= rest > 1]

    def worth(r: RolloutReplica) -> tuple[bool, bool, bool, int, int]:
        exposes = any(counts[node] - (node in r.nodes) == rest for node in crowded)
        return (
            r.phase == "ready",
            r.phase != "crowded",
            exposes,
            max(map(counts.__getitem__, r.nodes), default=0),
            r.load,
        )

    return min(replicas, key=worth)
