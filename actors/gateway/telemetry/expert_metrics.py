"""Exports MoE expert load as Prometheus metrics. Replicas do the counting, so each series names its replica."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shoal.actors.policies.expert_placement import imbalance
from shoal.actors.protocol.control import ExpertLoadStatus, Heartbeat

_LABELS = ("model_name", "replica")
_TOKENS_METRIC = "shoal_expert_tokens_total"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class ExpertMetrics(Collector):
    """Holds the latest expert load of each replica, and renders it for `/metrics`."""

    def __init__(self) -> None:
        self._replicas: dict[tuple[str, str], ExpertLoadStatus] = {}  # by model name and replica id

    def update(self, heartbeats: list[Heartbeat], experts: dict[str, ExpertLoadStatus]) -> None:
        """Replaces the stored load. `experts` is keyed by replica id."""
        self._replicas = {
            (heartbeat.model, heartbeat.id): experts[heartbeat.id]
            for heartbeat in heartbeats
            if heartbeat.id in experts
        }

    def render(self) -> bytes:
        """Returns the metrics in Prometheus's text format. It may be called from any thread.

        A replica can have 15,000 token series. prometheus_client is slow to write so many, so they are formatted here.
        """
        replicas = self._replicas
        if not replicas:
            return b""
        lines = [f"# HELP {_TOKENS_METRIC} Tokens that an expert was chosen for.\n# TYPE {_TOKENS_METRIC} counter\n"]
        for (model, replica), status in replicas.items():
            replica_labels = f'model_name="{model.translate(_ESCAPES)}",replica="{replica.translate(_ESCAPES)}"'
            for layer, counts in enumerate(status.report.token_counts.tolist()):
                labels = f'layer="{layer}",{replica_labels}'
                lines += [
                    f'{_TOKENS_METRIC}{{expert="{expert}",{labels}}} {count:.1f}\n'
                    for expert, count in enumerate(counts)
                ]
        return "".join(lines).encode() + generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Yields the two metrics that have one series for each replica."""
        moved = CounterMetricFamily("shoal_experts_moved", "Experts copied to another slot.", labels=_LABELS)
        imbalances = GaugeMetricFamily(
            "shoal_expert_imbalance", "The busiest rank's load over the mean.", labels=_LABELS
        )
        for labels, status in self._replicas.items():
            moved.add_metric(labels, status.report.num_moved)
            imbalances.add_metric(labels, imbalance(status.load, status.report.placement))
        yield from (moved, imbalances)
