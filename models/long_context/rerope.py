"""ReRoPE: beyond a window, every key is as far from the query as the window is long."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.models.layers.attention import SelfAttention
from shoal.models.layers.linear import LayerContext


class ReRopeAttention:
    def __init__(
        self, rig: LayerContext, window: int, layers: Iterable[SelfAttention], rotations: Tensor, rows: int
    ) -> None:
        """`rotations` are on the device, for the whole context."""
        self._ops, self._long, self._window, self._rotations = (
            rig.backend,
            rig.backend.long_context_ops(),
            window,
            rotations,
        )
        logs = np.log(np.arange(1, len(rotations) + 1)) / np.log(rig.shard.spec.max_positions)
        gains = rig.backend.upload(np.maximum(1, logs).astype(np.float32))[:, None]
        self._tables = rotations * gains, rotations[min(window, len(rotations) - 1)] * gains
        self._nowhere = torch.full((rows,), -1, dtype=torch.int32, device=rig.backend.device)
        for layer in layers:
            layer.attention_override = self.attend

    def attend(self, layer: SelfAttention, qkv: Tensor, queries: Tensor, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        unstored = replace(batch, slots=self._nowhere[: len(qkv)])
        near, far = (
            self._ops.rope_store(qkv, own, layer.qk_norms, layer.attention_spec, cache, unstored)
            for own in self._tables
        )
        return self._long.rerope_attention(
            (near, far), self._rotations, self._window, layer.attention_spec, cache, batch, layer.sink_logits
        )
