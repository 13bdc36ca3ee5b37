"""Summarizes a benchmark stage from its requests, and sizes a fleet from all the stages.

A stage is one period of steady load: a number of concurrent streams, or a constant or Poisson rate. Each has its own
`cache_salt`. Shoal adds to guidellm's figures the share of prompt tokens that were cached and the replicas that were
ready. The simulator shares `LatencySLO`.
"""

import bisect
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# A stage is falling behind if its last third has 1.4 times as many open requests as its second, and two more.
# Under a steady overload, the ratio is 5/3.
_BACKLOG_GROWTH = 1.4
_BACKLOG_MARGIN = 2


class RequestSample(NamedTuple):
    """The timings, in seconds, and token counts of one request."""

    start_time: float
    end_time: float
    ttft: float = math.inf
    tpot: float = math.inf
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    cut_off: bool = False  # it was still open when a concurrent stage ended


class LatencySLO(NamedTuple):
    """The latency target: limits on time to first token and mean time per output token, in seconds."""

    ttft: float
    tpot: float
    share: float  # the share of requests that must meet both limits


@dataclass(frozen=True)
class BenchStageResult:
    """One stage's figures, as bench.json stores them. Times are in seconds, over the successful requests."""

    profile: str
    level: float  # the requested rate, or number of streams
    calls: int
    failed: int
    rate: float  # measured requests a second
    tokens_per_second: float
    ttft_p50: float | None
    ttft_p95: float | None
    tpot_p50: float | None
    tpot_p95: float | None
    latency_p50: float | None
    latency_p95: float | None
    prompt_tokens: float  # the mean per request, as is output_tokens
    output_tokens: float
    cached_share: float
    cached_tokens: int  # the median per request
    replicas: float  # the mean number of ready replicas
    within_target: float  # the share of requests that met both latency limits
    backlog_grew: bool
    meets_target: bool


def summarize_stage(
    profile: str, level: float, samples: Sequence[RequestSample], replicas: float, target: LatencySLO
) -> BenchStageResult:
    """Computes a stage's figures from its requests.

    Requests that were still open when a concurrent stage ended are left out, but they miss the target if their first
    token was late. For a stage at a rate, tokens a second leave out the wait for the last requests.
    """
    num_starved = sum(sample.cut_off and sample.ttft > target.ttft for sample in samples)
    samples = [sample for sample in samples if not sample.cut_off]
    succeeded = [sample for sample in samples if not sample.error]
    starts = sorted(sample.start_time for sample in samples)
    ends = sorted(sample.end_time for sample in samples)
    is_closed_loop = profile == "concurrent" or starts[-1] == starts[0]
    seconds = ends[-1] - starts[0]
    if not is_closed_loop:  # without the time that the fleet takes to fill and to drain
        seconds = max(starts[-1] - starts[0], ends[-1] - ends[0]) * len(starts) / (len(starts) - 1)
    prompt_tokens = sum(sample.prompt_tokens for sample in succeeded)
    cached_tokens = sum(sample.cached_tokens for sample in succeeded)
    output_tokens = sum(sample.output_tokens for sample in succeeded)
    within_target = sum(sample.ttft <= target.ttft and sample.tpot <= target.tpot for sample in succeeded) / (
        len(samples) + num_starved
    )
    backlog_grew = not is_closed_loop and _backlog_grew(starts, ends)
    ttft = _p50_and_p95([sample.ttft for sample in succeeded])
    tpot = _p50_and_p95([sample.tpot for sample in succeeded])
    latency = _p50_and_p95([sample.end_time - sample.start_time for sample in succeeded])
    return BenchStageResult(
        profile=profile,
        level=level,
        calls=len(samples),
        failed=len(samples) - len(succeeded),
        rate=len(succeeded) / seconds if is_closed_loop else (len(starts) - 1) / (starts[-1] - starts[0]),
        tokens_per_second=output_tokens / seconds,
        ttft_p50=ttft[0],
        ttft_p95=ttft[1],
        tpot_p50=tpot[0],
        tpot_p95=tpot[1],
        latency_p50=latency[0],
        latency_p95=latency[1],
        prompt_tokens=prompt_tokens / (len(succeeded) or 1),
        output_tokens=output_tokens / (len(succeeded) or 1),
        cached_share=cached_tokens / (prompt_tokens or 1),
        cached_tokens=statistics.median_high([sample.cached_tokens for sample in succeeded] or [0]),
        replicas=replicas,
        within_target=within_target,
        backlog_grew=backlog_grew,
        meets_target=within_target >= target.share and len(succeeded) == len(samples) and not backlog_grew,
    )


def _p50_and_p95(seconds: list[float]) -> tuple[float | None, float | None]:
    if not seconds:
        return None, None
    p50, p95 = np.quantile(seconds, [0.5, 0.95]).tolist()
    return p50, p95


def _backlog_grew(starts: list[float], ends: list[float]) -> bool:
    """Returns whether open requests piled up, given their sorted start and end times.

    A stage can be too short for an overload to show in its latencies.
    """
    num_open = [n - bisect.bisect(ends, start) for n, start in enumerate(starts)]
    third = len(starts) // 3
    if not third:
        return False
    return (
        statistics.fmean(num_open[-third:])
        > _BACKLOG_GROWTH * statistics.fmean(num_open[third:-third]) + _BACKLOG_MARGIN
    )


def best_stage(stages: Sequence[BenchStageResult]) -> BenchStageResult | None:
    """Returns the stage with the highest rate among those that met the target, if any did."""
    return max((stage for stage in stages if stage.meets_target), key=lambda stage: stage.rate, default=None)


def replicas_needed(rate: float, best: BenchStageResult) -> int:
    """Returns the replicas needed for `rate` requests a second, if each takes as many as it did in `best`."""
    return math.ceil(round(rate * max(1, best.replicas) / best.rate, 6))


def next_sweep_rate(stages: Sequence[BenchStageResult]) -> float | None:
    """Returns a sweep's next rate, or None if even its first stage, a single stream, missed the target.

    The rate doubles until the target is missed, and is then bisected.
    """
    single_stream, *rate_stages = stages
    if not single_stream.meets_target:
        return None
    lowest_missed = min((stage.level for stage in rate_stages if not stage.meets_target), default=None)
    highest_met = max((stage.level for stage in rate_stages if stage.meets_target), default=None)
    if lowest_missed is None:
        return 2 * highest_met if highest_met else single_stream.rate * max(1, single_stream.replicas)
    return (lowest_missed + (highest_met or 0)) / 2


def stage_caveats(stage: BenchStageResult, seconds: float, num_sent: int, num_prompts: int) -> Iterator[str]:
    """Yields the reasons why a stage's figures may mislead.

    `num_prompts` counts the prompts in the user's file, and is 0 for synthetic ones.
    """
    if stage.profile == "concurrent" and stage.calls < 3 * stage.level:
        yield "few requests finished in each stream, so the rate is understated; raise --seconds"
    if num_sent > stage.calls:
        yield f"guidellm gave no result for {num_sent - stage.calls} more, which can happen to a stage's last requests"
    if stage.backlog_grew and (stage.latency_p50 or 0) > seconds / 3:
        yield "requests took over a third of the stage, so it may only seem to fall behind; raise --seconds"
    if 0 < num_prompts < stage.calls:
        yield f"the file's {num_prompts} prompts were repeated, and repeats are cached"
