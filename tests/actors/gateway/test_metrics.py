from types import SimpleNamespace

import numpy as np
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from shoal.actors.controller.engine_counters import EngineCounterTotals
from shoal.actors.gateway.telemetry.expert_metrics import ExpertMetrics
from shoal.actors.gateway.telemetry.metrics import GatewayMetrics
from shoal.actors.gateway.telemetry.token_metrics import TokenMetrics
from shoal.actors.protocol.control import FleetMetricsSnapshot, Heartbeat
from shoal.engine.request import EngineStats


def samples(text, name):
    return [s for family in text_string_to_metric_families(text.decode()) for s in family.samples if s.name == name]


def test_a_gateway_counts_what_replicas_did_before_it_came():
    totals = EngineCounterTotals()
    metrics = GatewayMetrics(["m"])
    for replica, counts in (("gone", (0, 90, 100)), ("here", (0, 5))):
        reports = [Heartbeat(replica, "m", (), stats=EngineStats(preemptions=count)) for count in counts]
        for before, now in zip([None, *reports], reports, strict=False):
            totals.add(before, now)
    metrics.update(FleetMetricsSnapshot(metrics.counts(), totals.by_model, {"m": 0}, reports[-1:], {}))
    assert [sample.value for sample in samples(metrics.render(with_tenants=False), "vllm:num_preemptions_total")] == [
        105
    ]


def test_the_gaps_between_tokens_are_counted_as_prometheus_client_would():
    name = "vllm:inter_token_latency_seconds"
    bounds = [0.25, 1, 4]
    metrics = TokenMetrics(bounds)
    ours = CollectorRegistry()
    ours.register(metrics)
    reference = CollectorRegistry()
    histogram = Histogram(name, "", ["model_name"], registry=reference, buckets=bounds)
    for seconds, count in ((0, 1), (0.25, 3), (0.5, 2), (4, 1), (9, 5)):
        metrics.for_model("m").record_inter_token_latency(seconds, count)
        for _ in range(count):
            histogram.labels("m").observe(seconds)
    for sample in (f"{name}_bucket", f"{name}_count", f"{name}_sum"):
        assert samples(generate_latest(ours), sample) == samples(generate_latest(reference), sample) != []


def test_a_models_name_stays_a_label_of_its_experts():
    model = 'a"} 1\nb\\'
    counts = np.array([[3, 4]])
    metrics = ExpertMetrics()
    status = SimpleNamespace(
        load=counts, report=SimpleNamespace(token_counts=counts, num_moved=0, placement=np.array([[[0], [1]]]))
    )
    metrics.update([Heartbeat("r", model, ())], {"r": status})
    assert [(sample.labels, sample.value) for sample in samples(metrics.render(), "shoal_expert_tokens_total")] == [
        ({"model_name": model, "replica": "r", "layer": "0", "expert": str(expert)}, count)
        for expert, count in enumerate((3, 4))
    ]
