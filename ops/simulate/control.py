"""A simulated controller, which asks the real policies for the fleet's size and for the replicas to start and stop."""

from collections import deque

from shoal.actors.messages import HEARTBEAT_SECONDS
from shoal.actors.policies import rollout, scaling
from shoal.configs.settings import ModelSettings
from shoal.ops.simulate.fleet import Fleet, Site
from shoal.ops.simulate.replica import Replica


class Control:
    def __init__(self, fleet: Fleet, settings: ModelSettings, site: Site) -> None:
        self._fleet, self._settings, self._site = fleet, settings, site
        self._targets, self._scaler = scaling.targets_of(settings, fleet.model.on_host), scaling.Autoscaler(0)
        self._recent = deque[tuple[float, int, int, float]](maxlen=round(scaling.LATENCY_SECONDS / HEARTBEAT_SECONDS))
        self._starting = deque[tuple[float, Replica]]()
        self.size, self.starts = settings.first_size(False), 0
        for _ in range(self.size):
            fleet.add().ready = True
        fleet.review(0)

    def tick(self, now: float) -> None:
        fleet, size = self._fleet, self.size
        self._recent.append((sum(fleet.waits), len(fleet.waits), fleet.decoding, fleet.token_rate))
        fleet.waits.clear()
        if limits := self._settings.size_limits:
            if self._starting:
                self._scaler.hold(now)
            needed = scaling.need(self._load(now), self._targets, size, limits[1])
            self.size = self._settings.within_limits(
                self._scaler.decide(size, needed, self._settings.scale_down_delay, now)
            )
        changed = self.size != size
        if changed:
            self._move(now)
        while self._starting and self._starting[0][0] <= now:
            self._starting.popleft()[1].ready = changed = True
        fleet.review(now) if changed else fleet.admit(now)

    def _load(self, now: float) -> scaling.Load:
        fleet = self._fleet
        waited, answered, decoding, token_rate = map(sum, zip(*self._recent, strict=True))
        longest = now - next(iter(fleet.unanswered)).arrived if fleet.unanswered and fleet.ready else 0
        return scaling.Load(
            calls=fleet.calls,
            sequences=fleet.calls,
            queued_tokens=fleet.queued_tokens,
            kv_used=fleet.kv_tokens / fleet.model.kv_tokens,
            kv_tokens=fleet.model.kv_tokens if fleet.ready else None,
            ttft=scaling.first_token_wait(waited, answered, len(fleet.unanswered), longest),
            tpot=decoding / token_rate if decoding else 0,
            ready=fleet.ready,
        )

    def _move(self, now: float) -> None:
        def entry(one: Replica) -> rollout.Entry:
            phase: rollout.Phase = "stopping" if one.stopping else "ready" if one.ready else "starting"
            return rollout.Entry(one.name, phase, "wanted", one.sequences, frozenset([str(one.node)]))

        moves = rollout.next_moves(self.size, list(map(entry, self._fleet.replicas.values())))
        for name in moves.stop:
            self._fleet.replicas[name].stopping = True
        self._starting += ((now + self._site.start_seconds, self._fleet.add()) for _ in range(moves.start))
        self.starts += moves.start
