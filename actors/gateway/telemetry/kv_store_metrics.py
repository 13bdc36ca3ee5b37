"""Exports KV store activity as Prometheus metrics. Replicas do the counting, so each series names its replica."""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from shoal.actors.protocol.control import Heartbeat

_PREFIX = "shoal_kv_store_"
_FAMILIES = {
    "queries": ("counter", "Pages that a rank lacked, and looked for in a tier."),
    "hits": ("counter", "Queried pages for which this tier was the first to have them."),
    "bytes": ("counter", "Bytes loaded from a tier, or saved to it."),
    "errors": ("counter", "Calls to a tier that failed or took too long, and pages that failed to verify."),
    "seconds": ("summary", "The time of calls to a tier."),
    "down": ("gauge", "Ranks that cannot reach a tier."),
}
# The family and suffix of each quantity that is not a counter.
_SAMPLES = {"seconds": ("seconds", "_sum"), "calls": ("seconds", "_count"), "down": ("down", "")}


class KVStoreMetrics(Collector):
    """A collector that reads the KV store counters from the replicas' latest heartbeats."""

    def __init__(self) -> None:
        self.heartbeats: list[Heartbeat] = []

    def collect(self) -> Iterator[Metric]:
        """Yields each metric family that has samples."""
        families = {name: Metric(_PREFIX + name, text, kind) for name, (kind, text) in _FAMILIES.items()}
        for heartbeat in self.heartbeats:
            for (quantity, tier, operation), value in heartbeat.kv_store_stats.items():
                family, suffix = _SAMPLES.get(quantity, (quantity, "_total"))
                labels = {"model_name": heartbeat.model, "replica": heartbeat.id, "tier": tier, "operation": operation}
                labels = {name: label for name, label in labels.items() if label}
                families[family].add_sample(_PREFIX + family + suffix, labels, value)
        yield from (family for family in families.values() if family.samples)
