"""Estimates how much work a step is. A token's attention costs more the later its position, so the number of tokens
alone does not say.
"""

import sys
from collections import deque

from shoal.kernels.batch import HostBatch
from shoal.models.spec import DecoderSpec

# The least that the step budget cuts a chunk down to. With fewer tokens, the time goes to reading weights and keys.
MIN_CHUNK_TOKENS = 16

_MIN_BREAKEVEN_POSITION = 2048
_TIMEOUT_FACTOR = 4  # a step may take this many times its estimate, since attention is less efficient than matmuls


def attention_breakeven_position(spec: DecoderSpec) -> int:
    """Returns the position at which a token's attention costs as many multiplications as the weights do."""
    if spec.mla and spec.mla.indexer:  # with an indexer, only the choice of keys grows with the position
        indexer = spec.mla.indexer
        cost_per_layer = indexer.num_heads * indexer.head_size // (indexer.pool_size or 1)
    elif spec.mla:
        cost_per_layer = spec.num_query_heads * (2 * spec.mla.kv_lora_rank + spec.head_size)
    else:
        cost_per_layer = 2 * spec.num_query_heads * spec.head_size
    num_full_layers = sum(layer.has_attention and not spec.uses_window_cache(layer) for layer in spec.layers)
    cost_per_key = cost_per_layer * (num_full_layers - sum(layer.reuses_chosen_keys for layer in spec.layers))
    if spec.block_indexer:
        num_indexed = sum(layer.has_block_indexer for layer in spec.layers)
        cost_per_key += num_indexed * (spec.block_indexer.num_heads * spec.block_indexer.head_size - cost_per_layer)
    if spec.compressed_attention:
        cost = spec.compressed_attention.cost_per_past_token
        cost_per_key = sum(cost(layer.compression, spec.num_query_heads) for layer in spec.layers)
    num_params = spec.num_transformers_params or sum(map(spec.num_active_params, spec.layers))
    return max(_MIN_BREAKEVEN_POSITION, num_params // cost_per_key) if cost_per_key else sys.maxsize


class StepTimeEstimator:
    """Estimates how long the steps in flight may take, on a device that shows no progress within a step."""

    def __init__(self, breakeven_position: int, max_in_flight: int) -> None:

        self.recent_batches: deque[HostBatch] = deque(maxlen=max_in_flight)  # the runner adds each step that it starts
        self._attention_breakeven = breakeven_position
        self._min_step_seconds = 0.0
        self._seconds_per_token = 0.0

    def calibrate(self, min_step_seconds: float, largest: HostBatch, largest_seconds: float) -> None:
        """Records the measured times of a step of one token and of the largest step."""
        self._min_step_seconds = min_step_seconds
        self._seconds_per_token = largest_seconds / self._weighted_tokens(largest)

    def timeout_seconds(self) -> float:
        """Returns the seconds after which the recent steps are overdue, or 0 before `calibrate`. It is thread-safe."""
        if not self._seconds_per_token:
            return 0.0
        return _TIMEOUT_FACTOR * sum(
            self._min_step_seconds + self._seconds_per_token * self._weighted_tokens(step)
            for step in self.recent_batches.copy()
        )

    def _weighted_tokens(self, batch: HostBatch) -> float:
        """Returns the batch's work, in units of one token at the start of a sequence."""
        return len(batch.tokens) + sum(batch.positions) / self._attention_breakeven
