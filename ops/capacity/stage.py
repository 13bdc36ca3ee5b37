"""A stage's figures, from its calls; and what all the stages say about a fleet's size. The simulator shares them."""

import bisect
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_GROWTH, _NOISE = 1.4, 2  # under overload, open calls are 5/3 as many in a stage's last third as in its second


class RequestSample(NamedTuple):
    """One call."""

    start_time: float
    end_time: float
    ttft: float = math.inf
    tpot: float = math.inf
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    cut_off: bool = False  # by the end of a concurrent stage


class LatencySLO(NamedTuple):
    ttft: float
    tpot: float
    share: float  # of the calls, that must be within both


@dataclass(frozen=True)
class BenchStageResult:
    """Times are in seconds, of the calls that succeeded."""

    profile: str
    level: float  # the rate or the streams that were asked for
    calls: int
    failed: int
    rate: float  # as it came out
    tokens_per_second: float
    ttft_p50: float | None
    ttft_p95: float | None
    tpot_p50: float | None
    tpot_p95: float | None
    latency_p50: float | None
    latency_p95: float | None
    prompt_tokens: float  # a call's mean
    output_tokens: float
    cached_share: float
    cached_tokens: int  # the median call's
    replicas: float  # ready, on average
    within_target: float
    backlog_grew: bool
    meets_target: bool


def summarize_stage(
    profile: str, level: float, samples: Sequence[RequestSample], replicas: float, target: LatencySLO
) -> BenchStageResult:
    starved = sum(one.cut_off and one.ttft > target.ttft for one in samples)
    samples = [one for one in samples if not one.cut_off]
    good, starts = [one for one in samples if not one.error], sorted(one.start_time for one in samples)
    ends, closed = sorted(one.end_time for one in samples), profile == "concurrent" or starts[-1] == starts[0]
    seconds = ends[-1] - starts[0]
    if not closed:  # without the time that the fleet takes to fill and to drain
        seconds = max(starts[-1] - starts[0], ends[-1] - ends[0]) * len(starts) / (len(starts) - 1)
    prompt, cached, output = (sum(column) for column in zip((0, 0, 0), *(one[4:7] for one in good), strict=True))
    within = sum(one.ttft <= target.ttft and one.tpot <= target.tpot for one in good) / (len(samples) + starved)
    grew = not closed and _backlog_grew(starts, ends)
    times = ([one.ttft for one in good], [one.tpot for one in good], [one.end_time - one.start_time for one in good])
    ttft, tpot, latency = (np.quantile(own, [0.5, 0.95]).tolist() if own else [None, None] for own in times)
    return BenchStageResult(
        profile=profile,
        level=level,
        calls=len(samples),
        failed=len(samples) - len(good),
        rate=len(good) / seconds if closed else (len(starts) - 1) / (starts[-1] - starts[0]),
        tokens_per_second=output / seconds,
        ttft_p50=ttft[0],
        ttft_p95=ttft[1],
        tpot_p50=tpot[0],
        tpot_p95=tpot[1],
        latency_p50=latency[0],
        latency_p95=latency[1],
        prompt_tokens=prompt / (len(good) or 1),
        output_tokens=output / (len(good) or 1),
        cached_share=cached / (prompt or 1),
        cached_tokens=statistics.median_high([one.cached_tokens for one in good] or [0]),
        replicas=replicas,
        within_target=within,
        backlog_grew=grew,
        meets_target=within >= target.share and len(good) == len(samples) and not grew,
    )


def _backlog_grew(starts: list[float], ends: list[float]) -> bool:
    """A stage can be too short for an overload to show in its times."""
    found, third = [n - bisect.bisect(ends, start) for n, start in enumerate(starts)], len(starts) // 3
    return third > 0 and statistics.fmean(found[-third:]) > _GROWTH * statistics.fmean(found[third:-third]) + _NOISE


def best_stage(stages: Sequence[BenchStageResult]) -> BenchStageResult | None:
    return max((stage for stage in stages if stage.meets_target), key=lambda stage: stage.rate, default=None)


def replicas_needed(rate: float, best: BenchStageResult) -> int:
    return math.ceil(round(rate * max(1, best.replicas) / best.rate, 6))


def next_sweep_rate(stages: Sequence[BenchStageResult]) -> float | None:
    """Of a sweep, whose first stage was one stream. It doubles until the target is missed, and then halves the gap."""
    lone, *rest = stages
    if not lone.meets_target:
        return None
    missed = min((stage.level for stage in rest if not stage.meets_target), default=None)
    met = max((stage.level for stage in rest if stage.meets_target), default=None)
    if missed is None:
        return 2 * met if met else lone.rate * max(1, lone.replicas)
    return (missed + (met or 0)) / 2


def stage_caveats(stage: BenchStageResult, seconds: float, sent: int, prompts: int) -> Iterator[str]:
    """Why its figures may mislead. `prompts` are those of the user's file, if there is one."""
    if stage.profile == "concurrent" and stage.calls < 3 * stage.level:
        yield "few calls finished in each stream, so the rate is understated; raise --seconds"
    if sent > stage.calls:
        yield f"guidellm gave no result for {sent - stage.calls} more, as it can for a stage's last calls"
    if stage.backlog_grew and (stage.latency_p50 or 0) > seconds / 3:
        yield "calls took over a third of the stage, so it may only seem to fall behind; raise --seconds"
    if 0 < prompts < stage.calls:
        yield f"the file's {prompts} prompts were repeated, and repeats are cached"
