"""Which part of a model one rank holds, and how large that is. It needs no torch, so start-up can ask early."""

import itertools
import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shoal.configs.errors import StartupError
from shoal.configs.layout import Layout
from shoal.kernels.shapes import Recurrence
from shoal.models.spec import DecoderSpec, LayerSpec

Placement = NDArray[np.int32]  # [sparse layers, ranks, slots on a rank]: the expert in each slot

_GRAIN = 16  # an MLP is cut at multiples of this, which the CPU kernels need


def cut(count: int, parts: int, index: int) -> range:
    """One of several nearly equal runs. The first is never the longer, since its rank also samples."""
    return range(count * index // parts, count * (index + 1) // parts)


class Shard:
    """Raises StartupError for a layout that the model cannot take."""

    def __init__(self, spec: DecoderSpec, layout: Layout, rank: int) -> None:
        _check(spec, layout)
        self.spec, self.layout, self.rank, self.seat = spec, layout, rank, layout.seat(rank)
        self.first, self.last = self.seat.stage == 0, self.seat.stage == layout.stages - 1
        self.layers = _stages(spec, layout.stages)[self.seat.stage]
        self.queries, self.kv = _heads(spec.query_heads, spec.kv_heads, layout.parts, self.seat.part)
        self.vocab = cut(spec.vocab_size, layout.parts, self.seat.part)
        self.expert_rank = rank % layout.expert_ranks

    def mlp(self, width: int) -> range:
        grains = cut(math.ceil(width / _GRAIN), self.layout.parts, self.seat.part)
        return range(grains.start * _GRAIN, min(width, grains.stop * _GRAIN))

    @cached_property
    def recurrent_heads(self) -> tuple[range, range]:
        """And their groups."""
        own = self.spec.recurrent
        assert own
        return _heads(own.heads, own.groups, self.layout.parts, self.seat.part)

    @cached_property
    def recurrence(self) -> Recurrence:
        own, (heads, groups) = self.spec.recurrent, self.recurrent_heads
        assert own
        shape = (len(heads), len(groups), own.key, own.value, own.taps, own.delta, own.together, own.gate_first)
        return Recurrence(*shape, self.spec.norm_eps, own.step_limits, heads.start, own.heads)

    @property
    def shares_norms(self) -> bool:
        """Whether a recurrent layer's norm spans ranks."""
        own = self.spec.recurrent
        return bool(own and own.together > 1 and self.layout.parts > own.groups)

    @cached_property
    def expert_inner(self) -> range:
        """Of each expert that the rank holds."""
        inner = self.spec.mixture.inner if self.spec.mixture else 0
        return range(inner) if self.layout.expert_parallel else self.mlp(inner)

    @cached_property
    def sparse(self) -> range:
        """The rank's sparse layers, numbered among the model's."""
        layers = self.spec.sparse_layers
        return range(sum(i < self.layers.start for i in layers), sum(i < self.layers.stop for i in layers))

    @cached_property
    def slots(self) -> int:
        return _slots(self.spec, self.layout)

    @property
    def spare_cells(self) -> int:
        """Room for experts that are on their way here: one layer's worth."""
        return self.slots if self.layout.expert_ranks > 1 and self.sparse else 0

    def first_placement(self) -> Placement:
        """Each rank has a run of neighbours, so a group of experts stays on few nodes."""
        experts, ranks = self.spec.mixture.experts if self.spec.mixture else 1, self.layout.expert_ranks
        layer = (np.arange(ranks)[:, None] * experts // ranks + np.arange(self.slots)) % experts
        return np.tile(layer.astype(np.int32), (len(self.spec.sparse_layers), 1, 1))

    # Sizes, in numbers. Norms and biases are too small to count.

    @property
    def expert_weights(self) -> int:
        return 3 * self.spec.width * len(self.expert_inner)

    def layer_weights(self, layer: LayerSpec) -> int:
        """Without the routed experts."""
        spec, mixture = self.spec, self.spec.mixture if layer.sparse else None
        matrices = layer.feeds * (3 if spec.block.mlp.gate and not spec.encoder else 2)
        mlp = matrices * len(self.mlp(mixture.shared_inner if mixture else spec.mlp_width))
        attention = layer.attends * spec.attention_weights(len(self.queries), len(self.kv))
        recurrent = self.recurrence.columns + self.recurrence.inner if layer.recurs else 0
        return attention + spec.width * (recurrent + mlp + (mixture.experts if mixture else 0))

    @property
    def weights(self) -> int:
        if self.spec.hosted:  # transformers' plans may cut less than this takes them to
            return self.spec.hosted // self.layout.parts
        head = self.last and not (self.spec.pooler or (self.spec.tied and self.first))
        tables = self.first + head
        layers = sum(self.layer_weights(self.spec.layers[index]) for index in self.layers)
        experts = (len(self.sparse) * self.slots + self.spare_cells) * self.expert_weights
        tower = self.spec.vision.weights if self.spec.vision and self.layout.leads(self.rank) else 0
        return tables * len(self.vocab) * self.spec.width + layers + experts + tower

    @property
    def active_weights(self) -> int:
        """That one token meets, over all the stages."""
        spec = self.spec
        own = spec.hosted or sum(map(spec.active_weights, spec.layers)) + spec.width * spec.vocab_size
        return own // self.layout.parts

    def kv_per_token(self, shed: bool) -> int:
        """In the layers that can shed their pages, or in the others."""
        layers = (self.spec.layers[index] for index in self.layers)
        count = sum(layer.attends and self.spec.sheds(layer) == shed for layer in layers)
        return count * len(self.kv) * self.spec.kv_per_head

    @property
    def state_numbers(self) -> int:
        return sum(self.recurrence.numbers for index in self.layers if self.spec.layers[index].recurs)


def _slots(spec: DecoderSpec, layout: Layout) -> int:
    """All ranks have the same number. What rounding adds is filled with more copies."""
    return math.ceil((spec.mixture.experts + layout.redundant_experts) / layout.expert_ranks) if spec.mixture else 0


def _heads(queries: int, kv_heads: int, parts: int, part: int) -> tuple[range, range]:
    """Ranks share out whole KV heads. With more ranks than those, each head is kept by several, which share
    out its queries. Either way a rank's KV heads all have the same number of queries."""
    group = queries // kv_heads
    if parts <= kv_heads:
        kv = cut(kv_heads, parts, part)
        return range(kv.start * group, kv.stop * group), kv
    keepers = [cut(parts, kv_heads, head) for head in range(kv_heads)]
    head = next(head for head, ranks in enumerate(keepers) if part in ranks)
    own = cut(group, len(keepers[head]), keepers[head].index(part))
    return range(head * group + own.start, head * group + own.stop), range(head, head + 1)


def _stages(spec: DecoderSpec, stages: int) -> list[range]:
    """Of about equal work, the last one's output head included."""
    work = np.cumsum([0, *map(spec.active_weights, spec.layers)])
    total, starts = work[-1] + spec.width * spec.vocab_size, [0]
    for stage in range(1, stages):
        nearest = int(np.abs(work - total * stage / stages).argmin())
        starts.append(min(max(nearest, starts[-1] + 1), len(spec.layers) - stages + stage))
    return list(itertools.starmap(range, itertools.pairwise([*starts, len(spec.layers)])))


def _check(spec: DecoderSpec, layout: Layout) -> None:
    mixture = spec.mixture
    if layout.expert_parallel and not mixture:
        raise StartupError("--enable-expert-parallel needs a mixture of experts, and this model is dense")
    if layout.stages > len(spec.layers):
        raise StartupError(f"--pipeline-parallel-size {layout.stages} is more than the {len(spec.layers)} layers")
    if layout.parts > spec.query_heads:
        raise StartupError(f"--tensor-parallel-size {layout.parts} is more than the {spec.query_heads} attention heads")
    if spec.recurrent and layout.parts > (heads := spec.recurrent.heads):
        raise StartupError(f"--tensor-parallel-size {layout.parts} is more than the {heads} recurrent heads")
    widths = [spec.mlp_width] if len(spec.sparse_layers) < len(spec.layers) else []
    if mixture:
        widths += [mixture.shared_inner, 0 if layout.expert_parallel else mixture.inner]
        if _slots(spec, layout) > mixture.experts:
            most = mixture.experts * (layout.expert_ranks - 1)
            raise StartupError(f"--redundant-experts can be at most {most}, which gives every rank every expert")
    for width in filter(None, widths):
        if layout.parts > math.ceil(width / _GRAIN):
            raise StartupError(
                f"--tensor-parallel-size {layout.parts} is too many for an MLP of width {width}, "
                f"which is cut at multiples of {_GRAIN}"
            )
