"""Prometheus metrics, under vLLM's names where it has them.

Counts and latencies are taken in the gateways, where every call passes, and the controller adds them up at
each scrape. Gauges come from the replicas' heartbeats.
"""

import time
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from shoal.actors.gateway.telemetry.context import RequestContext
from shoal.actors.gateway.telemetry.kv_store_metrics import KVStoreMetrics
from shoal.actors.gateway.telemetry.token_metrics import TokenMetrics
from shoal.actors.protocol.control import FleetMetricsSnapshot, MetricSamples
from shoal.actors.protocol.lora_messages import LoraCatalog, LoraStats
from shoal.api.outputs.output_processor import ChoiceState, OutputProcessor

# Counters that the engines keep, in the order of `FleetMetricsSnapshot.engine_counters`.
_ENGINE_COUNTERS = {
    "vllm:num_preemptions": "Times that a choice gave up its pages.",
    "vllm:spec_decode_num_drafts": "Times that a choice had draft tokens in a step.",
    "vllm:spec_decode_num_draft_tokens": "Draft tokens that were verified.",
    "vllm:spec_decode_num_accepted_tokens": "Draft tokens that were accepted.",
}
_LATENCY_BUCKETS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)] + [
    1000,
    3600,
]


class _FleetTotalsCollector(Collector):
    """Exports this gateway's counters and histograms with their values summed over all gateways."""

    def __init__(self) -> None:
        self.local_registry = CollectorRegistry()
        self.fleet_totals = MetricSamples()  # from the controller; empty until it has answered a scrape

    def counts(self) -> MetricSamples:
        """Returns this gateway's own samples, for the controller to add up."""
        return {
            (family.name, sample.name, tuple(sample.labels.items())): sample.value
            for family in self.local_registry.collect()
            for sample in family.samples
            if not sample.name.endswith("_created")
        }

    def collect(self) -> Iterator[Metric]:
        """Yields the fleet's totals, or this gateway's own counts if there are no totals yet."""
        families = {
            family.name: Metric(family.name, family.documentation, family.type)
            for family in self.local_registry.collect()
        }
        for (family, name, labels), value in (self.fleet_totals or self.counts()).items():
            if family in families:
                families[family].add_sample(name, dict(labels), value)
        yield from families.values()


class _TenantFilterCollector(Collector):
    """Exports another collector's metrics without the samples that name a tenant."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    def collect(self) -> Iterator[Metric]:
        for family in self._collector.collect():
            family.samples = [sample for sample in family.samples if "tenant" not in sample.labels]
            yield family


class GatewayMetrics:
    """Declares a gateway's Prometheus metrics, and renders them. It is also a `RequestObserver`."""

    def __init__(self, models: Iterable[str]) -> None:
        self._registry = CollectorRegistry()
        self._summed = _FleetTotalsCollector()
        self.counts = self._summed.counts
        self._declare_counters()
        self._declare_gauges()
        self._stores = KVStoreMetrics()
        self._registry.register(self._stores)
        self._registry.register(self._summed)
        for model in models:
            self._create_series(model)

    def _declare_counters(self) -> None:
        """Declares the counters and histograms, which are summed over all gateways."""

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, ["model_name", *labels], registry=self._summed.local_registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, ["model_name"], registry=self._summed.local_registry, buckets=_LATENCY_BUCKETS)

        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, once for each choice.")
        self.cached_tokens = counter("vllm:prefix_cache_hits", "Prompt tokens that came from the prefix cache.")
        self.queried_tokens = counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.tokens = TokenMetrics(_LATENCY_BUCKETS)
        self._summed.local_registry.register(self.tokens)
        self.successes = counter("vllm:request_success", "Choices finished.", "finished_reason")
        self._calls = counter("shoal_calls", "Calls to the client routes, by how each ended.", "status")
        self.unfinished = counter("shoal_requests_unfinished", "Choices ended by a disconnect or an error.")
        self.refused = counter("shoal_requests_refused", "Choices turned away or cut off, for load or time.", "reason")
        self.moved = counter("shoal_requests_moved", "Choices that went on in another replica.", "how")
        self.kv_transfer_bytes = counter("shoal_kv_transfer_bytes", "KV pages copied between replicas.")
        self.tenant_tokens = counter("shoal_tenant_tokens", "A tenant's prompt and output tokens.", "tenant")
        self.time_to_first_token = histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self.e2e_latency = histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")
        self.queue_time = histogram("vllm:request_queue_time_seconds", "From joining the queue to the first step.")
        for name, text in _ENGINE_COUNTERS.items():
            counter(name, text)

    def _declare_gauges(self) -> None:
        """Declares the gauges, which describe the whole fleet and so are not summed."""

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, ["model_name", *labels], registry=self._registry)

        self._running = gauge("vllm:num_requests_running", "Choices that hold KV pages.")
        self._waiting = gauge("vllm:num_requests_waiting", "Choices that wait for pages, a step or a replica.")
        self._kv_usage = gauge("vllm:kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1.")
        cache_labels = ("block_size", "num_gpu_blocks", "enable_prefix_caching")
        self._cache = gauge("vllm:cache_config_info", "The KV pool, summed over replicas.", *cache_labels)
        adapter_labels = ("max_lora", "running_lora_adapters", "waiting_lora_adapters")
        self._adapters = gauge("vllm:lora_requests_info", "Adapters with requests, as of this time.", *adapter_labels)
        self._replicas = gauge("shoal_replicas", "Replicas in each state.", "state")
        self.target_replicas = gauge("shoal_replicas_desired", "Replicas that there should be, in both pools.")
        self.controller_up = gauge("shoal_controller_up", "0 if it did not answer, so that the other values are old.")

    def _create_series(self, model: str) -> None:
        """Creates a model's series at zero, so that each exists before its first event."""
        for metric in (self.prompt_tokens, self.cached_tokens, self.queried_tokens):
            metric.labels(model)
        for histogram in (self.time_to_first_token, self.e2e_latency, self.queue_time):
            histogram.labels(model)
        self.tokens.for_model(model)
        self.unfinished.labels(model)
        self.kv_transfer_bytes.labels(model)
        for how in ("migrated", "recomputed", "prefilled"):
            self.moved.labels(model, how)
        for reason in ("stop", "length"):
            self.successes.labels(model, reason)
        for reason in ("queue_full", "queue_timeout", "quota_exceeded", "deadline_exceeded", "no_replica"):
            self.refused.labels(model, reason)
        for status in (200, 429, 500, 503):
            self._calls.labels(model, status)

    def on_request_end(self, context: RequestContext) -> None:
        """Counts a finished call by its model and status."""
        model = context.output_processor.model_name if context.output_processor else ""
        self._calls.labels(model, context.status).inc()

    def close(self) -> None:
        """Does nothing, since metrics are not buffered."""

    def update(self, snapshot: FleetMetricsSnapshot) -> None:
        """Sets the gauges and the fleet's totals from the controller's snapshot."""
        totals = snapshot.gateway_samples
        self._summed.fleet_totals = totals
        self._stores.heartbeats = snapshot.heartbeats
        self._cache.clear()
        self._adapters.clear()
        for model, num_queued in snapshot.num_queued_sequences.items():
            heartbeats = [heartbeat for heartbeat in snapshot.heartbeats if heartbeat.model == model]
            all_stats = [heartbeat.stats for heartbeat in heartbeats if heartbeat.stats.kv_pages]
            num_pages = sum(stats.kv_pages for stats in all_stats)
            num_used_pages = sum(stats.kv_usage * stats.kv_pages for stats in all_stats)
            self._running.labels(model).set(sum(stats.running for stats in all_stats))
            self._waiting.labels(model).set(sum(stats.waiting for stats in all_stats) + num_queued)
            self._kv_usage.labels(model).set(num_used_pages / (num_pages or 1))
            if all_stats:
                self._cache.labels(model, all_stats[0].page_size, num_pages, True).set(1)
            for state in ("starting", "ready", "draining"):
                self._replicas.labels(model, state).set(sum(heartbeat.state == state for heartbeat in heartbeats))
            engine_counts = snapshot.engine_counters.get(model, [0] * len(_ENGINE_COUNTERS))
            for name, count in zip(_ENGINE_COUNTERS, engine_counts, strict=True):
                totals[name, f"{name}_total", (("model_name", model),)] = count

    def update_adapters(self, model: str, max_loras: int, catalog: LoraCatalog, replica_stats: list[LoraStats]) -> None:
        """Sets `vllm:lora_requests_info` from each replica's running and awaited adapters."""
        used = catalog.names_of({adapter for stats in replica_stats for adapter in stats.in_use})
        awaited = catalog.names_of({adapter for stats in replica_stats for adapter in stats.awaited})
        self._adapters.labels(model, max_loras, ",".join(used), ",".join(awaited)).set_to_current_time()

    def render(self, with_tenants: bool) -> bytes:
        """Returns the text for Prometheus. Tenants' names and totals are for the operator alone."""
        return generate_latest(self._registry if with_tenants else _TenantFilterCollector(self._registry))


class RouterMeter:
    """Counts one model's routing events in the gateway's metrics."""

    def __init__(self, metrics: GatewayMetrics, model: str) -> None:
        self._metrics = metrics
        self._model = model

    def record_refused(self, reason: str, choices: int) -> None:
        """Counts choices that were refused or cut off. `reason` is the error's code."""
        self._metrics.refused.labels(self._model, reason).inc(choices)

    def record_moved(self, how: str, choices: int) -> None:
        """Counts choices that continued on another replica. `how` is migrated, recomputed or prefilled."""
        self._metrics.moved.labels(self._model, how).inc(choices)

    def record_kv_transfer(self, size_bytes: int) -> None:
        """Counts bytes of KV pages that were copied between replicas."""
        self._metrics.kv_transfer_bytes.labels(self._model).inc(size_bytes)


class CallMeter:
    """Records one call's tokens and latencies in the gateway's metrics."""

    __slots__ = ("_arrival_time", "_metrics", "_processor", "_tenant", "_tokens")

    def __init__(self, metrics: GatewayMetrics, processor: OutputProcessor, tenant: str, arrival_time: float) -> None:
        self._metrics = metrics
        self._processor = processor
        self._tenant = tenant
        self._arrival_time = arrival_time
        self._tokens = metrics.tokens.for_model(processor.model_name)

    def observe(self, choice: ChoiceState) -> None:
        """Records the tokens that a choice has gained since it was last observed. This runs for every update."""
        now = time.monotonic()
        num_recorded = choice.num_recorded_tokens
        waited = now - (choice.last_recorded_at or now)
        choice.num_recorded_tokens = choice.num_output_tokens
        choice.last_recorded_at = now
        num_new = choice.num_output_tokens - num_recorded
        self._tokens.num_generated_tokens += num_new
        num_gaps = num_new if num_recorded else num_new - 1
        if num_gaps > 0:  # tokens that arrive together share the wait equally
            self._tokens.record_inter_token_latency(waited / num_new, num_gaps)
        if not num_recorded and choice.prefill_result:
            metrics = self._metrics
            model = self._processor.model_name
            metrics.time_to_first_token.labels(model).observe(now - self._arrival_time)
            metrics.queue_time.labels(model).observe(choice.prefill_result.queue_seconds)
            metrics.prompt_tokens.labels(model).inc(len(choice.prompt.tokens))
            metrics.queried_tokens.labels(model).inc(len(choice.prompt.tokens))
            metrics.cached_tokens.labels(model).inc(choice.prefill_result.cached_tokens)
        if choice.finish_reason:
            self._metrics.successes.labels(self._processor.model_name, choice.finish_reason).inc()
            self._metrics.e2e_latency.labels(self._processor.model_name).observe(now - self._arrival_time)

    def close(self) -> None:
        """Counts the call's unfinished choices, and its tokens for the tenant."""
        unfinished = sum(not choice.finish_reason for choice in self._processor.choices.values())
        self._metrics.unfinished.labels(self._processor.model_name).inc(unfinished)
        if self._tenant:
            started = [choice for choice in self._processor.choices.values() if choice.prefill_result]
            prompts = {id(choice.prompt): len(choice.prompt.tokens) for choice in started}
            tokens = sum(prompts.values()) + sum(choice.num_output_tokens for choice in started)
            self._metrics.tenant_tokens.labels(self._processor.model_name, self._tenant).inc(tokens)
