"""Keeps the fleet as it should be. From the saved state and what is known of replicas, nodes and traffic, it
asks the policies what to do. It calls neither Ray nor Serve: the actor does that."""

import secrets
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from shoal.actors.controller.deployer import Post, Survey
from shoal.actors.controller.desire import Desire, tag
from shoal.actors.controller.members import Member, Members
from shoal.actors.controller.nodes import Nodes
from shoal.actors.controller.resources import Plan, lacking
from shoal.actors.controller.store import State
from shoal.actors.controller.totals import Totals
from shoal.actors.controller.traffic import Traffic
from shoal.actors.messages import HEARTBEAT_SECONDS, LOADING_SILENCE, Orders, Report
from shoal.actors.policies import health, rollout, scaling
from shoal.configs.layout import read_layout
from shoal.configs.settings import POOLS

ROOM_SECONDS = 3  # that a new replica waits for room before an old one makes it
NODE_SECONDS = 600  # the same, where Ray's autoscaler may be bringing a node
LAG_SECONDS = 30
STEADY_SECONDS = 60  # without a failure, after which the next one counts as the first
PROVEN_SECONDS = 15  # of serving, after which the loss of a replica is no reason to wait before the next
CRASHES_TO_ROLL_BACK = 3

Say = Callable[[str, bool], None]  # a notice, and whether it is of a failure


@dataclass
class _Failures:
    in_a_row: int = 0
    last: float = float("-inf")
    last_loss: float = float("-inf")  # also of replicas that had served, which hold up no start
    of_change: int = 0  # among replicas with new settings, while those are on trial
    replaced: tuple[Desire, float] | None = None  # the settings before, and when their last replica went

    def is_recent(self, now: float) -> bool:
        return now - self.last <= STEADY_SECONDS


class Keeper:
    def __init__(self, state: State, say: Say) -> None:
        self.state, self._say = state, say
        self.members, self.nodes, self.traffic, self.totals = Members(), Nodes(state.barred), Traffic(), Totals()
        self.held: set[str] = set()  # models that must not autoscale: paused, or with weights that are lost
        self._scalers: dict[tuple[str, bool], scaling.Autoscaler] = {}  # by model and pool
        self._failures: defaultdict[str, _Failures] = defaultdict(_Failures)

    def model_of(self, member: Member) -> str | None:
        return next((name for name in self.state.models if tag(name) == member.post.model), None)

    def adopt(self, models: dict[str, Desire]) -> None:
        for name, desire in models.items():
            old = self.state.models.get(name)
            for prefills in POOLS:
                if old and old.size_of(prefills) != desire.size_of(prefills):
                    self._scalers.pop((name, prefills), None)  # so the new size stands for a whole delay
                    self._say_size(name, desire, prefills, "as it was asked to")
            if old and old.revision != desire.revision:
                self._failures.pop(name, None)
                self._say(f"{name}: replacing its replicas one by one, for new settings", False)
        for name in self.state.models.keys() - models.keys():
            self._failures.pop(name, None)
            for prefills in POOLS:
                self._scalers.pop((name, prefills), None)
        self.state.models = models

    def observe(self, survey: Survey, now: float) -> None:
        self.nodes.alive = survey.nodes
        for post in survey.posts:
            self.members.setdefault(post.id, Member(post, now, None))
        count = len(self.members)
        for member in list(self.members.values()):
            if not (seen := survey.posts.get(member.post)):
                self.end(member, "has stopped")
                del self.members[member.post.id]
            elif seen.status == "DELETING":
                member.stopping = True
                if seen.placed is not None and member.stopped_as is False:  # Serve has tried once more meanwhile
                    member.stopped_as = None
            elif seen.status == "DEPLOY_FAILED":
                self.could_not_start(member, seen.message, now)
            elif seen.placed or member.report:
                member.placed, member.crowded_since = True, None
                member.ran |= seen.status == "RUNNING"
            elif seen.placed is not None and member.crowded_since is None:
                member.crowded_since = now
        for member in self.members.values() if len(self.members) < count else ():
            member.crowded_since = member.crowded_since and now  # each gets time to take the room that was left

    def hear(self, member: Member, report: Report, now: float) -> Orders:
        self.totals.add(member.report, report)
        self.members.set_report(member, report)
        member.placed, member.crowded_since, member.silent_ticks = True, None, 0
        if member.serving and member.serving_since is None:
            member.ran, member.serving_since = True, now
        member.history.append(report.stats.work)
        donors = [] if member.serving else self.members.donors(member)
        return Orders(self.members.places(report), None, donors, member.profile)

    def must_wait(self, report: Report, now: float) -> bool:
        """While calls wait for a first token, replicas that would share its cores let the first one go ahead."""
        desire, others = self.state.models.get(report.model), self.members.reports()
        others = [other for other in others if other.model == report.model]
        if not (desire and desire.on_host) or any(other.stats.work.steps for other in others):
            return False
        beside = any(other.ranks[0].node == report.ranks[0].node for other in others)
        return beside and self.traffic.load(report.model, [], now).calls > 0

    def end(self, member: Member, how: str) -> None:
        if member.balancer:
            member.balancer.close()
        report, member.balancer, member.stopping = member.report, None, True
        self.members.set_report(member, None)
        if report:
            self._say(f"{report.model}: replica {report.id} {how}", False)

    def lose(self, member: Member, how: str, now: float) -> None:
        name, nodes, expected = self.model_of(member), member.nodes, member.stopping
        self.end(member, how)
        if expected or name is None:
            return
        failures = self._failures[name]
        failures.last_loss = now
        proven = member.serving_since is not None and now - member.serving_since > PROVEN_SECONDS
        if not proven and (member.asked > failures.last or not failures.is_recent(now)):  # one blow may fell several
            failures.in_a_row = failures.in_a_row + 1 if now - failures.last < 2 * STEADY_SECONDS else 1
            failures.last = now
        if self._on_trial(name, member):
            failures.of_change += 1
            if failures.of_change >= CRASHES_TO_ROLL_BACK:
                self._roll_back(name, f"{CRASHES_TO_ROLL_BACK} of the new replicas were lost")
        else:
            self._strike(nodes, name)

    def could_not_start(self, member: Member, cause: str, now: float) -> None:
        name = self.model_of(member)
        if member.stopping or name is None:
            return
        if self._on_trial(name, member) and self.state.models[name].fallback:
            self.end(member, "could not start")
            self._roll_back(name, cause)
        else:
            self._say(cause, True)
            self.lose(member, "could not start", now)

    def blame(self, member: Member, now: float) -> None:
        """Its cached pages are suspect too, so it gets no time to hand them over."""
        self._quarantine(sorted(member.nodes), "a replica gave NaN there")
        self.lose(member, "gave NaN where another did not, and was killed", now)

    def patrol(self, now: float) -> None:
        """Once for each tick."""
        self.traffic.patrol()
        for member in self.members.values():
            if (name := self.model_of(member)) and (member.report or (member.placed and not member.stopping)):
                member.silent_ticks += 1
                limit = max(self.state.models[name].settings.rank_timeout, 0 if member.ran else LOADING_SILENCE)
                if member.silent_ticks * HEARTBEAT_SECONDS > limit:
                    self.lose(member, "fell silent and was killed", now)
        serving = [member for member in self.members.values() if member.ready and member.history]
        lagging = set(health.laggards([member.pace() for member in serving]))
        for member in serving:
            member.lagging_since = (member.lagging_since or now) if member.post.id in lagging else None
            if member.lagging_since and now - member.lagging_since > LAG_SECONDS:
                member.lagging_since = None
                self._quarantine(sorted(member.nodes), f"a replica was over {health.LAG} times slower there")

    def decide(self, now: float) -> dict[Post, Plan]:
        """Marks the members that are to stop, and gives the replicas to start."""
        offered = {tag(name) for name in (*self.state.models, *self.traffic.models())}
        for member in self.members.values():  # a model that was taken out serves until its last gateway has drained
            member.stopping |= member.post.model not in offered
        starts: dict[Post, Plan] = {}
        for name in self.state.models:
            reopened = self._is_stranded(name, now) and self._reopen_for(name)
            for prefills in POOLS:
                self._autoscale(name, prefills, now)
            if not reopened:  # or new settings would be rolled back for lack of the room that they have just got
                self._judge_change(name, now)
            for prefills in POOLS:
                starts |= self._move(name, prefills, now)
        return starts

    def _move(self, name: str, prefills: bool, now: float) -> dict[Post, Plan]:
        desire, failures = self.state.models[name], self._failures[name]
        moves = rollout.next_moves(desire.size_of(prefills), self._entries(name, now, prefills))
        by_reason = defaultdict[str, list[str]](list)
        for replica in moves.stop:
            self.members[replica].stopping = True
            by_reason[self._why_stop(self.members[replica], desire)].append(replica)
        for reason, replicas in by_reason.items():
            which = f"replica {replicas[0]}" if len(replicas) == 1 else f"{len(replicas)} replicas"
            self._say(f"{name}: stopping {which}, {reason}", False)
        count = moves.start if now >= failures.last + health.backoff(failures.in_a_row) else 0
        return {Post(tag(name), desire.revision, secrets.token_hex(4), prefills): desire.plan for _ in range(count)}

    def _why_stop(self, member: Member, desire: Desire) -> str:
        if member.post.revision != desire.revision:
            return "for other settings"
        if member.evicted or member.nodes & self.nodes.barred():
            return "to leave a drained or quarantined node"
        return "for lack of room" if member.crowded_since else "since there are more than are wanted"

    def _autoscale(self, name: str, prefills: bool, now: float) -> None:
        desire, members = self.state.models[name], self.members.of(tag(name), prefills)
        model, size = desire.settings, desire.size_of(prefills)
        if name in self.held:
            self._scalers.pop((name, prefills), None)
        if not (limits := model.limits(prefills)) or name in self.held:
            return
        ready = [m.report for m in members if m.report and m.ready and not m.stopping]
        targets = scaling.targets_of(model, desire.on_host)
        needed = scaling.need(self.traffic.load(name, ready, now, prefills), targets, size, limits[1])
        scaler = self._scalers.setdefault((name, prefills), scaling.Autoscaler(now))
        if any(m.placed and not (m.ran or m.stopping) for m in members):  # one is loading
            scaler.hold(now)
        if (wanted := model.within_limits(scaler.decide(size, needed, model.scale_down_delay, now), prefills)) != size:
            self.state.models[name] = desire.resized(prefills, wanted)
            rise = f"since its {needed.measure} call for {needed.least:.1f} replicas"
            fall = "since fewer would have done for the whole scale-down delay"
            self._say_size(name, self.state.models[name], prefills, rise if wanted > size else fall)

    def _say_size(self, name: str, desire: Desire, prefills: bool, reason: str) -> None:
        self._say(f"{name}: scaling {'its prefill pool ' * prefills}to {desire.size_of(prefills)}, {reason}", False)

    def _entries(self, name: str, now: float, prefills: bool | None = None) -> list[rollout.Entry]:
        revision, members = self.state.models[name].revision, self.members.of(tag(name), prefills)
        barred, drained = self.nodes.barred(), self.nodes.barred(drained_only=True)
        usual = NODE_SECONDS if self.state.wait_for_nodes else ROOM_SECONDS
        patience = self.state.models[name].settings.room_timeout or usual
        entries = []
        for member in members:
            standing: rollout.Standing = "wanted"
            if member.post.revision != revision or member.nodes & drained or member.evicted:
                standing = "outdated"
            elif member.nodes & barred or (member.crowded_since is not None and member.barred != barred):
                standing = "unwelcome"
            entries.append(
                rollout.Entry(member.post.id, member.phase(now, patience), standing, member.load, member.nodes)
            )
        return entries

    def _judge_change(self, name: str, now: float) -> None:
        desire, failures, members = self.state.models[name], self._failures[name], self.members.of(tag(name))
        if failures.replaced and now - max(failures.replaced[1], failures.last_loss) > STEADY_SECONDS:
            failures.replaced = None
        if not desire.fallback:
            return
        phases = [entry.phase for entry in self._entries(name, now)]
        (model, needs), count = desire.plan, max(1, min(desire.size, phases.count("ready")))
        whole = [node.resources for node in self.nodes.usable()]
        if "crowded" in phases and (scarce := lacking(needs, count * read_layout(model).size, whole)):
            self._roll_back(name, f"even without the old replicas, there is too little {scarce[0]} for {count} new")
        elif all(member.post.revision == desire.revision for member in members):
            if "ready" in phases and "starting" not in phases:
                failures.replaced, self.state.models[name] = (
                    (desire.fallback, now),
                    structs.replace(desire, fallback=None),
                )
                self._say(f"{name}: every replica has the new settings", False)
            elif set(phases) == {"crowded"}:
                self._roll_back(name, "the cluster has no room for one new replica")

    def _on_trial(self, name: str, member: Member) -> bool:
        """New settings are, until they have served for a while everywhere."""
        desire = self.state.models[name]
        return bool(desire.fallback or self._failures[name].replaced) and member.post.revision == desire.revision

    def _roll_back(self, name: str, cause: str) -> None:
        desire, replaced = self.state.models[name], self._failures[name].replaced
        self.state.models[name] = (structs.replace(desire, fallback=replaced[0]) if replaced else desire).rolled_back()
        self._failures.pop(name, None)
        self._say(f"{name}: rolled back to the settings before: {cause}", True)

    def _strike(self, node_ids: frozenset[str], name: str) -> None:
        """A node that fails too often but cannot be quarantined may take another's place, if the model is down."""
        struck, reason = [node for node in node_ids if self.nodes.strike(node)], "replicas keep failing there"
        self._quarantine(struck, reason)
        spared = any(node.id in struck for node in self.nodes.usable())
        served = any(member.serving for member in self.members.of(tag(name), prefills=False))
        if spared and not served and self._reopen_for(name):
            self._quarantine(struck, reason)

    def _is_stranded(self, name: str, now: float) -> bool:
        """Whether none of its replicas has found room, though each has tried every node that is open now."""
        members = self.members.of(tag(name), prefills=False)
        if {member.phase(now, ROOM_SECONDS) for member in members} != {"crowded"}:
            return False
        return {member.barred for member in members} == {self.nodes.barred()}

    def _reopen_for(self, name: str) -> bool:
        """A suspect node is better than no replica."""
        if node := self.nodes.lift_quarantine(self.state.models[name].plan):
            self._say(f"node {node.address} ({node.id[:8]}) is open again: {name} has no room without it", False)
        return node is not None

    def _quarantine(self, node_ids: list[str], reason: str) -> None:
        for node_id in node_ids:
            if node := self.nodes.quarantine(node_id, reason, [desire.plan for desire in self.state.models.values()]):
                self._say(f"node {node.address} ({node.id[:8]}) is quarantined: {reason}", False)
