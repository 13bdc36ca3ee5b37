"""Decides which replicas to start and stop next. One rule covers scaling, repair, draining and rolling updates."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

# A "crowded" replica has waited too long for the cluster to find room for it. A "starting" replica is still within that
# wait, or is loading.
RolloutPhase = Literal["crowded", "starting", "ready", "stopping"]
# An "unwelcome" replica is replaced if there are resources for its successor. An "outdated" one is replaced even if it
# must stop first to free them.
# A replica is unwelcome on a quarantined node, and outdated if it has old settings, is on a drained node or has been
# evicted. Every other replica is "wanted".
RolloutStanding = Literal["wanted", "unwelcome", "outdated"]

# In a scale-down, this many replicas are chosen one at a time. Any more are chosen by a single, cheaper sort.
_MAX_CHOSEN_SINGLY = 8


class RolloutReplica(NamedTuple):
    """A snapshot of one replica, for planning."""

    id: str
    phase: RolloutPhase
    standing: RolloutStanding
    # The number of requests on the replica.
    load: int
    nodes: frozenset[str] = frozenset()


class RolloutActions(NamedTuple):
    """How many replicas to start, and the ids of those to stop."""

    num_to_start: int
    to_stop: list[str]


def plan_rollout(size: int, replicas: Sequence[RolloutReplica]) -> RolloutActions:
    """Returns the next actions that bring a pool toward `size` wanted replicas.

    Replicas are replaced one at a time. The new one starts first, unless it finds no resources and the old one is
    outdated.
    """
    live = [replica for replica in replicas if replica.phase != "stopping"]
    wanted = [replica for replica in live if replica.standing == "wanted"]
    unwanted = [replica for replica in live if replica.standing != "wanted"]
    to_replace = [replica for replica in unwanted if replica.phase == "ready"]
    to_replace.sort(key=lambda replica: (replica.standing != "outdated", replica.load))
    to_stop = [replica for replica in unwanted if replica.phase != "ready"]

    if len(wanted) > size + _MAX_CHOSEN_SINGLY:
        wanted, surplus = _thin_out(wanted, size + _MAX_CHOSEN_SINGLY)
        to_stop += surplus
    while len(wanted) > size:
        victim = _most_dispensable(wanted)
        to_stop.append(victim)
        wanted.remove(victim)

    phases = [replica.phase for replica in wanted]
    # Stop as many of the old replicas as the pool can lose while `size` replicas stay ready.
    num_replaced = max(0, phases.count("ready") + len(to_replace) - size)
    to_stop += to_replace[:num_replaced]
    to_replace = to_replace[num_replaced:]

    is_settled = not to_stop and len(live) == len(replicas) and "starting" not in phases
    # The new replica has found no room, and nothing under way will free any, so an outdated one stops first.
    if is_settled and "crowded" in phases and to_replace and to_replace[0].standing == "outdated":
        return RolloutActions(0, [to_replace[0].id])
    max_wanted = min(size, size + 1 - len(to_replace))  # the pool exceeds its size by one replica at most
    return RolloutActions(max(0, max_wanted - len(wanted)), [replica.id for replica in to_stop])


def _thin_out(replicas: list[RolloutReplica], size: int) -> tuple[list[RolloutReplica], list[RolloutReplica]]:
    """Splits replicas into about `size` that stay and the rest, which stop.

    Whole nodes are emptied, the emptiest first, but some replicas always stay outside the fullest node.
    """
    replicas_per_node = Counter(node for replica in replicas for node in replica.nodes)
    size = max(size, max(replicas_per_node.values(), default=0) + 2)

    def keep_priority(replica: RolloutReplica) -> tuple[bool, bool, int, list[str], int]:
        fullness = max(map(replicas_per_node.__getitem__, replica.nodes), default=0)
        return replica.phase == "ready", replica.phase != "crowded", fullness, sorted(replica.nodes), replica.load

    ranked = sorted(replicas, key=keep_priority, reverse=True)
    return ranked[:size], ranked[size:]


def _most_dispensable(replicas: list[RolloutReplica]) -> RolloutReplica:
    """Returns the replica to stop first.

    An unready one goes before a ready one. Next comes one from the emptiest node, so that Ray can release that node,
    unless all the remaining replicas would then depend on a single node.
    """
    replicas_per_node = Counter(node for replica in replicas for node in replica.nodes)
    num_remaining = len(replicas) - 1
    dominant_nodes = [node for node, count in replicas_per_node.items() if count >= num_remaining > 1]

    def keep_priority(replica: RolloutReplica) -> tuple[bool, bool, bool, int, int]:
        leaves_single_node = any(
            replicas_per_node[node] - (node in replica.nodes) == num_remaining for node in dominant_nodes
        )
        return (
            replica.phase == "ready",
            replica.phase != "crowded",
            leaves_single_node,
            max(map(replicas_per_node.__getitem__, replica.nodes), default=0),
            replica.load,
        )

    return min(replicas, key=keep_priority)
