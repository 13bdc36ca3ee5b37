"""How much work a step is. Attention costs more for a row the further along it is, so rows alone do not say."""

import sys
from collections import deque

from shoal.kernels.batch import HostBatch
from shoal.models.spec import DecoderSpec

FEWEST_ROWS = 16  # that a chunk is cut down to. With fewer, the time goes to reading the weights and the keys

_NEAREST_HORIZON = 2048
_MARGIN = 4  # times its estimate that a step may take, since attention runs less efficiently than products do


def find_horizon(spec: DecoderSpec) -> int:
    """Returns the position at which a row's attention costs as many multiplications as the weights do."""
    if latent := spec.latent:
        indexer = latent.indexer  # with one, only the choice of keys grows with the position
        each = indexer.heads * indexer.size if indexer else spec.query_heads * (2 * latent.rank + spec.head_size)
    else:
        each = 2 * spec.query_heads * spec.head_size
    per_key = each * sum(layer.attends and not spec.sheds(layer) for layer in spec.layers)
    weights = spec.hosted or sum(map(spec.active_weights, spec.layers))
    return max(_NEAREST_HORIZON, weights // per_key) if per_key else sys.maxsize


class StepTimes:
    """Estimates how long the steps under way may take, on a device that shows no headway within a step."""

    def __init__(self, horizon: int, depth: int) -> None:
        """At most `depth` steps are under way at once."""
        self.recent: deque[HostBatch] = deque(maxlen=depth)  # the runner adds each step that it starts
        self._horizon = horizon
        self._least_seconds = 0.0
        self._row_seconds = 0.0

    def calibrate(self, least_seconds: float, largest: HostBatch, largest_seconds: float) -> None:
        """Takes the measured times of a step of one row and of a full one."""
        self._least_seconds = least_seconds
        self._row_seconds = largest_seconds / self._work(largest)

    def allowance(self) -> float:
        """Returns the seconds after which those steps are overdue, or 0 if none was measured. Any thread may ask."""
        if not self._row_seconds:
            return 0.0
        return _MARGIN * sum(self._least_seconds + self._row_seconds * self._work(step) for step in self.recent.copy())

    def _work(self, batch: HostBatch) -> float:
        """In rows at the start of a sequence."""
        return len(batch.tokens) + sum(batch.positions) / self._horizon
