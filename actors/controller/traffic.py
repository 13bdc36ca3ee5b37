"""What the gateways report, added up: for the autoscaler, and for each of them to know of the others."""

from collections import Counter, deque
from dataclasses import dataclass, field

from shoal.actors.messages import GATEWAY_GONE_TICKS, Counts, Demand, Elsewhere, GatewayReport, Report
from shoal.actors.policies.scaling import LATENCY_SECONDS, Load, first_token_wait

_FINAL_TICKS = 1500  # of silence, ten minutes, after which a gateway's counts are taken as its last


@dataclass
class _Gateway:
    demands: dict[str, Demand]
    untold: Counter[str] = field(default_factory=Counter)  # what tenants have spent at the others


def _added(tallies: list[tuple[float, int]]) -> tuple[float, int]:
    return sum(seconds for seconds, _ in tallies), sum(count for _, count in tallies)


def _summed(parts: list[Counts]) -> Counts:
    total: Counts = {}
    for part in parts:
        for key, value in part.items():
            total[key] = total.get(key, 0) + value
    return total


class Traffic:
    def __init__(self) -> None:
        self._gateways: dict[str, _Gateway] = {}
        self._recent: deque[tuple[float, dict[str, Demand]]] = deque()
        # The controller counts silence in its own ticks, so that a pause of its own drops no gateway.
        self._silent_ticks: dict[str, int] = {}
        self._counts: dict[str, Counts] = {}  # kept after a gateway has gone, so that no sum falls
        self._final_counts: Counts = {}  # summed over the gateways that went long ago

    def patrol(self) -> None:
        """Drops the gateways that have been silent for too long. It is called once for each tick."""
        for name in list(self._silent_ticks):
            self._silent_ticks[name] += 1
            if self._silent_ticks[name] >= GATEWAY_GONE_TICKS:
                self._gateways.pop(name, None)
            if self._silent_ticks[name] >= _FINAL_TICKS:
                self._final_counts = _summed([self._final_counts, self._counts.pop(name, {})])
                del self._silent_ticks[name]

    def hear(self, report: GatewayReport, now: float) -> Elsewhere:
        own = self._gateways.setdefault(report.id, _Gateway({}))
        own.demands = report.demands
        self._silent_ticks[report.id] = 0
        self._recent.append((now, report.demands))
        if report.counts is not None:
            self._counts[report.id] = report.counts
        self._forget(now)
        others, sequences = [gateway for gateway in self._gateways.values() if gateway is not own], Counter[str]()
        for other in others:
            other.untold.update(report.spent)
            sequences.update({model: demand.sequences for model, demand in other.demands.items()})
        spent, own.untold = own.untold, Counter()
        return Elsewhere(len(others), dict(sequences), dict(spent))

    def add_up(self, gateway: str, counts: Counts) -> Counts:
        self._counts[gateway] = counts
        return _summed([self._final_counts, *self._counts.values()])

    def models(self) -> set[str]:
        return {name for gateway in self._gateways.values() for name in gateway.demands}

    def gateways(self, model: str) -> list[str]:
        return [name for name, gateway in self._gateways.items() if model in gateway.demands]

    def held(self, model: str) -> int:
        return sum(demand.held for demand in self._demands(model))

    def load(self, model: str, ready: list[Report], now: float, prefills: bool = False) -> Load:
        self._forget(now)
        demands, recent = self._demands(model), [own[model] for _, own in self._recent if model in own]
        if prefills:
            demands, recent = ([demand.prefill or Demand() for demand in own] for own in (demands, recent))
        waited, answered = _added([demand.ttft for demand in recent])
        gaps, tokens = _added([demand.tpot for demand in recent])
        return Load(
            calls=sum(demand.calls for demand in demands),
            sequences=sum(demand.sequences for demand in demands),
            queued_tokens=sum(demand.queued_tokens for demand in demands),
            kv_used=sum(report.stats.kv_usage for report in ready),
            kv_tokens=min((report.stats.kv_pages * report.stats.page_size for report in ready), default=None),
            ttft=first_token_wait(
                waited,
                answered,
                sum(demand.unanswered for demand in demands),
                max((demand.longest_wait for demand in demands), default=0),
            ),
            tpot=gaps / (tokens or 1),
            ready=len(ready),
        )

    def _demands(self, model: str) -> list[Demand]:
        return [gateway.demands[model] for gateway in self._gateways.values() if model in gateway.demands]

    def _forget(self, now: float) -> None:
        while self._recent and now - self._recent[0][0] > LATENCY_SECONDS:
            self._recent.popleft()
