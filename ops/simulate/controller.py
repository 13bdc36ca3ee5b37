"""Simulates the controller, which asks the real policies for the fleet's size and the replicas to start and stop."""

from collections import deque

from shoal.actors.policies import autoscaling, rollout
from shoal.actors.protocol.control import HEARTBEAT_SECONDS
from shoal.configs.settings import ModelSettings
from shoal.ops.simulate.fleet import SimulatedFleet, SimulatedNodeConfig
from shoal.ops.simulate.replica import SimulatedReplica


class SimulatedController:
    """Autoscales a simulated fleet. The initial replicas are ready at once, and later ones take time to start."""

    def __init__(self, fleet: SimulatedFleet, settings: ModelSettings, node_config: SimulatedNodeConfig) -> None:
        self._fleet = fleet
        self._settings = settings
        self._node_config = node_config
        self._targets = autoscaling.autoscaling_targets(settings, fleet.model.on_host)
        self._autoscaler = autoscaling.Autoscaler(0)
        # One entry per tick: (sum of TTFTs, first tokens, decoding requests, tokens a second).
        self._recent = deque[tuple[float, int, int, float]](
            maxlen=round(autoscaling.LATENCY_WINDOW_SECONDS / HEARTBEAT_SECONDS)
        )
        self._starting = deque[tuple[float, SimulatedReplica]]()  # (time when ready, replica), soonest first
        self.target_replicas = settings.initial_replicas(False)
        self.num_starts = 0
        for _ in range(self.target_replicas):
            fleet.add_replica().ready = True
        fleet.refresh_replicas(0)

    def tick(self, now: float) -> None:
        """Runs one heartbeat's autoscaling, and marks the replicas that have finished starting as ready."""
        fleet = self._fleet
        previous_target = self.target_replicas
        self._recent.append((sum(fleet.recent_ttfts), len(fleet.recent_ttfts), fleet.num_decoding, fleet.token_rate))
        fleet.recent_ttfts.clear()
        if limits := self._settings.replica_limits:
            if self._starting:
                self._autoscaler.restart_scale_down_delay(now)
            needed = autoscaling.estimate_replicas(
                self._collect_metrics(now), self._targets, previous_target, limits[1]
            )
            decided = self._autoscaler.decide(previous_target, needed, self._settings.scale_down_delay, now)
            self.target_replicas = self._settings.clamp_replicas(decided)
        changed = self.target_replicas != previous_target
        if changed:
            self._start_and_stop_replicas(now)
        while self._starting and self._starting[0][0] <= now:
            _, replica = self._starting.popleft()
            replica.ready = True
            changed = True
        if changed:
            fleet.refresh_replicas(now)
        else:
            fleet.admit(now)

    def _collect_metrics(self, now: float) -> autoscaling.AutoscalingMetrics:
        fleet = self._fleet
        ttft_sum, num_first_tokens, num_decoding, token_rate = map(sum, zip(*self._recent, strict=True))
        longest_wait = 0.0
        if fleet.awaiting_first_token and fleet.num_ready:
            longest_wait = now - next(iter(fleet.awaiting_first_token)).arrival_time
        return autoscaling.AutoscalingMetrics(
            num_calls=fleet.num_requests,
            num_sequences=fleet.num_requests,
            num_queued_tokens=fleet.queued_tokens,
            kv_used=fleet.kv_tokens / fleet.model.kv_tokens,
            kv_tokens=fleet.model.kv_tokens if fleet.num_ready else None,
            ttft=autoscaling.estimate_ttft(ttft_sum, num_first_tokens, len(fleet.awaiting_first_token), longest_wait),
            tpot=num_decoding / token_rate if num_decoding else 0,
            num_ready_replicas=fleet.num_ready,
        )

    def _start_and_stop_replicas(self, now: float) -> None:
        plan = rollout.plan_rollout(self.target_replicas, list(map(_to_rollout_replica, self._fleet.replicas.values())))
        for name in plan.to_stop:
            self._fleet.replicas[name].stopping = True
        for _ in range(plan.num_to_start):
            self._starting.append((now + self._node_config.start_seconds, self._fleet.add_replica()))
        self.num_starts += plan.num_to_start


def _to_rollout_replica(replica: SimulatedReplica) -> rollout.RolloutReplica:
    phase: rollout.RolloutPhase
    if replica.stopping:
        phase = "stopping"
    elif replica.ready:
        phase = "ready"
    else:
        phase = "starting"
    return rollout.RolloutReplica(replica.name, phase, "wanted", replica.num_sequences, frozenset([str(replica.node)]))
