"""What the gateways report, added up: for the autoscaler, and for each of them to know of the others."""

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

_FINAL_TICKS = 1500  # of silence, ten minutes, after which a gateway's counts are taken as its last


@dataclass
class _GatewayLoad:
    demands: dict[str, ModelDemand]
    untold: Counter[str] = field(default_factory=Counter)  # what tenants have spent at the others


def _added(tallies: list[tuple[float, int]]) -> tuple[float, int]:
    return sum(seconds for seconds, _ in tallies), sum(count for _, count in tallies)


def _summed(parts: list[MetricSamples]) -> MetricSamples:
    total: MetricSamples = {}
    for part in parts:
        for key, value in part.items():
            total[key] = total.get(key, 0) + value
    return total


class GatewayLoadTracker:
    def __init__(self) -> None:
        self._gateways: dict[str, _GatewayLoad] = {}
        self._recent: deque[tuple[float, dict[str, ModelDemand]]] = deque()
        # The controller counts silence in its own ticks, so that a pause of its own drops no gateway.
        self._silent_ticks: dict[str, int] = {}
        self._counts: dict[str, MetricSamples] = {}  # kept after a gateway has gone, so that no sum falls
        self._final_counts: MetricSamples = {}  # summed over the gateways that went long ago

    def expire_gateways(self) -> None:
        """Drops the gateways that have been silent for too long. It is called once for each tick."""
        for name in list(self._silent_ticks):
            self._silent_ticks[name] += 1
            if self._silent_ticks[name] >= GATEWAY_TIMEOUT_TICKS:
                self._gateways.pop(name, None)
            if self._silent_ticks[name] >= _FINAL_TICKS:
                self._final_counts = _summed([self._final_counts, self._counts.pop(name, {})])
                del self._silent_ticks[name]

    def on_heartbeat(self, report: GatewayHeartbeat, now: float) -> PeerLoad:
        own = self._gateways.setdefault(report.id, _GatewayLoad({}))
        own.demands = report.demands
        self._silent_ticks[report.id] = 0
        self._recent.append((now, report.demands))
        if report.metric_samples is not None:
            self._counts[report.id] = report.metric_samples
        self._forget(now)
        others, sequences = [gateway for gateway in self._gateways.values() if gateway is not own], Counter[str]()
        for other in others:
            other.untold.update(report.tenant_tokens)
            sequences.update({model: demand.num_sequences for model, demand in other.demands.items()})
        spent, own.untold = own.untold, Counter()
        return PeerLoad(len(others), dict(sequences), dict(spent))

    def aggregate_metrics(self, gateway: str, counts: MetricSamples) -> MetricSamples:
        self._counts[gateway] = counts
        return _summed([self._final_counts, *self._counts.values()])

    def model_names(self) -> set[str]:
        return {name for gateway in self._gateways.values() for name in gateway.demands}

    def gateway_ids(self, model: str) -> list[str]:
        return [name for name, gateway in self._gateways.items() if model in gateway.demands]

    def num_queued_sequences(self, model: str) -> int:
        return sum(demand.num_queued_sequences for demand in self._demands(model))

    def autoscaling_metrics(
        self, model: str, ready: list[Heartbeat], now: float, is_prefill: bool = False
    ) -> AutoscalingMetrics:
        self._forget(now)
        demands, recent = self._demands(model), [own[model] for _, own in self._recent if model in own]
        if is_prefill:
            demands, recent = ([demand.prefill or ModelDemand() for demand in own] for own in (demands, recent))
        waited, answered = _added([demand.ttft for demand in recent])
        gaps, tokens = _added([demand.tpot for demand in recent])
        return AutoscalingMetrics(
            num_calls=sum(demand.num_calls for demand in demands),
            num_sequences=sum(demand.num_sequences for demand in demands),
            num_queued_tokens=sum(demand.num_queued_tokens for demand in demands),
            kv_used=sum(report.stats.kv_usage for report in ready),
            kv_tokens=min((report.stats.kv_pages * report.stats.page_size for report in ready), default=None),
            ttft=estimate_ttft(
                waited,
                answered,
                sum(demand.num_awaiting_first_token for demand in demands),
                max((demand.longest_wait_seconds for demand in demands), default=0),
            ),
            tpot=gaps / (tokens or 1),
            num_ready_replicas=len(ready),
        )

    def _demands(self, model: str) -> list[ModelDemand]:
        return [gateway.demands[model] for gateway in self._gateways.values() if model in gateway.demands]

    def _forget(self, now: float) -> None:
        while self._recent and now - self._recent[0][0] > LATENCY_WINDOW_SECONDS:
            self._recent.popleft()
