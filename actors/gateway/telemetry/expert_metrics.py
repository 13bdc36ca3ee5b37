"""Expert load as Prometheus metrics. The counts are the replicas' own, so each series names its replica."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shoal.actors.policies.expert_placement import imbalance
from shoal.actors.protocol.control import ExpertLoadStatus, Heartbeat

_LABELS, _TOKENS = ("model_name", "replica"), "shoal_expert_tokens_total"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class ExpertMetrics(Collector):
    def __init__(self) -> None:
        self._replicas: dict[tuple[str, str], ExpertLoadStatus] = {}

    def update(self, reports: list[Heartbeat], experts: dict[str, ExpertLoadStatus]) -> None:
        self._replicas = {(report.model, report.id): experts[report.id] for report in reports if report.id in experts}

    def render(self) -> bytes:
        """From any thread. A replica can have 15,000 series of tokens, which the library is slow to write."""
        if not (replicas := self._replicas):
            return b""
        lines = [f"# HELP {_TOKENS} Tokens that an expert was chosen for.\n# TYPE {_TOKENS} counter\n"]
        for (model, replica), status in replicas.items():
            owner = f'model_name="{model.translate(_ESCAPES)}",replica="{replica.translate(_ESCAPES)}"'
            for layer, counts in enumerate(status.report.token_counts.tolist()):
                rest = f'layer="{layer}",{owner}'
                lines += [f'{_TOKENS}{{expert="{expert}",{rest}}} {count:.1f}\n' for expert, count in enumerate(counts)]
        return "".join(lines).encode() + generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        moved = CounterMetricFamily("shoal_experts_moved", "Experts copied to another slot.", labels=_LABELS)
        uneven = GaugeMetricFamily("shoal_expert_imbalance", "The busiest rank's load over the mean.", labels=_LABELS)
        for labels, status in self._replicas.items():
            moved.add_metric(labels, status.report.num_moved)
            uneven.add_metric(labels, imbalance(status.load, status.report.placement))
        yield from (moved, uneven)
