"""Where a step's images enter the decoder: buffers at fixed addresses, which are filled before each pass."""

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch, HostBatch, ImageBatch
from shoal.models.layers.rope import RopeTables
from shoal.models.spec import DecoderSpec


class ImageBuffers:
    def __init__(self, ops: Backend, spec: DecoderSpec, rotations: Tensor, rows: int) -> None:
        assert spec.vision
        self._ops, self._table, self._gain = ops, rotations, 1 / spec.scales.residual  # see RmsNorm
        self.embeddings = torch.zeros(
            1 + spec.vision.num_deepstack_layers, rows, spec.hidden_size, device=ops.device
        )  # zero in rows of text
        self._filled: Tensor | None = None
        # With positions on three axes, a step has a table of its own, with a line for each row.
        axes = [*spec.vision.mrope_axes, *[0] * spec.head_size][: spec.head_size // 2] * 2
        self._axes = torch.tensor(axes, device=ops.device) if spec.vision.mrope_axes else None
        self._rotations = rotations if self._axes is None else rotations.new_zeros(1, rows, spec.head_size)
        self._lines = torch.arange(rows, dtype=torch.int32, device=ops.device)

    def fill(self, host: HostBatch, sights: ImageBatch | None) -> None:
        if self._filled is not None:
            self.embeddings.index_fill_(1, self._filled, 0)
            self._filled = None
        if sights and sights.token_indices:
            self._filled = self._ops.upload(np.array(sights.token_indices, np.int64))
            features = self._ops.upload(np.frombuffer(sights.features, np.float32) * np.float32(self._gain))
            self.embeddings.index_copy_(
                1, self._filled, features.view(len(sights.token_indices), len(self.embeddings), -1).transpose(0, 1)
            )
        if self._axes is not None:
            places = (
                np.reshape(sights.rope_positions, (-1, 3))
                if sights
                else np.repeat(np.asarray(host.positions)[:, None], 3, 1)
            )
            lines = self._ops.upload(places.astype(np.int64))[:, self._axes]
            torch.gather(self._table[0], 0, lines, out=self._rotations[0, : len(lines)])

    def rope_tables(self, batch: Batch[Tensor]) -> RopeTables:
        return RopeTables(
            self._rotations, batch.positions if self._axes is None else self._lines[: len(batch.positions)]
        )
