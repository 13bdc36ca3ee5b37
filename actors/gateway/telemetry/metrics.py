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

_OF_ENGINES = {
    "vllm:num_preemptions": "Times that a choice gave up its pages.",
    "vllm:spec_decode_num_drafts": "Times that a choice had guesses in a step.",
    "vllm:spec_decode_num_draft_tokens": "Guessed tokens that were checked.",
    "vllm:spec_decode_num_accepted_tokens": "Guessed tokens that were right.",
}
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)] + [1000, 3600]


class _FleetTotalsCollector(Collector):
    """This gateway's counters and histograms, with the values of all the gateways together."""

    def __init__(self) -> None:
        self.own, self.total = CollectorRegistry(), MetricSamples()

    def counts(self) -> MetricSamples:
        samples = ((family, sample) for family in self.own.collect() for sample in family.samples)
        return {
            (f.name, s.name, tuple(s.labels.items())): s.value for f, s in samples if not s.name.endswith("_created")
        }

    def collect(self) -> Iterator[Metric]:
        families = {
            family.name: Metric(family.name, family.documentation, family.type) for family in self.own.collect()
        }
        for (family, name, labels), value in (self.total or self.counts()).items():
            if family in families:
                families[family].add_sample(name, dict(labels), value)
        yield from families.values()


class _TenantFilterCollector(Collector):
    """Another collector's metrics, but for the samples that have a tenant's name."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    def collect(self) -> Iterator[Metric]:
        for family in self._collector.collect():
            family.samples = [sample for sample in family.samples if "tenant" not in sample.labels]
            yield family


class GatewayMetrics:
    def __init__(self, models: Iterable[str]) -> None:
        self._registry = registry = CollectorRegistry()
        self._summed = summed = _FleetTotalsCollector()
        self.counts = summed.counts

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, ["model_name", *labels], registry=summed.own)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, ["model_name", *labels], registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(name, text, ["model_name"], registry=summed.own, buckets=_SECONDS)

        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, once for each choice.")
        self.cached_tokens = counter("vllm:prefix_cache_hits", "Prompt tokens that came from the prefix cache.")
        self.queried_tokens = counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.tokens = TokenMetrics(_SECONDS)
        summed.own.register(self.tokens)
        self.successes = counter("vllm:request_success", "Choices finished.", "finished_reason")
        self._calls = counter("shoal_calls", "Calls to the client routes, by how each ended.", "status")
        self.unfinished = counter("shoal_requests_unfinished", "Choices ended by a disconnect or an error.")
        self.refused = counter("shoal_requests_refused", "Choices turned away or cut off, for load or time.", "reason")
        self.moved = counter("shoal_requests_moved", "Choices that went on in another replica.", "how")
        self.kv_transfer_bytes = counter("shoal_kv_transfer_bytes", "KV pages copied between replicas.")
        self.tenant_tokens = counter("shoal_tenant_tokens", "A tenant's prompt and output tokens.", "tenant")
        self.time_to_first_token = seconds("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self.e2e_latency = seconds("vllm:e2e_request_latency_seconds", "From arrival to the last token.")
        self.queue_time = seconds("vllm:request_queue_time_seconds", "From joining the queue to the first step.")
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
        for name, text in _OF_ENGINES.items():
            counter(name, text)
        self._stores = KVStoreMetrics()
        registry.register(self._stores)
        registry.register(summed)

        for model in models:  # so that each series exists from the start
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

    def on_request_end(self, visit: RequestContext) -> None:
        self._calls.labels(visit.job.model_name if visit.job else "", visit.status).inc()

    def close(self) -> None:
        """A witness that holds nothing back."""

    def update(self, readings: FleetMetricsSnapshot) -> None:
        total, reports = readings.gateway_samples, readings.heartbeats
        self._summed.total, self._stores.heartbeats = total, reports
        self._cache.clear()
        self._adapters.clear()
        for model, held in readings.num_queued_sequences.items():
            own = [report for report in reports if report.model == model]
            stats = [report.stats for report in own if report.stats.kv_pages]
            pages = sum(s.kv_pages for s in stats)
            self._running.labels(model).set(sum(s.running for s in stats))
            self._waiting.labels(model).set(sum(s.waiting for s in stats) + held)
            self._kv_usage.labels(model).set(sum(s.kv_usage * s.kv_pages for s in stats) / (pages or 1))
            if stats:
                self._cache.labels(model, stats[0].page_size, pages, True).set(1)
            for state in ("starting", "ready", "draining"):
                self._replicas.labels(model, state).set(sum(report.state == state for report in own))
            for name, count in zip(
                _OF_ENGINES, readings.engine_counters.get(model, [0] * len(_OF_ENGINES)), strict=True
            ):
                total[name, f"{name}_total", (("model_name", model),)] = count

    def update_adapters(self, model: str, slots: int, catalog: LoraCatalog, reports: list[LoraStats]) -> None:
        used = catalog.names_of({adapter for report in reports for adapter in report.in_use})
        awaited = catalog.names_of({adapter for report in reports for adapter in report.awaited})
        self._adapters.labels(model, slots, ",".join(used), ",".join(awaited)).set_to_current_time()

    def render(self, with_tenants: bool) -> bytes:
        """Returns the text for Prometheus. Tenants' names and totals are for the operator alone."""
        return generate_latest(self._registry if with_tenants else _TenantFilterCollector(self._registry))


class LatencyAccumulator:
    def __init__(self) -> None:
        self._seconds, self._count = 0.0, 0

    def add(self, seconds: float) -> None:
        self._seconds += seconds
        self._count += 1

    def pop_totals(self) -> tuple[float, int]:
        taken, self._seconds, self._count = (self._seconds, self._count), 0.0, 0
        return taken


class RouterMeter:
    """What one model's dispatcher counts. The tallies are for the autoscaler."""

    def __init__(self, metrics: GatewayMetrics, model: str) -> None:
        self._metrics, self._model = metrics, model
        self.ttft, self.tpot = (
            {False: LatencyAccumulator(), True: LatencyAccumulator()},
            LatencyAccumulator(),
        )  # the first by `Stream.long`

    def record_refused(self, reason: str, choices: int) -> None:
        self._metrics.refused.labels(self._model, reason).inc(choices)

    def record_moved(self, how: str, choices: int) -> None:
        self._metrics.moved.labels(self._model, how).inc(choices)

    def record_kv_transfer(self, size: int) -> None:
        self._metrics.kv_transfer_bytes.labels(self._model).inc(size)


class CallMeter:
    __slots__ = ("_arrived", "_job", "_metrics", "_tenant", "_tokens")

    def __init__(self, metrics: GatewayMetrics, job: OutputProcessor, tenant: str, arrived: float) -> None:
        self._metrics, self._job, self._tenant, self._arrived = metrics, job, tenant, arrived
        self._tokens = metrics.tokens.for_model(job.model_name)

    def observe(self, choice: ChoiceState) -> None:
        """Counts what the choice has gained since it was last observed."""
        now = time.monotonic()
        count = choice.num_recorded_tokens
        waited = now - (choice.last_recorded_at or now)
        choice.num_recorded_tokens = choice.num_output_tokens
        choice.last_recorded_at = now
        new = choice.num_output_tokens - count
        self._tokens.num_generated_tokens += new
        gaps = new if count else new - 1
        if gaps > 0:  # tokens that come in one lot share its wait
            self._tokens.record_inter_token_latency(waited / new, gaps)
        if not count and choice.start_info:
            metrics = self._metrics
            model = self._job.model_name
            metrics.time_to_first_token.labels(model).observe(now - self._arrived)
            metrics.queue_time.labels(model).observe(choice.start_info.queue_seconds)
            metrics.prompt_tokens.labels(model).inc(len(choice.prompt.tokens))
            metrics.queried_tokens.labels(model).inc(len(choice.prompt.tokens))
            metrics.cached_tokens.labels(model).inc(choice.start_info.cached_tokens)
        if choice.finish_reason:
            self._metrics.successes.labels(self._job.model_name, choice.finish_reason).inc()
            self._metrics.e2e_latency.labels(self._job.model_name).observe(now - self._arrived)

    def close(self) -> None:
        unfinished = sum(not choice.finish_reason for choice in self._job.choices.values())
        self._metrics.unfinished.labels(self._job.model_name).inc(unfinished)
        if self._tenant:
            begun = [choice for choice in self._job.choices.values() if choice.start_info]
            prompts = {id(choice.prompt): len(choice.prompt.tokens) for choice in begun}
            tokens = sum(prompts.values()) + sum(choice.num_output_tokens for choice in begun)
            self._metrics.tenant_tokens.labels(self._job.model_name, self._tenant).inc(tokens)
