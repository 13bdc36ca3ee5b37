"""A layer's gated delta rule or Mamba-2, as far as a rank holds it. The block applies its `output`."""

import itertools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import Coefficients
from shoal.kernels.batch import Batch
from shoal.models.checkpoint import Checkpoint, Cut
from shoal.models.layers import Linear, Rig, Weighted
from shoal.models.model import Kept
from shoal.models.rope import Turning
from shoal.models.spec import RecurrentSpec

# A matrix's outputs, in the checkpoint's order: queries, keys, values, gates (z), steps (a) and strengths (b).
_MAMBA = {"in_proj": "zvkqa"}
_APART = {"in_proj_qkv": "qkv", "in_proj_z": "z", "in_proj_a": "a", "in_proj_b": "b"}
_BY_GROUP = {"in_proj_qkvz": "qkvz", "in_proj_ba": "ba"}  # the first group's of each, then the second's
_ORDER = "qkvzab"  # in which `Backend.recur` takes them


class Recurrent(Weighted):
    def __init__(self, rig: Rig, name: str, spec: RecurrentSpec) -> None:
        super().__init__()
        self.rig, self._name, self._spec, width = rig, f"{name}.{spec.module}", spec, Cut.whole(rig.shard.spec.width)
        self._heads, self._groups = rig.shard.recurrent_heads
        self.rule = rule = rig.shard.recurrence
        self.kept: Kept = (rule,)
        self._inner = Cut(spec.heads * spec.value, range(self._heads.start * spec.value, self._heads.stop * spec.value))

        matrices = _BY_GROUP if spec.by_group else _APART if spec.delta else _MAMBA
        parts = [(f"{self._name}.{end}", self._cut(kinds, spec.by_group)) for end, kinds in matrices.items()]
        counts = [len(self._cut(kind)) for kind in _ORDER]
        gains = np.repeat(spec.gains, counts[: len(spec.gains)]).tolist() if spec.gains else 1.0
        self.inputs = Linear(rig, width, parts, bias=spec.input_bias, gains=gains)
        output = [(f"{self._name}.out_proj", width)]
        self.output = Linear(rig, self._inner, output, bias=spec.output_bias, gains=spec.output_gain)

        shapes = rule.coefficient_shapes
        self.own = Coefficients(*(torch.zeros(shape, device=rig.ops.device) for shape in shapes))
        self.own.gains.fill_(1)

    def sources(self) -> Iterable[str]:
        return (
            f"{self._name}.{end}" for end in ("conv1d.weight", "conv1d.bias", "A_log", "dt_bias", "D", "norm.weight")
        )

    def load(self, checkpoint: Checkpoint) -> None:
        def read(end: str, *cuts: Cut) -> Tensor:
            return checkpoint.read(f"{self._name}.{end}", *cuts).float()

        spec, own, heads = self._spec, self.own, Cut(self._spec.heads, self._heads)
        channels = self._cut("qkv" if spec.delta else "vkq")
        own.taps.copy_(read("conv1d.weight", channels, Cut.whole(1), Cut.whole(spec.taps))[:, 0].T)
        own.rates.copy_(torch.from_numpy(np.exp(read("A_log", heads).double().numpy())))  # see `rope._fill`
        own.step_bias.copy_(read("dt_bias", heads))
        if spec.tap_bias:
            own.tap_bias.copy_(read("conv1d.bias", channels))
        if spec.delta:
            own.gains.view(-1, spec.value).copy_(read("norm.weight", Cut.whole(spec.value)))
            return
        own.skips.copy_(read("D", heads))
        if spec.together:
            own.gains.copy_(read("norm.weight", self._inner))

    def forward(
        self, x: Tensor, turning: Turning, caches: list[Tensor], batch: Batch[Tensor], adapters: Tensor | None
    ) -> Tensor:
        ops, rule = self.rig.ops, self.rule
        mixed, squares = ops.recur(self.inputs(x, adapters), self.own, rule, caches[0], batch.in_annex())
        if self.rig.shard.shares_norms:
            own, squares = squares, ops.zeros(squares)
            self.rig.sum_into(squares, own)
        return ops.normalize_heads(mixed, squares, rule)

    def _cut(self, kinds: str, by_group: bool = False) -> Cut:
        """This rank's channels, in `_ORDER`, of a tensor that has those kinds."""
        spec, each = self._spec, self._spec.heads // self._spec.groups
        sizes = {"q": spec.key, "k": spec.key, "v": each * spec.value, "z": each * spec.value, "a": each, "b": each}
        ends = list(itertools.accumulate(sizes[kind] * (1 if by_group else spec.groups) for kind in kinds))
        every = np.arange(size := ends[-1] * (spec.groups if by_group else 1)).reshape(-1, ends[-1])
        channels, picks = dict(zip(kinds, np.split(every, ends[:-1], axis=1), strict=True)), list[int]()
        for kind in sorted(kinds, key=_ORDER.index):
            count, own = (spec.groups, self._groups) if kind in "qk" else (spec.heads, self._heads)
            picks += channels[kind].reshape(count, -1)[own].flatten().tolist()
        return Cut.of(size, picks)
