"""A recurrent layer, the gated delta rule or Mamba-2, for one rank's heads.

Prefill runs the recurrence token by token, as decode does, so that a token has the same bits in both.
"""

import itertools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.interface.recurrent import RecurrentWeights
from shoal.models.layers.caches import LayerCacheSpecs
from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import LoadableModule
from shoal.models.layers.rope import RopeTables
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.spec import RecurrentSpec

# A matrix's outputs, in the checkpoint's order: queries, keys, values, gates (z), steps (a) and strengths (b).
_MAMBA = {"in_proj": "zvkqa"}
_DELTA_RULE = {"in_proj_qkv": "qkv", "in_proj_z": "z", "in_proj_a": "a", "in_proj_b": "b"}
_DELTA_RULE_BY_GROUP = {"in_proj_qkvz": "qkvz", "in_proj_ba": "ba"}  # stored group by group
_ORDER = "qkvzab"  # the order in which `Backend.recur` takes the kinds


class RecurrentMixer(LoadableModule):
    """One rank's heads of a recurrent layer. `forward` stops before `o_proj`, which `DecoderLayer` applies."""

    def __init__(self, ctx: LayerContext, name: str, spec: RecurrentSpec) -> None:
        super().__init__()
        self.ctx = ctx
        self._name = f"{name}.{spec.module}"
        self._spec = spec
        hidden_slice = WeightSlice.full(ctx.shard.spec.hidden_size)
        self._heads, self._groups = ctx.shard.recurrent_heads
        self.recurrence = recurrence = ctx.shard.recurrence
        self.cache_specs: LayerCacheSpecs = (recurrence,)
        self._value_channels = WeightSlice(
            spec.num_heads * spec.value_size,
            range(self._heads.start * spec.value_size, self._heads.stop * spec.value_size),
        )

        if spec.interleaved_by_group:
            matrices = _DELTA_RULE_BY_GROUP
        elif spec.is_delta_rule:
            matrices = _DELTA_RULE
        else:
            matrices = _MAMBA
        parts = [
            (f"{self._name}.{suffix}", self._channel_slice(kinds, spec.interleaved_by_group))
            for suffix, kinds in matrices.items()
        ]
        counts = [len(self._channel_slice(kind)) for kind in _ORDER]
        gains = np.repeat(spec.gains, counts[: len(spec.gains)]).tolist() if spec.gains else 1.0
        self.step_proj = None
        if ctx.quant_plan.separates_delta_steps:
            num_step_parts = 1 if spec.interleaved_by_group else 2
            self.step_proj = Linear(ctx, hidden_slice, parts[-num_step_parts:], role="exact")
            del parts[-num_step_parts:]
        self.in_proj = Linear(ctx, hidden_slice, parts, bias=spec.input_bias, gains=gains)
        self.input_format = self.in_proj.input_format
        output = [(f"{self._name}.out_proj", hidden_slice)]
        self.o_proj = Linear(ctx, self._value_channels, output, bias=spec.output_bias, gains=spec.output_gain)

        shapes = recurrence.weight_shapes
        self.coefficients = RecurrentWeights(*(torch.zeros(shape, device=ctx.backend.device) for shape in shapes))
        self.coefficients.gains.fill_(1)

    def tensor_names(self) -> Iterable[str]:
        return (
            f"{self._name}.{suffix}"
            for suffix in ("conv1d.weight", "conv1d.bias", "A_log", "dt_bias", "D", "norm.weight")
        )

    def load(self, checkpoint: Checkpoint) -> None:
        def read(suffix: str, *slices: WeightSlice) -> Tensor:
            return checkpoint.read(f"{self._name}.{suffix}", *slices).float()

        spec = self._spec
        weights = self.coefficients
        heads = WeightSlice(self._spec.num_heads, self._heads)
        channels = self._channel_slice("qkv" if spec.is_delta_rule else "vkq")
        kernel = read("conv1d.weight", channels, WeightSlice.full(1), WeightSlice.full(spec.conv_kernel_size))
        weights.taps.copy_(kernel[:, 0].T)
        weights.rates.copy_(torch.from_numpy(np.exp(read("A_log", heads).double().numpy())))  # NumPy: see `rope._fill`
        weights.step_bias.copy_(read("dt_bias", heads))
        if spec.conv_bias:
            weights.tap_bias.copy_(read("conv1d.bias", channels))
        if spec.is_delta_rule:
            weights.gains.view(-1, spec.value_size).copy_(read("norm.weight", WeightSlice.full(spec.value_size)))
            return
        weights.skips.copy_(read("D", heads))
        if spec.heads_per_norm:
            weights.gains.copy_(read("norm.weight", self._value_channels))

    def forward(
        self, x: Tensor, rope: RopeTables, caches: list[Tensor], batch: Batch[Tensor], lora_slots: Tensor | None
    ) -> Tensor:
        """Advances each sequence's state by its tokens, and returns their gated and normalized outputs."""
        backend = self.ctx.backend
        recurrence = self.recurrence
        product = self.in_proj(x, lora_slots)
        if self.step_proj:
            product = backend.concatenate(product, self.step_proj(x, lora_slots))
        mixed, squares = backend.recur(product, self.coefficients, recurrence, caches[0], batch.for_hybrid_cache())
        if self.ctx.shard.shares_norms:
            local_squares = squares
            squares = backend.zeros(local_squares)
            self.ctx.sum_into(squares, local_squares)
        return backend.normalize_heads(mixed, squares, recurrence)

    def _channel_slice(self, kinds: str, by_group: bool = False) -> WeightSlice:
        """Returns this rank's channels, in `_ORDER`, of a tensor whose channels are of those `kinds`.

        With `by_group`, the tensor has all kinds of the first group, and then all of the second.
        """
        spec = self._spec
        heads_per_group = self._spec.num_heads // self._spec.num_groups
        sizes = {
            "q": spec.key_size,
            "k": spec.key_size,
            "v": heads_per_group * spec.value_size,
            "z": heads_per_group * spec.value_size,
            "a": heads_per_group,
            "b": heads_per_group,
        }
        ends = list(itertools.accumulate(sizes[kind] * (1 if by_group else spec.num_groups) for kind in kinds))
        size = ends[-1] * (spec.num_groups if by_group else 1)
        all_channels = np.arange(size).reshape(-1, ends[-1])
        channels = dict(zip(kinds, np.split(all_channels, ends[:-1], axis=1), strict=True))
        indices = list[int]()
        for kind in sorted(kinds, key=_ORDER.index):
            count, local = (spec.num_groups, self._groups) if kind in "qk" else (spec.num_heads, self._heads)
            indices += channels[kind].reshape(count, -1)[local].flatten().tolist()
        return WeightSlice.from_indices(size, indices)
