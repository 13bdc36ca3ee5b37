"""What a replica's step takes, as a sum of five terms that are fitted to the steps of a benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from shoal.engine.request import Work

FEWEST_WINDOWS = 20

Seconds = Annotated[float, Meta(ge=0, le=3600)]
Count = Annotated[int, Meta(ge=1)]


@dataclass(frozen=True)
class Cost:
    step: Seconds  # mostly reading the weights
    row: Seconds
    output: Seconds  # a row's logits, and sampling from them
    context: Seconds  # reading one token's KV
    key: Seconds  # one row's attention to one token

    def seconds(self, steps: float, rows: float, outputs: float, context: float, keys: float) -> float:
        return self.step * steps + self.row * rows + self.output * outputs + self.context * context + self.key * keys


@dataclass(frozen=True)
class ReplicaModel:
    cost: Cost
    fit_error: float  # the median window's, as a share of its time
    max_num_seqs: Count
    max_num_batched_tokens: Count
    kv_tokens: Count
    on_host: bool  # not on an accelerator


def fit_cost(windows: Sequence[Work], page_size: int) -> tuple[Cost, float] | None:
    """Each window is what one replica did between two readings. None if too few have any steps."""
    from scipy.optimize import nnls

    busy = [window for window in windows if window.steps > 0 and window.seconds > 0]
    if len(busy) < FEWEST_WINDOWS:
        return None
    terms = np.array([(w.steps, w.rows, w.outputs, w.pages * page_size, w.keys) for w in busy], np.float64)
    seconds, scale = np.array([window.seconds for window in busy]), terms.mean(0) + 1e-9
    fitted = nnls(terms / scale, seconds)[0] / scale
    return Cost(*fitted.tolist()), float(np.median(abs(terms @ fitted / seconds - 1)))
