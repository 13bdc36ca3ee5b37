"""What the gateways report, added up: for the autoscaler, and for each of them to know of the others."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field

from shoal.actors.messages import Counts, Demand, Elsewhere, GatewayReport, Report
from shoal.actors.policies.scaling import LATENCY_SECONDS, Load, first_token_wait

_GONE_SECONDS = 5  # of silence from a gateway


@dataclass
class _Gateway:
    demands: dict[str, Demand]
    heard: float
    untold: Counter[str] = field(default_factory=Counter)  # what tenants have spent at the others


def _added(tallies: list[tuple[float, int]]) -> tuple[float, int]:
    return sum(seconds for seconds, _ in tallies), sum(count for _, count in tallies)


class Traffic:
    def __init__(self) -> None:
        self._gateways: dict[str, _Gateway] = {}
        self._recent: deque[tuple[float, dict[str, Demand]]] = deque()
        self._counts: dict[str, Counts] = {}  # kept after a gateway has gone, so that no sum falls

    def hear(self, report: GatewayReport, now: float) -> Elsewhere:
        own = self._gateways.setdefault(report.id, _Gateway({}, now))
        own.demands, own.heard = report.demands, now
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
        total: Counts = {}
        for own in self._counts.values():
            for key, value in own.items():
                total[key] = total.get(key, 0) + value
        return total

    def models(self, now: float) -> set[str]:
        self._forget(now)
        return {name for gateway in self._gateways.values() for name in gateway.demands}

    def gateways(self, model: str) -> list[str]:
        self._forget(time.monotonic())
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
        self._gateways = {name: own for name, own in self._gateways.items() if now - own.heard < _GONE_SECONDS}
        while self._recent and now - self._recent[0][0] > LATENCY_SECONDS:
            self._recent.popleft()
