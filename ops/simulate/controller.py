"""A simulated controller, which asks the real policies for the fleet's size and for the replicas to start and stop."""

from collections import deque

from shoal.actors.policies import autoscaling, rollout
from shoal.actors.protocol.control import HEARTBEAT_SECONDS
from shoal.configs.settings import ModelSettings
from shoal.ops.simulate.fleet import SimulatedFleet, SimulatedNodeConfig
from shoal.ops.simulate.replica import SimulatedReplica


class SimulatedController:
    def __init__(self, fleet: SimulatedFleet, settings: ModelSettings, site: SimulatedNodeConfig) -> None:
        self._fleet, self._settings, self._site = fleet, settings, site
        self._targets, self._scaler = (
            autoscaling.autoscaling_targets(settings, fleet.model.on_host),
            autoscaling.Autoscaler(0),
        )
        self._recent = deque[tuple[float, int, int, float]](
            maxlen=round(autoscaling.LATENCY_WINDOW_SECONDS / HEARTBEAT_SECONDS)
        )
        self._starting = deque[tuple[float, SimulatedReplica]]()
        self.target_replicas, self.num_starts = settings.initial_replicas(False), 0
        for _ in range(self.target_replicas):
            fleet.add_replica().ready = True
        fleet.refresh_replicas(0)

    def tick(self, now: float) -> None:
        fleet, size = self._fleet, self.target_replicas
        self._recent.append((sum(fleet.recent_ttfts), len(fleet.recent_ttfts), fleet.num_decoding, fleet.token_rate))
        fleet.recent_ttfts.clear()
        if limits := self._settings.replica_limits:
            if self._starting:
                self._scaler.restart_scale_down_delay(now)
            needed = autoscaling.estimate_replicas(self._load(now), self._targets, size, limits[1])
            self.target_replicas = self._settings.clamp_replicas(
                self._scaler.decide(size, needed, self._settings.scale_down_delay, now)
            )
        changed = self.target_replicas != size
        if changed:
            self._move(now)
        while self._starting and self._starting[0][0] <= now:
            self._starting.popleft()[1].ready = changed = True
        fleet.refresh_replicas(now) if changed else fleet.admit(now)

    def _load(self, now: float) -> autoscaling.AutoscalingMetrics:
        fleet = self._fleet
        waited, answered, decoding, token_rate = map(sum, zip(*self._recent, strict=True))
        longest = (
            now - next(iter(fleet.awaiting_first_token)).arrival_time
            if fleet.awaiting_first_token and fleet.num_ready
            else 0
        )
        return autoscaling.AutoscalingMetrics(
            num_calls=fleet.num_requests,
            num_sequences=fleet.num_requests,
            num_queued_tokens=fleet.queued_tokens,
            kv_used=fleet.kv_tokens / fleet.model.kv_tokens,
            kv_tokens=fleet.model.kv_tokens if fleet.num_ready else None,
            ttft=autoscaling.estimate_ttft(waited, answered, len(fleet.awaiting_first_token), longest),
            tpot=decoding / token_rate if decoding else 0,
            num_ready_replicas=fleet.num_ready,
        )

    def _move(self, now: float) -> None:
        def entry(one: SimulatedReplica) -> rollout.RolloutReplica:
            phase: rollout.RolloutPhase = "stopping" if one.stopping else "ready" if one.ready else "starting"
            return rollout.RolloutReplica(one.name, phase, "wanted", one.num_sequences, frozenset([str(one.node)]))

        moves = rollout.plan_rollout(self.target_replicas, list(map(entry, self._fleet.replicas.values())))
        for name in moves.to_stop:
            self._fleet.replicas[name].stopping = True
        self._starting += (
            (now + self._site.start_seconds, self._fleet.add_replica()) for _ in range(moves.num_to_start)
        )
        self.num_starts += moves.num_to_start
