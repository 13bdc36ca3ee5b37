"""The cluster's nodes, and which of them get no replicas: drained by the operator, or quarantined."""

import time
from collections import defaultdict

from shoal.actors.controller.resources import ResourcePlan, insufficient_resources
from shoal.actors.controller.serve import ClusterNode
from shoal.actors.controller.state.store import Cordon
from shoal.configs.layout import read_parallel_layout

FAILURES_TO_QUARANTINE = 3  # failures on a node, within the time that a quarantine lasts
QUARANTINE_SECONDS = 600


class NodeTracker:
    def __init__(self, bars: dict[str, Cordon]) -> None:
        """`bars` are part of the saved state."""
        self.alive: list[ClusterNode] = []
        self._bars = bars
        self._strikes: defaultdict[str, list[float]] = defaultdict(list)

    def cordon_of(self, node: ClusterNode) -> Cordon | None:
        bars = (self._bars.get(node.address), self._bars.get(node.id))
        return next((bar for bar in bars if bar and (bar.until is None or bar.until > time.time())), None)

    def cordoned_ids(self, drained_only: bool = False) -> frozenset[str]:
        return frozenset(n.id for n in self.alive if (bar := self.cordon_of(n)) and not (drained_only and bar.until))

    def schedulable(self) -> list[ClusterNode]:
        return [node for node in self.alive if not self.cordon_of(node)]

    def aliases_of(self, name: str) -> set[str]:
        """The ids and addresses of the nodes that have this one. A drained node may have left since."""
        found = {each for node in self.alive if name in (node.id, node.address) for each in (node.id, node.address)}
        return found | ({name} & self._bars.keys())

    def record_failure(self, node_id: str) -> bool:
        """Whether it has now failed too often."""
        now = time.monotonic()
        for old in [node for node, times in self._strikes.items() if now - times[-1] >= QUARANTINE_SECONDS]:
            del self._strikes[old]
        self._strikes[node_id] = [at for at in self._strikes[node_id] if now - at < QUARANTINE_SECONDS] + [now]
        return len(self._strikes[node_id]) >= FAILURES_TO_QUARANTINE

    def quarantine(self, node_id: str, reason: str, plans: list[ResourcePlan]) -> ClusterNode | None:
        """Never more than half of the nodes, since the fault may lie elsewhere, nor one that a model cannot spare."""
        node = next((node for node in self.schedulable() if node.id == node_id), None)
        rest = [other for other in self.schedulable() if other is not node]
        if not node or len(self._quarantined()) >= len(rest) or not all(_fits(plan, rest) for plan in plans):
            return None
        for name in [name for name, bar in self._bars.items() if bar.until and bar.until < time.time()]:
            del self._bars[name]
        self._bars[node_id] = Cordon(reason, time.time() + QUARANTINE_SECONDS)
        self._strikes.pop(node_id, None)
        return node

    def lift_quarantine(self, plan: ResourcePlan) -> ClusterNode | None:
        """The oldest among the nodes that could hold a rank of that model, unless all of them would not be enough."""
        useful = [node for node in self._quarantined() if not insufficient_resources(plan[1], 1, [node.resources])]
        if not (useful and _fits(plan, self.schedulable() + useful)):
            return None
        node = min(useful, key=lambda node: self._bars[node.id].until or 0)
        del self._bars[node.id]
        return node

    def _quarantined(self) -> list[ClusterNode]:
        return [node for node in self.alive if (bar := self.cordon_of(node)) and bar.until]


def _fits(plan: ResourcePlan, nodes: list[ClusterNode]) -> bool:
    """Whether they could hold one replica."""
    model, needs = plan
    return not insufficient_resources(needs, read_parallel_layout(model).world_size, [node.resources for node in nodes])
