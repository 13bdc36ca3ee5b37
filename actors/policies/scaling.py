"""How many replicas a model should have."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from shoal.configs.settings import ModelSettings

FULL = 0.8  # of its seats, or of its KV pool, is what a replica is meant to fill
SPARE = 0.7  # a replica goes only if the rest would be under this share of the targets for room
RISE_SECONDS = 1.0  # that a need must last, unless there is no replica at all
LATENCY_SECONDS = 4  # that latencies are averaged over
LONGEST_WAIT = 8  # times the scale-down delay, after repeated mistakes


@dataclass(frozen=True)
class Load:
    calls: int  # unfinished, whether placed or not
    sequences: int
    queued_tokens: int  # of prompts that have not yielded a token yet
    kv_used: float  # in replicas' pools
    kv_tokens: int | None  # in one replica's pool, if that is known
    ttft: float  # recent means, in seconds
    tpot: float
    ready: int


@dataclass(frozen=True)
class Targets:
    seats: int  # of one replica
    queued_tokens: int
    ttft: float
    tpot: float


def targets_of(model: ModelSettings, on_host: bool) -> Targets:
    queued = model.target_queued_tokens or (2048 if on_host else 16384)
    return Targets(model.max_num_seqs * model.data_parallel_size, queued, model.target_ttft, model.target_tpot)


def first_token_wait(waited: float, answered: int, waiting: int, longest: float) -> float:
    """From the waits that ended in the last `LATENCY_SECONDS`, and those that have not: or a stalled queue would look
    like no queue. By Little's law, a few that are stuck count for little in a fleet that answers many."""
    unfinished = min(longest / 2, waiting * LATENCY_SECONDS / answered if answered else math.inf)
    return max(waited / (answered or 1), unfinished)


class Need(NamedTuple):
    """In replicas."""

    least: float  # with fewer, a target is missed
    ample: float  # with this many, none is close to it
    measure: str = ""  # that asks for most


def need(load: Load, targets: Targets, size: int, most: int) -> Need:
    """By the measure that asks for most."""
    room, measure = max(
        (load.sequences / (FULL * targets.seats), "sequences"),
        (load.queued_tokens / targets.queued_tokens, "waiting prompt tokens"),
        ((load.kv_used + (load.queued_tokens / load.kv_tokens if load.kv_tokens else 0)) / FULL, "KV pages"),
    )
    # At worst, latency is in proportion to a replica's load, so it needs no margin. It is a rough guide: it at most
    # doubles the fleet, and only once the last addition has had its effect.
    lateness, late = max((load.ttft / targets.ttft, "first tokens"), (load.tpot / targets.tpot, "later tokens"))
    speed = min(load.ready * lateness, 2 * load.ready if load.ready >= size else size)
    most = min(most, load.calls)  # a call stays on one replica
    return Need(
        min(max(room, speed), most),
        min(max(room / SPARE, speed), most),
        measure if room >= speed else f"waits for {late}",
    )


class Autoscaler:
    """Rises to the least that the last second needed, and falls to the most that the whole delay did."""

    def __init__(self, now: float) -> None:
        self._recent: deque[tuple[float, float]] = deque()
        self._peaks: deque[tuple[float, float]] = deque()  # falling, so the first is the greatest
        self._since, self._fell, self._caution = now, -math.inf, 1

    def hold(self, now: float) -> None:
        """The delay begins again."""
        self._since = now

    def decide(self, size: int, needed: Need, delay: float, now: float) -> int:
        self._recent.append((now, needed.least))
        while len(self._recent) > 1 and self._recent[1][0] <= now - RISE_SECONDS:
            self._recent.popleft()
        wait = max(delay * self._caution, 2 * RISE_SECONDS)
        while self._peaks and self._peaks[-1][1] <= needed.ample:
            self._peaks.pop()
        self._peaks.append((now, needed.ample))
        while self._peaks[0][0] < now - wait:
            self._peaks.popleft()

        lasting = min(value for _, value in self._recent) if self._recent[0][0] <= now - RISE_SECONDS else 0
        if (more := math.ceil(lasting if size else needed.least)) > size:
            if now - self._fell < wait:  # the last fall was a mistake
                self._caution = min(2 * self._caution, LONGEST_WAIT)
            self._fell = -math.inf
            return more
        fewer = math.ceil(self._peaks[0][1])
        if fewer >= size or now - self._since < wait:
            return size
        if self._fell > -math.inf or not self._peaks[0][1]:  # the last fall held, or the load has gone
            self._caution = 1
        self._fell = now if self._peaks[0][1] else -math.inf
        return fewer
