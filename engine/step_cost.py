"""How much work a step is. Attention costs more for a row the further along it is, so rows alone do not say."""

import sys
from collections import deque

from shoal.kernels.batch import HostBatch
from shoal.models.spec import DecoderSpec

MIN_CHUNK_TOKENS = 16  # that a chunk is cut down to. With fewer, the time goes to reading the weights and the keys

_NEAREST_HORIZON = 2048
_MARGIN = 4  # times its estimate that a step may take, since attention runs less efficiently than products do


def attention_breakeven_position(spec: DecoderSpec) -> int:
    """Returns the position at which a row's attention costs as many multiplications as the weights do."""
    if latent := spec.mla:
        indexer = latent.indexer  # with one, only the choice of keys grows with the position
        each = (
            indexer.num_heads * indexer.head_size
            if indexer
            else spec.num_query_heads * (2 * latent.kv_lora_rank + spec.head_size)
        )
    else:
        each = 2 * spec.num_query_heads * spec.head_size
    per_key = each * sum(layer.has_attention and not spec.uses_window_cache(layer) for layer in spec.layers)
    weights = spec.num_transformers_params or sum(map(spec.num_active_params, spec.layers))
    return max(_NEAREST_HORIZON, weights // per_key) if per_key else sys.maxsize


class StepTimeEstimator:
    """Estimates how long the steps under way may take, on a device that shows no headway within a step."""

    def __init__(self, horizon: int, depth: int) -> None:
        """At most `depth` steps are under way at once."""
        self.recent_batches: deque[HostBatch] = deque(maxlen=depth)  # the runner adds each step that it starts
        self._horizon = horizon
        self._least_seconds = 0.0
        self._row_seconds = 0.0

    def calibrate(self, least_seconds: float, largest: HostBatch, largest_seconds: float) -> None:
        """Takes the measured times of a step of one row and of a full one."""
        self._least_seconds = least_seconds
        self._row_seconds = largest_seconds / self._work(largest)

    def timeout_seconds(self) -> float:
        """Returns the seconds after which those steps are overdue, or 0 if none was measured. Any thread may ask."""
        if not self._row_seconds:
            return 0.0
        return _MARGIN * sum(
            self._least_seconds + self._row_seconds * self._work(step) for step in self.recent_batches.copy()
        )

    def _work(self, batch: HostBatch) -> float:
        """In rows at the start of a sequence."""
        return len(batch.tokens) + sum(batch.positions) / self._horizon
