"""The two metrics that change with every token.

They are plain numbers, which only the event loop touches. prometheus_client's own would take a lock and search the
buckets one by one, for every token.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class ModelTokenStats:
    """Counts one model's generated tokens, and keeps a histogram of the seconds between them."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.num_generated_tokens = 0
        self.inter_token_seconds = 0.0
        self.inter_token_buckets = [0] * (len(bounds) + 1)  # counts; the last bucket has no upper bound
        self._bounds = bounds

    def record_inter_token_latency(self, seconds: float, count: int) -> None:
        """Records `count` gaps between tokens, each `seconds` long."""
        self.inter_token_buckets[bisect.bisect_left(self._bounds, seconds)] += count
        self.inter_token_seconds += seconds * count


class TokenMetrics(Collector):
    """A collector that exports every model's `ModelTokenStats`."""

    def __init__(self, bounds: Sequence[float]) -> None:
        """Creates the collector. `bounds` are the upper bounds of the histogram's buckets, in seconds and rising."""
        self._bounds = bounds
        self._models: dict[str, ModelTokenStats] = {}

    def for_model(self, model: str) -> ModelTokenStats:
        """Returns the model's counts, whose series exist from then on."""
        if model not in self._models:
            self._models[model] = ModelTokenStats(self._bounds)
        return self._models[model]

    def collect(self) -> Iterator[Metric]:
        """Yields the counter of generated tokens and the histogram of inter-token latency."""
        labels = ["model_name"]
        generated = CounterMetricFamily("vllm:generation_tokens", "Tokens generated.", labels=labels)
        gaps = HistogramMetricFamily(
            "vllm:inter_token_latency_seconds", "Between two tokens of a choice.", labels=labels
        )
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        for model, counts in self._models.items():
            generated.add_metric([model], counts.num_generated_tokens)
            buckets = list(zip(bounds, itertools.accumulate(counts.inter_token_buckets), strict=True))
            gaps.add_metric([model], buckets, counts.inter_token_seconds)
        yield generated
        yield gaps
