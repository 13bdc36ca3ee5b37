"""ReRoPE, which extends the context: every key beyond a window is treated as being exactly one window from the query.

Past the trained length, queries are also scaled by the logarithm of their position.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.models.layers.attention import SelfAttention
from shoal.models.layers.context import LayerContext


class ReRopeAttention:
    """Replaces the attention of the given layers with ReRoPE's."""

    def __init__(
        self, ctx: LayerContext, window: int, layers: Iterable[SelfAttention], rope_tables: Tensor, max_tokens: int
    ) -> None:
        """Takes over `layers`. `rope_tables` is the model's table on the device, [max_model_len, head_size]."""
        self._backend = ctx.backend
        self._long_context = ctx.backend.long_context_ops()
        self._window = window
        self._rope_tables = rope_tables
        logs = np.log(np.arange(1, len(rope_tables) + 1)) / np.log(ctx.shard.spec.max_positions)
        gains = ctx.backend.upload(np.maximum(1, logs).astype(np.float32))[:, None]
        self._query_tables = rope_tables * gains, rope_tables[min(window, len(rope_tables) - 1)] * gains
        self._no_slots = torch.full((max_tokens,), -1, dtype=torch.int32, device=ctx.backend.device)
        for layer in layers:
            layer.attention_override = self.attend

    def attend(self, layer: SelfAttention, qkv: Tensor, queries: Tensor, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        """Rotates the queries once for the keys within the window and once for those beyond it, and attends to both."""
        unstored = replace(batch, slots=self._no_slots[: len(qkv)])
        near, far = (
            self._backend.rope_store(qkv, table, layer.qk_norms, layer.attention_spec, cache, unstored)
            for table in self._query_tables
        )
        return self._long_context.rerope_attention(
            (near, far), self._rope_tables, self._window, layer.attention_spec, cache, batch, layer.sink_logits
        )
