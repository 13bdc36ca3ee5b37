"""Expert load as Prometheus metrics. The counts are the replicas' own, so each series names its replica."""

from collections.abc import Iterator

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shoal.actors.controller.balancer import ExpertStatus
from shoal.actors.messages import Report
from shoal.actors.policies.placement import imbalance

_LABELS = ("model_name", "replica")


class ExpertMetrics(Collector):
    def __init__(self) -> None:
        self._replicas: dict[tuple[str, str], ExpertStatus] = {}

    def update(self, reports: list[Report], experts: dict[str, ExpertStatus]) -> None:
        self._replicas = {(report.model, report.id): experts[report.id] for report in reports if report.id in experts}

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily(
            "shoal_expert_tokens", "Tokens that an expert was chosen for.", labels=(*_LABELS, "layer", "expert")
        )
        moved = CounterMetricFamily("shoal_experts_moved", "Experts copied to another slot.", labels=_LABELS)
        uneven = GaugeMetricFamily("shoal_expert_imbalance", "The busiest rank's load over the mean.", labels=_LABELS)
        for labels, status in self._replicas.items():
            for index, count in np.ndenumerate(status.report.counts):
                tokens.add_metric([*labels, *map(str, index)], float(count))
            moved.add_metric(labels, status.report.moved)
            uneven.add_metric(labels, imbalance(status.load, status.report.placement))
        if self._replicas:
            yield from (tokens, moved, uneven)
