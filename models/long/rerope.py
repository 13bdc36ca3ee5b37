"""ReRoPE: beyond a window, every key is as far from the query as the window is long."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.models.attention import Attention
from shoal.models.layers import Rig


class ReRope:
    def __init__(self, rig: Rig, window: int, layers: Iterable[Attention], rotations: Tensor, rows: int) -> None:
        """`rotations` are on the device, for the whole context."""
        self._ops, self._long, self._window, self._rotations = rig.ops, rig.ops.long_context(), window, rotations
        logs = np.log(np.arange(1, len(rotations) + 1)) / np.log(rig.shard.spec.max_positions)
        gains = rig.ops.upload(np.maximum(1, logs).astype(np.float32))[:, None]
        self._tables = rotations * gains, rotations[min(window, len(rotations) - 1)] * gains
        self._nowhere = torch.full((rows,), -1, dtype=torch.int32, device=rig.ops.device)
        for layer in layers:
            layer.method = self.attend

    def attend(self, layer: Attention, qkv: Tensor, queries: Tensor, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        unstored = replace(batch, slots=self._nowhere[: len(qkv)])
        near, far = (self._ops.rope_store(qkv, own, layer.norms, layer.heads, cache, unstored) for own in self._tables)
        return self._long.rectified_attention(
            (near, far), self._rotations, self._window, layer.heads, cache, batch, layer.sink_scores
        )
