"""What a replica's step takes, as a sum of five terms that are fitted to the steps of a benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from shoal.engine.request import StepCounters

WORK_SAMPLE_SECONDS, MIN_WORK_SAMPLES = 0.5, 20
_WORTH_A_TERM = 0.95  # of the error, that is left with it

Seconds = Annotated[float, Meta(ge=0, le=3600)]
PositiveCount = Annotated[int, Meta(ge=1)]


@dataclass(frozen=True)
class StepCostCoefficients:
    step: Seconds  # mostly reading the weights
    row: Seconds
    output: Seconds  # a row's logits, and sampling from them
    context: Seconds  # reading one token's KV
    key: Seconds  # one row's attention to one token

    def seconds(self, steps: float, rows: float, outputs: float, context: float, keys: float) -> float:
        return self.step * steps + self.row * rows + self.output * outputs + self.context * context + self.key * keys


@dataclass(frozen=True)
class StepCostFit:
    cost: StepCostCoefficients
    error: Annotated[float, Meta(ge=0)] = 0.0  # the median window's, as a share of its time
    # How many replicas of a node can step at that cost at once; None if they were not seen to slow each other.
    node_capacity: Annotated[float, Meta(gt=0)] | None = None


@dataclass(frozen=True)
class ReplicaCostModel:
    fit: StepCostFit
    max_num_seqs: PositiveCount
    max_num_batched_tokens: PositiveCount
    kv_tokens: PositiveCount
    on_host: bool  # not on an accelerator


class WorkSample(NamedTuple):
    """What one replica did between two readings."""

    work: StepCounters
    busy_replicas: float = 1  # replicas on its node meanwhile, with itself


def fit_cost(windows: Sequence[WorkSample], page_size: int) -> StepCostFit | None:
    """None if too few have any steps."""
    from scipy.optimize import nnls

    windows = [window for window in windows if window.work.steps > 0 and window.work.seconds > 0]
    if len(windows) < MIN_WORK_SAMPLES:
        return None
    terms = np.array([(w.steps, w.rows, w.outputs, w.pages * page_size, w.keys) for w, _ in windows], np.float64)
    seconds, busy = np.array([(work.seconds, busy) for work, busy in windows]).T
    scale = terms.mean(0) + 1e-9

    def attempt(capacity: float | None) -> tuple[float, StepCostFit]:
        slowed = terms * np.maximum(1, busy / (capacity or np.inf))[:, None]
        weights, residual = nnls(slowed / scale, seconds)
        error = float(np.median(abs(slowed @ (weights / scale) / seconds - 1)))
        return residual / (_WORTH_A_TERM if capacity else 1), StepCostFit(
            StepCostCoefficients(*(weights / scale).tolist()), error, capacity
        )

    capacities = np.linspace(1, busy.max(), 50, endpoint=False).tolist() if busy.max() > 1 else []
    return min(map(attempt, [None, *capacities]), key=lambda tried: tried[0])[1]
