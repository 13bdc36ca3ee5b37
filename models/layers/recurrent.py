"""A layer's gated delta rule or Mamba-2, as far as a rank holds it. The block applies its `output`."""

import itertools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import RecurrentWeights
from shoal.kernels.batch import Batch
from shoal.models.layers.linear import LayerContext, Linear, LoadableModule
from shoal.models.layers.rope import RopeTables
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.model import LayerCacheSpecs
from shoal.models.spec import RecurrentSpec

# A matrix's outputs, in the checkpoint's order: queries, keys, values, gates (z), steps (a) and strengths (b).
_MAMBA = {"in_proj": "zvkqa"}
_APART = {"in_proj_qkv": "qkv", "in_proj_z": "z", "in_proj_a": "a", "in_proj_b": "b"}
_BY_GROUP = {"in_proj_qkvz": "qkvz", "in_proj_ba": "ba"}  # the first group's of each, then the second's
_ORDER = "qkvzab"  # in which `Backend.recur` takes them


class RecurrentMixer(LoadableModule):
    def __init__(self, rig: LayerContext, name: str, spec: RecurrentSpec) -> None:
        super().__init__()
        self.ctx, self._name, self._spec, width = (
            rig,
            f"{name}.{spec.module}",
            spec,
            WeightSlice.full(rig.shard.spec.hidden_size),
        )
        self._heads, self._groups = rig.shard.recurrent_heads
        self.recurrence = rule = rig.shard.recurrence
        self.cache_specs: LayerCacheSpecs = (rule,)
        self._inner = WeightSlice(
            spec.num_heads * spec.value_size,
            range(self._heads.start * spec.value_size, self._heads.stop * spec.value_size),
        )

        matrices = _BY_GROUP if spec.interleaved_by_group else _APART if spec.is_delta_rule else _MAMBA
        parts = [
            (f"{self._name}.{end}", self._cut(kinds, spec.interleaved_by_group)) for end, kinds in matrices.items()
        ]
        counts = [len(self._cut(kind)) for kind in _ORDER]
        gains = np.repeat(spec.gains, counts[: len(spec.gains)]).tolist() if spec.gains else 1.0
        self.in_proj = Linear(rig, width, parts, bias=spec.input_bias, gains=gains)
        output = [(f"{self._name}.out_proj", width)]
        self.o_proj = Linear(rig, self._inner, output, bias=spec.output_bias, gains=spec.output_gain)

        shapes = rule.weight_shapes
        self.coefficients = RecurrentWeights(*(torch.zeros(shape, device=rig.backend.device) for shape in shapes))
        self.coefficients.gains.fill_(1)

    def tensor_names(self) -> Iterable[str]:
        return (
            f"{self._name}.{end}" for end in ("conv1d.weight", "conv1d.bias", "A_log", "dt_bias", "D", "norm.weight")
        )

    def load(self, checkpoint: Checkpoint) -> None:
        def read(end: str, *cuts: WeightSlice) -> Tensor:
            return checkpoint.read(f"{self._name}.{end}", *cuts).float()

        spec, own, heads = self._spec, self.coefficients, WeightSlice(self._spec.num_heads, self._heads)
        channels = self._cut("qkv" if spec.is_delta_rule else "vkq")
        own.taps.copy_(
            read("conv1d.weight", channels, WeightSlice.full(1), WeightSlice.full(spec.conv_kernel_size))[:, 0].T
        )
        own.rates.copy_(torch.from_numpy(np.exp(read("A_log", heads).double().numpy())))  # see `rope._fill`
        own.step_bias.copy_(read("dt_bias", heads))
        if spec.conv_bias:
            own.tap_bias.copy_(read("conv1d.bias", channels))
        if spec.is_delta_rule:
            own.gains.view(-1, spec.value_size).copy_(read("norm.weight", WeightSlice.full(spec.value_size)))
            return
        own.skips.copy_(read("D", heads))
        if spec.heads_per_norm:
            own.gains.copy_(read("norm.weight", self._inner))

    def forward(
        self, x: Tensor, turning: RopeTables, caches: list[Tensor], batch: Batch[Tensor], adapters: Tensor | None
    ) -> Tensor:
        ops, rule = self.ctx.backend, self.recurrence
        mixed, squares = ops.recur(
            self.in_proj(x, adapters), self.coefficients, rule, caches[0], batch.for_hybrid_cache()
        )
        if self.ctx.shard.shares_norms:
            own, squares = squares, ops.zeros(squares)
            self.ctx.sum_into(squares, own)
        return ops.normalize_heads(mixed, squares, rule)

    def _cut(self, kinds: str, by_group: bool = False) -> WeightSlice:
        """This rank's channels, in `_ORDER`, of a tensor that has those kinds."""
        spec, each = self._spec, self._spec.num_heads // self._spec.num_groups
        sizes = {
            "q": spec.key_size,
            "k": spec.key_size,
            "v": each * spec.value_size,
            "z": each * spec.value_size,
            "a": each,
            "b": each,
        }
        ends = list(itertools.accumulate(sizes[kind] * (1 if by_group else spec.num_groups) for kind in kinds))
        every = np.arange(size := ends[-1] * (spec.num_groups if by_group else 1)).reshape(-1, ends[-1])
        channels, picks = dict(zip(kinds, np.split(every, ends[:-1], axis=1), strict=True)), list[int]()
        for kind in sorted(kinds, key=_ORDER.index):
            count, own = (spec.num_groups, self._groups) if kind in "qk" else (spec.num_heads, self._heads)
            picks += channels[kind].reshape(count, -1)[own].flatten().tolist()
        return WeightSlice.from_indices(size, picks)
