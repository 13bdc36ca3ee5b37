"""The KV stores as Prometheus metrics. The counts are the replicas' own, so each series names its replica."""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from shoal.actors.protocol.control import Heartbeat

_PREFIX = "shoal_kv_store_"
_FAMILIES = {
    "queries": ("counter", "Pages that a rank lacked, and looked for in a tier."),
    "hits": ("counter", "Those of them that it found there first."),
    "bytes": ("counter", "Bytes loaded from a tier, or saved to it."),
    "errors": ("counter", "Calls to a tier that failed or took too long, and pages that failed to verify."),
    "seconds": ("summary", "The time of calls to a tier."),
    "down": ("gauge", "Ranks that cannot reach a tier."),
}
# The family and suffix of each quantity that is not a counter.
_SAMPLES = {"seconds": ("seconds", "_sum"), "calls": ("seconds", "_count"), "down": ("down", "")}


class KVStoreMetrics(Collector):
    def __init__(self) -> None:
        self.heartbeats: list[Heartbeat] = []

    def collect(self) -> Iterator[Metric]:
        families = {name: Metric(_PREFIX + name, text, kind) for name, (kind, text) in _FAMILIES.items()}
        for report in self.heartbeats:
            for (quantity, tier, operation), value in report.kv_store_stats.items():
                family, suffix = _SAMPLES.get(quantity, (quantity, "_total"))
                labels = {"model_name": report.model, "replica": report.id, "tier": tier, "operation": operation}
                families[family].add_sample(_PREFIX + family + suffix, {k: v for k, v in labels.items() if v}, value)
        yield from (family for family in families.values() if family.samples)
