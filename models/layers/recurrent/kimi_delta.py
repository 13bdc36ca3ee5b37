"""Kimi delta attention (KDA) for one rank's heads: the gated delta rule, with a decay for each key channel."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from shoal.kernels.batch import Batch
from shoal.kernels.interface.recurrent import KimiDeltaInputs, RecurrentWeights
from shoal.models.layers.attention import head_channels
from shoal.models.layers.caches import LayerCacheSpecs
from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import LoadableModule
from shoal.models.layers.rope import RopeTables
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.spec import RecurrentSpec


class _LowRankProjection(nn.Module):
    """The product of two small matrices, `name_a_proj` and `name_b_proj`, which are never quantized."""

    def __init__(self, ctx: LayerContext, name: str, rank: int, outputs: WeightSlice) -> None:
        super().__init__()
        self.backend = ctx.backend
        bottleneck = WeightSlice.full(rank)
        hidden_slice = WeightSlice.full(ctx.shard.spec.hidden_size)
        self.down = Linear(ctx, hidden_slice, [(f"{name}_a_proj", bottleneck)], role="exact")
        self.up = Linear(ctx, bottleneck, [(f"{name}_b_proj", outputs)], role="exact")

    def forward(self, x: Tensor, lora_slots: Tensor | None) -> Tensor:
        product: Tensor = self.up(self.backend.activation(self.down(x, lora_slots)), lora_slots)
        return product


class KimiDeltaMixer(LoadableModule):
    """One rank's heads of a KDA layer. `forward` stops before `o_proj`, which `DecoderLayer` applies."""

    def __init__(self, ctx: LayerContext, name: str, spec: RecurrentSpec) -> None:
        super().__init__()
        self.backend = ctx.backend
        self._name = name = f"{name}.{spec.module}"
        self.recurrence = ctx.shard.recurrence
        self.cache_specs: LayerCacheSpecs = (self.recurrence,)
        heads, _ = ctx.shard.recurrent_heads
        self._heads = WeightSlice(spec.num_heads, heads)
        self._channels = head_channels(heads, spec.num_heads, spec.key_size)  # of the queries, the keys or the values

        hidden_slice = WeightSlice.full(ctx.shard.spec.hidden_size)
        self.qkv_proj = Linear(ctx, hidden_slice, [(f"{name}.{letter}_proj", self._channels) for letter in "qkv"])
        self.input_format = self.qkv_proj.input_format
        self.strength_proj = Linear(ctx, hidden_slice, [(f"{name}.b_proj", self._heads)], role="exact")
        self.step_proj = _LowRankProjection(ctx, f"{name}.f", spec.key_size, self._channels)
        self.gate_proj = _LowRankProjection(ctx, f"{name}.g", spec.key_size, self._channels)
        self.o_proj = Linear(ctx, self._channels, [(f"{name}.o_proj", hidden_slice)])
        shapes = self.recurrence.weight_shapes
        self.coefficients = RecurrentWeights(*(torch.zeros(shape, device=ctx.backend.device) for shape in shapes))

    def tensor_names(self) -> Iterable[str]:
        convolutions = (f"{prefix}conv1d.weight" for prefix in ("q_", "k_", "v_", ""))
        return [f"{self._name}.{suffix}" for suffix in (*convolutions, "A_log", "dt_bias", "o_norm.weight")]

    def load(self, checkpoint: Checkpoint) -> None:
        weights = self.coefficients
        weights.taps.copy_(self._read_convolution(checkpoint)[:, 0].T)
        log_rates = checkpoint.read(f"{self._name}.A_log", self._heads)
        weights.rates.copy_(torch.from_numpy(np.exp(log_rates.double().numpy())))  # NumPy: see `rope._fill`
        weights.step_bias.copy_(checkpoint.read(f"{self._name}.dt_bias", self._channels))
        weights.gains.copy_(checkpoint.read(f"{self._name}.o_norm.weight", WeightSlice.full(self.recurrence.value)))

    def forward(
        self, x: Tensor, rope: RopeTables, caches: list[Tensor], batch: Batch[Tensor], lora_slots: Tensor | None
    ) -> Tensor:
        """Advances each sequence's state by its tokens, and returns their normalized and gated outputs."""
        inputs = KimiDeltaInputs(
            self.qkv_proj(x, lora_slots), self.step_proj(x, lora_slots), self.strength_proj(x, lora_slots)
        )
        outputs = self.backend.kimi_delta_attention(
            inputs, self.coefficients, self.recurrence, caches[0], batch.for_hybrid_cache()
        )
        self.backend.sigmoid_gate(outputs, self.gate_proj(x, lora_slots))
        return outputs

    def _read_convolution(self, checkpoint: Checkpoint) -> Tensor:
        """Returns this rank's taps, [channels, 1, kernel size]. A checkpoint has them in three tensors or one."""
        kernel = (WeightSlice.full(1), WeightSlice.full(self.recurrence.taps))
        joined = f"{self._name}.conv1d.weight"
        if joined not in checkpoint.headers:
            names = (f"{self._name}.{letter}_conv1d.weight" for letter in "qkv")
            return torch.cat([checkpoint.read(name, self._channels, *kernel) for name in names])
        size = self._channels.full_size
        indices = (start + channel for start in range(0, 3 * size, size) for channel in self._channels.span)
        return checkpoint.read(joined, WeightSlice.from_indices(3 * size, indices), *kernel)
