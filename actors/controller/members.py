"""The replicas that there are, from the moment that one is asked for until its application has gone."""

import random
from collections import deque
from dataclasses import dataclass, field

from shoal.actors.contact import Handle
from shoal.actors.controller.balancer import Balancer
from shoal.actors.controller.deployer import Post
from shoal.actors.messages import Place, Report
from shoal.actors.policies.health import Pace
from shoal.actors.policies.rollout import Phase
from shoal.actors.profiling import ProfileOrder
from shoal.actors.relay import Donor
from shoal.engine.request import Work

_PACE_REPORTS = 25  # that a pace is taken over


@dataclass(eq=False)
class Member:
    post: Post
    asked: float
    barred: frozenset[str] | None  # the nodes that it was kept off; None if an earlier controller asked for it
    report: Report | None = None  # None before its first heartbeat, and after its end
    actor: Handle | None = None
    balancer: Balancer | None = None
    profile: ProfileOrder | None = None
    placed: bool = False
    ran: bool = False  # it has been ready
    serving_since: float | None = None
    crowded_since: float | None = None
    silent_ticks: int = 0  # of the controller's own, so that a pause here condemns nobody
    lagging_since: float | None = None
    evicted: bool = False  # Serve has started a second process for it, as when Ray drains its node
    stopping: bool = False
    stopped_as: bool | None = None  # whether gracefully, once Serve has been told
    history: deque[Work] = field(default_factory=lambda: deque(maxlen=_PACE_REPORTS))

    @property
    def serving(self) -> bool:
        return self.report is not None and self.report.state != "starting"

    @property
    def ready(self) -> bool:
        return self.report is not None and self.report.state == "ready"

    @property
    def nodes(self) -> frozenset[str]:
        return frozenset(rank.node_id for rank in self.report.ranks) if self.report else frozenset()

    @property
    def load(self) -> int:
        return self.report.stats.running + self.report.stats.waiting if self.report else 0

    def phase(self, now: float, patience: float) -> Phase:
        if self.stopping or self.serving:
            return "stopping" if self.stopping else "ready"
        return "crowded" if self.crowded_since is not None and now - self.crowded_since > patience else "starting"

    def pace(self) -> Pace:
        assert self.report
        kind = f"{self.post.revision}/{self.post.prefills}/{self.report.numerics}"
        return Pace(self.post.id, kind, self.nodes, self.history[-1].plus(self.history[0], -1))


class Members(dict[str, Member]):
    """By id. A heartbeat costs no more when there are many."""

    def __init__(self) -> None:
        self._ranks_on: dict[str, dict[str, int]] = {}  # by machine, how many each replica has there
        self._donors: dict[str, list[Donor]] = {}  # by model, until some replica changes

    def set_report(self, member: Member, report: Report | None) -> None:
        before, member.report, name = member.report, report, member.post.id
        if (before and before.donor) != (report and report.donor):
            self._donors.pop(member.post.model, None)
        old, new = ([rank.node for rank in own.ranks] if own else [] for own in (before, report))
        for node in {*old, *new} if old != new else ():
            (here := self._ranks_on.setdefault(node, {}))[name] = new.count(node)
            if not here[name]:
                del here[name]
            if not here:
                del self._ranks_on[node]

    def of(self, model_tag: str, prefills: bool | None = None) -> list[Member]:
        """Of one pool, or of both."""
        return [m for m in self.values() if m.post.model == model_tag and prefills in (None, m.post.prefills)]

    def reports(self) -> list[Report]:
        return [member.report for member in self.values() if member.report]

    def places(self, report: Report) -> list[Place]:
        """Each of its ranks' place among all those on the same machine."""
        nodes, places = [rank.node for rank in report.ranks], []
        for number, node in enumerate(nodes):
            counts = list((here := self._ranks_on[node]).values())
            places.append((sum(counts[: list(here).index(report.id)]) + nodes[:number].count(node), sum(counts)))
        return places

    def donors(self, member: Member) -> list[Donor]:
        """A few, and not always the same, so that many new replicas do not all ask one."""
        if (model := member.post.model) not in self._donors:
            self._donors[model] = [m.report.donor for m in self.of(model) if m.report and m.report.donor]
        return random.sample(self._donors[model], min(3, len(self._donors[model])))
