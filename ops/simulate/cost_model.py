"""Models how long a replica's step takes, as a sum of five terms that are fitted to a benchmark's steps.

The steps are those that replicas report in /admin/status. A term that the benchmark's load does not vary may come out
as 0. A node's capacity is fitted only if the number of its busy replicas varied and they slowed each other. The field
names here are stored in bench.json.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from shoal.engine.request import StepCounters

WORK_SAMPLE_SECONDS = 0.5
MIN_WORK_SAMPLES = 20
_CAPACITY_RESIDUAL_RATIO = 0.95  # a node capacity is kept only if it cuts the residual to this share or less

Seconds = Annotated[float, Meta(ge=0, le=3600)]
PositiveCount = Annotated[int, Meta(ge=1)]


@dataclass(frozen=True)
class StepCostCoefficients:
    """The seconds that each unit of a step's work takes."""

    step: Seconds  # per step, mostly for reading the weights
    row: Seconds  # per token in the step
    output: Seconds  # per token whose logits are computed and sampled
    context: Seconds  # per token of KV cache that is read
    key: Seconds  # per pair of a query and a key that it attends to

    def seconds(self, steps: float, tokens: float, outputs: float, context: float, keys: float) -> float:
        """Returns the time for the given amounts of work, one for each coefficient."""
        return self.step * steps + self.row * tokens + self.output * outputs + self.context * context + self.key * keys


@dataclass(frozen=True)
class StepCostFit:
    """The fitted coefficients, with how well they fit."""

    cost: StepCostCoefficients
    error: Annotated[float, Meta(ge=0)] = 0.0  # the median sample's relative error
    # How many replicas of a node can step at that cost at once; None if they were not seen to slow each other.
    node_capacity: Annotated[float, Meta(gt=0)] | None = None


@dataclass(frozen=True)
class ReplicaCostModel:
    """Everything that the simulator knows about a replica: its step cost and its limits."""

    fit: StepCostFit
    max_num_seqs: PositiveCount
    max_num_batched_tokens: PositiveCount
    kv_tokens: PositiveCount
    on_host: bool  # whether the model runs on the CPU


class WorkSample(NamedTuple):
    """The work that one replica did between two polls."""

    work: StepCounters
    busy_replicas: float = 1  # the mean number of busy replicas on its node, including itself


def fit_cost(samples: Sequence[WorkSample], page_size: int) -> StepCostFit | None:
    """Fits the step cost by non-negative least squares. Returns None if too few samples have any steps."""
    from scipy.optimize import nnls

    samples = [sample for sample in samples if sample.work.steps > 0 and sample.work.seconds > 0]
    if len(samples) < MIN_WORK_SAMPLES:
        return None
    terms = np.array(
        [(work.steps, work.rows, work.outputs, work.pages * page_size, work.keys) for work, _ in samples], np.float64
    )
    seconds, busy = np.array([(work.seconds, busy) for work, busy in samples]).T
    scale = terms.mean(0) + 1e-9

    def attempt(capacity: float | None) -> tuple[float, StepCostFit]:
        slowed = terms * np.maximum(1, busy / (capacity or np.inf))[:, None]
        weights, residual = nnls(slowed / scale, seconds)
        error = float(np.median(abs(slowed @ (weights / scale) / seconds - 1)))
        fit = StepCostFit(StepCostCoefficients(*(weights / scale).tolist()), error, capacity)
        if capacity:
            residual /= _CAPACITY_RESIDUAL_RATIO
        return residual, fit

    capacities = np.linspace(1, busy.max(), 50, endpoint=False).tolist() if busy.max() > 1 else []
    return min(map(attempt, [None, *capacities]), key=lambda candidate: candidate[0])[1]
