"""Buffers at fixed addresses through which a step's images enter the decoder, so that the pass can be captured."""

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch, HostBatch, ImageBatch
from shoal.models.layers.rope import RopeTables
from shoal.models.spec import DecoderSpec


class ImageBuffers:
    """Holds one step's image features and, under M-RoPE, its tokens' cosines and sines."""

    def __init__(self, backend: Backend, spec: DecoderSpec, rope_tables: Tensor, max_tokens: int) -> None:
        assert spec.vision
        self._backend = backend
        self._model_tables = rope_tables
        self._gain = 1 / spec.scales.residual  # see RMSNorm
        # [1 + deepstack layers, max_tokens, hidden_size], and zero for the tokens of text.
        self.embeddings = torch.zeros(
            1 + spec.vision.num_deepstack_layers, max_tokens, spec.hidden_size, device=backend.device
        )
        # As `Backend.attention_with_lookahead` takes it, for a model whose images attend both ways.
        self.lookahead = torch.zeros(max_tokens, dtype=torch.int32, device=backend.device)
        self._image_tokens: Tensor | None = None
        # With positions on three axes, a step has a table of its own, with a row for each token.
        axes = [*spec.vision.mrope_axes, *[0] * spec.head_size][: spec.head_size // 2] * 2
        self._axes = torch.tensor(axes, device=backend.device) if spec.vision.mrope_axes else None
        self._step_tables = rope_tables if self._axes is None else rope_tables.new_zeros(1, max_tokens, spec.head_size)
        self._token_indices = torch.arange(max_tokens, dtype=torch.int32, device=backend.device)

    def fill(self, host: HostBatch, images: ImageBatch | None) -> None:
        """Clears the last step's features, and writes those of the next step."""
        if self._image_tokens is not None:
            self.embeddings.index_fill_(1, self._image_tokens, 0)
            self.lookahead.zero_()
            self._image_tokens = None
        if images and images.token_indices:
            self._image_tokens = self._backend.upload(np.array(images.token_indices, np.int64))
            features = self._backend.upload(np.frombuffer(images.features, np.float32) * np.float32(self._gain))
            features = features.view(len(images.token_indices), len(self.embeddings), -1)
            self.embeddings.index_copy_(1, self._image_tokens, features.transpose(0, 1))
            self.lookahead[self._image_tokens] = self._backend.upload(np.array(images.num_later_tokens, np.int32))
        if self._axes is not None:
            if images:
                positions = np.reshape(images.rope_positions, (-1, 3))
            else:
                positions = np.repeat(np.asarray(host.positions)[:, None], 3, 1)
            channel_positions = self._backend.upload(positions.astype(np.int64))[:, self._axes]
            torch.gather(
                self._model_tables[0], 0, channel_positions, out=self._step_tables[0, : len(channel_positions)]
            )

    def rope_tables(self, batch: Batch[Tensor]) -> RopeTables:
        """Returns the RoPE tables for the step that was filled last."""
        return RopeTables(
            self._step_tables, batch.positions if self._axes is None else self._token_indices[: len(batch.positions)]
        )
