"""Tracks the cluster's nodes, and which are cordoned: drained by the operator, or quarantined for failures."""

import time
from collections import defaultdict

from shoal.actors.controller.resources import ResourcePlan, insufficient_resources
from shoal.actors.controller.serve import ClusterNode
from shoal.actors.controller.state.store import Cordon
from shoal.configs.layout import read_parallel_layout

FAILURES_TO_QUARANTINE = 3  # failures on a node, within the time that a quarantine lasts
QUARANTINE_SECONDS = 600


class NodeTracker:
    """The living nodes and their cordons. A cordoned node gets no replicas."""

    def __init__(self, cordons: dict[str, Cordon]) -> None:
        """`cordons` is part of the saved state, and is changed in place."""
        self.alive: list[ClusterNode] = []
        self._cordons = cordons
        self._failure_times: defaultdict[str, list[float]] = defaultdict(list)

    def cordon_of(self, node: ClusterNode) -> Cordon | None:
        """Returns a node's cordon, or None if it has none or that has expired."""
        cordons = (self._cordons.get(node.address), self._cordons.get(node.id))
        return next(
            (cordon for cordon in cordons if cordon and (cordon.until is None or cordon.until > time.time())), None
        )

    def cordoned_ids(self, drained_only: bool = False) -> frozenset[str]:
        """Returns the ids of the living nodes that are cordoned. `drained_only` leaves out the quarantined ones."""
        node_ids = set()
        for node in self.alive:
            cordon = self.cordon_of(node)
            if cordon and not (drained_only and cordon.until):
                node_ids.add(node.id)
        return frozenset(node_ids)

    def schedulable(self) -> list[ClusterNode]:
        return [node for node in self.alive if not self.cordon_of(node)]

    def aliases_of(self, name: str) -> set[str]:
        """Returns the ids and addresses of the nodes with this id or address. A drained node may have left."""
        found = {alias for node in self.alive if name in (node.id, node.address) for alias in (node.id, node.address)}
        return found | ({name} & self._cordons.keys())

    def record_failure(self, node_id: str) -> bool:
        """Counts a failure on a node, and returns whether the node has now failed too often."""
        now = time.monotonic()
        for old in [node for node, times in self._failure_times.items() if now - times[-1] >= QUARANTINE_SECONDS]:
            del self._failure_times[old]
        recent = [failed_at for failed_at in self._failure_times[node_id] if now - failed_at < QUARANTINE_SECONDS]
        self._failure_times[node_id] = [*recent, now]
        return len(self._failure_times[node_id]) >= FAILURES_TO_QUARANTINE

    def quarantine(self, node_id: str, reason: str, plans: list[ResourcePlan]) -> ClusterNode | None:
        """Quarantines and returns a node, or returns None if a model cannot spare it.

        It never quarantines more than half of the nodes, since the fault may lie elsewhere.
        """
        node = next((node for node in self.schedulable() if node.id == node_id), None)
        rest = [other for other in self.schedulable() if other is not node]
        if not node or len(self._quarantined()) >= len(rest) or not all(_fits(plan, rest) for plan in plans):
            return None
        for name in [name for name, cordon in self._cordons.items() if cordon.until and cordon.until < time.time()]:
            del self._cordons[name]
        self._cordons[node_id] = Cordon(reason, time.time() + QUARANTINE_SECONDS)
        self._failure_times.pop(node_id, None)
        return node

    def lift_quarantine(self, plan: ResourcePlan) -> ClusterNode | None:
        """Lifts the oldest quarantine of a node that could hold a rank of a model, and returns that node.

        It returns None if even all such nodes would not be enough for a replica.
        """
        useful = [node for node in self._quarantined() if not insufficient_resources(plan[1], 1, [node.resources])]
        if not (useful and _fits(plan, self.schedulable() + useful)):
            return None
        node = min(useful, key=lambda node: self._cordons[node.id].until or 0)
        del self._cordons[node.id]
        return node

    def _quarantined(self) -> list[ClusterNode]:
        return [node for node in self.alive if (cordon := self.cordon_of(node)) and cordon.until]


def _fits(plan: ResourcePlan, nodes: list[ClusterNode]) -> bool:
    """Returns whether the nodes could hold one replica."""
    model, needs = plan
    return not insufficient_resources(needs, read_parallel_layout(model).world_size, [node.resources for node in nodes])
