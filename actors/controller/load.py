"""Adds up the gateways' heartbeats, for the autoscaler and so that each gateway knows the others' load."""

from collections import Counter, deque
from dataclasses import dataclass, field

from shoal.actors.policies.autoscaling import LATENCY_WINDOW_SECONDS, AutoscalingMetrics, estimate_ttft
from shoal.actors.protocol.control import (
    GATEWAY_TIMEOUT_TICKS,
    GatewayHeartbeat,
    Heartbeat,
    MetricSamples,
    ModelDemand,
    PeerLoad,
)

_RETIRE_AFTER_TICKS = 1500  # after this much silence (ten minutes), a gateway's metrics are taken as final


@dataclass
class _GatewayLoad:
    """One gateway's latest demand, and the tokens used at other gateways that it has not been sent yet."""

    demands: dict[str, ModelDemand]
    unsent_tenant_tokens: Counter[str] = field(default_factory=Counter)  # by tenant


def _sum_latencies(tallies: list[tuple[float, int]]) -> tuple[float, int]:
    return sum(seconds for seconds, _ in tallies), sum(count for _, count in tallies)


def _sum_samples(parts: list[MetricSamples]) -> MetricSamples:
    total: MetricSamples = {}
    for part in parts:
        for key, value in part.items():
            total[key] = total.get(key, 0) + value
    return total


class GatewayLoadTracker:
    """The living gateways, with their load and their metrics."""

    def __init__(self) -> None:
        self._gateways: dict[str, _GatewayLoad] = {}
        self._recent: deque[tuple[float, dict[str, ModelDemand]]] = deque()
        # The controller counts silence in its own ticks, so that a pause of its own drops no gateway.
        self._silent_ticks: dict[str, int] = {}
        self._metric_samples: dict[str, MetricSamples] = {}  # kept after a gateway has gone, so that no sum falls
        self._retired_samples: MetricSamples = {}  # summed over the gateways that went long ago

    def expire_gateways(self) -> None:
        """Drops the gateways that have been silent for too long. It is called once for each tick."""
        for name in list(self._silent_ticks):
            self._silent_ticks[name] += 1
            if self._silent_ticks[name] >= GATEWAY_TIMEOUT_TICKS:
                self._gateways.pop(name, None)
            if self._silent_ticks[name] >= _RETIRE_AFTER_TICKS:
                self._retired_samples = _sum_samples([self._retired_samples, self._metric_samples.pop(name, {})])
                del self._silent_ticks[name]

    def on_heartbeat(self, heartbeat: GatewayHeartbeat, now: float) -> PeerLoad:
        """Records a gateway's heartbeat, and returns the load at the other gateways."""
        sender = self._gateways.setdefault(heartbeat.id, _GatewayLoad({}))
        sender.demands = heartbeat.demands
        self._silent_ticks[heartbeat.id] = 0
        self._recent.append((now, heartbeat.demands))
        if heartbeat.metric_samples is not None:
            self._metric_samples[heartbeat.id] = heartbeat.metric_samples
        self._drop_old_demands(now)
        others = [gateway for gateway in self._gateways.values() if gateway is not sender]
        sequences = Counter[str]()
        for other in others:
            other.unsent_tenant_tokens.update(heartbeat.tenant_tokens)
            sequences.update({model: demand.num_sequences for model, demand in other.demands.items()})
        spent = sender.unsent_tenant_tokens
        sender.unsent_tenant_tokens = Counter()
        return PeerLoad(len(others), dict(sequences), dict(spent))

    def aggregate_metrics(self, gateway: str, counts: MetricSamples) -> MetricSamples:
        """Records one gateway's metrics, and returns the sums over all gateways, past and present."""
        self._metric_samples[gateway] = counts
        return _sum_samples([self._retired_samples, *self._metric_samples.values()])

    def model_names(self) -> set[str]:
        return {name for gateway in self._gateways.values() for name in gateway.demands}

    def gateway_ids(self, model: str) -> list[str]:
        return [name for name, gateway in self._gateways.items() if model in gateway.demands]

    def num_queued_sequences(self, model: str) -> int:
        return sum(demand.num_queued_sequences for demand in self._demands(model))

    def autoscaling_metrics(
        self, model: str, ready: list[Heartbeat], now: float, is_prefill: bool = False
    ) -> AutoscalingMetrics:
        """Returns the load on one pool of a model, given the heartbeats of its ready replicas."""
        self._drop_old_demands(now)
        demands = self._demands(model)
        recent = [by_model[model] for _, by_model in self._recent if model in by_model]
        if is_prefill:
            demands = [demand.prefill or ModelDemand() for demand in demands]
            recent = [demand.prefill or ModelDemand() for demand in recent]
        ttft_seconds, num_first_tokens = _sum_latencies([demand.ttft for demand in recent])
        tpot_seconds, num_later_tokens = _sum_latencies([demand.tpot for demand in recent])
        return AutoscalingMetrics(
            num_calls=sum(demand.num_calls for demand in demands),
            num_sequences=sum(demand.num_sequences for demand in demands),
            num_queued_tokens=sum(demand.num_queued_tokens for demand in demands),
            kv_used=sum(heartbeat.stats.kv_usage for heartbeat in ready),
            kv_tokens=min((heartbeat.stats.kv_pages * heartbeat.stats.page_size for heartbeat in ready), default=None),
            ttft=estimate_ttft(
                ttft_seconds,
                num_first_tokens,
                sum(demand.num_awaiting_first_token for demand in demands),
                max((demand.longest_wait_seconds for demand in demands), default=0),
            ),
            tpot=tpot_seconds / (num_later_tokens or 1),
            num_ready_replicas=len(ready),
        )

    def _demands(self, model: str) -> list[ModelDemand]:
        return [gateway.demands[model] for gateway in self._gateways.values() if model in gateway.demands]

    def _drop_old_demands(self, now: float) -> None:
        while self._recent and now - self._recent[0][0] > LATENCY_WINDOW_SECONDS:
            self._recent.popleft()
