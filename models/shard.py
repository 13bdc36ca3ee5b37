"""Which part of a model one rank holds, and how large that is. It needs no torch, so start-up can ask early."""

import itertools
import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shoal.configs.errors import StartupError
from shoal.configs.layout import ParallelLayout
from shoal.kernels.interface.shapes import RecurrentLayerShape
from shoal.models.spec import DecoderSpec, LayerSpec

ExpertPlacement = NDArray[np.int32]  # [sparse layers, ranks, slots on a rank]: the expert in each slot

_GRAIN = 16  # an MLP is cut at multiples of this, which the CPU kernels need


def split_range(count: int, parts: int, index: int) -> range:
    """One of several nearly equal runs. The first is never the longer, since its rank also samples."""
    return range(count * index // parts, count * (index + 1) // parts)


class ModelShard:
    """Raises StartupError for a layout that the model cannot take."""

    def __init__(self, spec: DecoderSpec, layout: ParallelLayout, rank: int) -> None:
        _check(spec, layout)
        self.spec, self.layout, self.rank, self.coords = spec, layout, rank, layout.coords(rank)
        self.is_first_stage, self.is_last_stage = self.coords.pp_rank == 0, self.coords.pp_rank == layout.pp_size - 1
        self.layers = _stages(spec, layout.pp_size)[self.coords.pp_rank]
        self.query_heads, self.kv_heads = _heads(
            spec.num_query_heads, spec.num_kv_heads, layout.tp_size, self.coords.tp_rank
        )
        self.vocab = split_range(spec.vocab_size, layout.tp_size, self.coords.tp_rank)
        self.expert_rank = rank % layout.ep_size

    def mlp_channels(self, width: int) -> range:
        grains = split_range(math.ceil(width / _GRAIN), self.layout.tp_size, self.coords.tp_rank)
        return range(grains.start * _GRAIN, min(width, grains.stop * _GRAIN))

    @cached_property
    def recurrent_heads(self) -> tuple[range, range]:
        """And their groups."""
        own = self.spec.recurrent
        assert own
        return _heads(own.num_heads, own.num_groups, self.layout.tp_size, self.coords.tp_rank)

    @cached_property
    def recurrence(self) -> RecurrentLayerShape:
        own, (heads, groups) = self.spec.recurrent, self.recurrent_heads
        assert own
        shape = (
            len(heads),
            len(groups),
            own.key_size,
            own.value_size,
            own.conv_kernel_size,
            own.is_delta_rule,
            own.heads_per_norm,
            own.gate_before_norm,
        )
        return RecurrentLayerShape(*shape, self.spec.norm_eps, own.time_step_limits, heads.start, own.num_heads)

    @property
    def shares_norms(self) -> bool:
        """Whether a recurrent layer's norm spans ranks."""
        own = self.spec.recurrent
        return bool(own and own.heads_per_norm > 1 and self.layout.tp_size > own.num_groups)

    @cached_property
    def expert_channels(self) -> range:
        """Of each expert that the rank holds."""
        inner = self.spec.moe.intermediate_size if self.spec.moe else 0
        return range(inner) if self.layout.expert_parallel else self.mlp_channels(inner)

    @cached_property
    def moe_layers(self) -> range:
        """The rank's sparse layers, numbered among the model's."""
        layers = self.spec.moe_layers
        return range(sum(i < self.layers.start for i in layers), sum(i < self.layers.stop for i in layers))

    @cached_property
    def num_expert_slots(self) -> int:
        return _slots(self.spec, self.layout)

    @property
    def num_spare_cells(self) -> int:
        """Room for experts that are on their way here: one layer's worth."""
        return self.num_expert_slots if self.layout.ep_size > 1 and self.moe_layers else 0

    def initial_placement(self) -> ExpertPlacement:
        """Each rank has a run of neighbours, so a group of experts stays on few nodes."""
        experts, ranks = self.spec.moe.num_experts if self.spec.moe else 1, self.layout.ep_size
        layer = (np.arange(ranks)[:, None] * experts // ranks + np.arange(self.num_expert_slots)) % experts
        return np.tile(layer.astype(np.int32), (len(self.spec.moe_layers), 1, 1))

    # Sizes, in numbers. Norms and biases are too small to count.

    @property
    def num_params_per_expert(self) -> int:
        return 3 * self.spec.hidden_size * len(self.expert_channels)

    def num_layer_params(self, layer: LayerSpec) -> int:
        """Without the routed experts."""
        spec, mixture = self.spec, self.spec.moe if layer.is_moe else None
        matrices = layer.has_mlp * (3 if spec.block.mlp.gate and not spec.encoder else 2)
        mlp = matrices * len(self.mlp_channels(mixture.shared_intermediate_size if mixture else spec.intermediate_size))
        attention = layer.has_attention * spec.num_attention_params(len(self.query_heads), len(self.kv_heads))
        recurrent = self.recurrence.input_size + self.recurrence.intermediate_size if layer.has_recurrence else 0
        return attention + spec.hidden_size * (recurrent + mlp + (mixture.num_experts if mixture else 0))

    @property
    def num_params(self) -> int:
        if self.spec.num_transformers_params:  # transformers' plans may cut less than this takes them to
            return self.spec.num_transformers_params // self.layout.tp_size
        head = self.is_last_stage and not (self.spec.pooler or (self.spec.has_tied_embeddings and self.is_first_stage))
        tables = self.is_first_stage + head
        layers = sum(self.num_layer_params(self.spec.layers[index]) for index in self.layers)
        experts = (len(self.moe_layers) * self.num_expert_slots + self.num_spare_cells) * self.num_params_per_expert
        tower = self.spec.vision.num_params if self.spec.vision and self.layout.is_leader(self.rank) else 0
        return tables * len(self.vocab) * self.spec.hidden_size + layers + experts + tower

    @property
    def num_active_params(self) -> int:
        """That one token meets, over all the stages."""
        spec = self.spec
        own = (
            spec.num_transformers_params
            or sum(map(spec.num_active_params, spec.layers)) + spec.hidden_size * spec.vocab_size
        )
        return own // self.layout.tp_size

    def kv_elements_per_token(self, shed: bool) -> int:
        """In the layers that can shed their pages, or in the others."""
        layers = (self.spec.layers[index] for index in self.layers)
        count = sum(layer.has_attention and self.spec.uses_window_cache(layer) == shed for layer in layers)
        return count * len(self.kv_heads) * self.spec.kv_elements_per_head

    @property
    def num_state_elements(self) -> int:
        return sum(self.recurrence.state_size for index in self.layers if self.spec.layers[index].has_recurrence)


def _slots(spec: DecoderSpec, layout: ParallelLayout) -> int:
    """All ranks have the same number. What rounding adds is filled with more copies."""
    return math.ceil((spec.moe.num_experts + layout.redundant_experts) / layout.ep_size) if spec.moe else 0


def _heads(queries: int, kv_heads: int, parts: int, part: int) -> tuple[range, range]:
    """Ranks share out whole KV heads. With more ranks than those, each head is kept by several, which share
    out its queries. Either way a rank's KV heads all have the same number of queries."""
    group = queries // kv_heads
    if parts <= kv_heads:
        kv = split_range(kv_heads, parts, part)
        return range(kv.start * group, kv.stop * group), kv
    keepers = [split_range(parts, kv_heads, head) for head in range(kv_heads)]
    head = next(head for head, ranks in enumerate(keepers) if part in ranks)
    own = split_range(group, len(keepers[head]), keepers[head].index(part))
    return range(head * group + own.start, head * group + own.stop), range(head, head + 1)


def _stages(spec: DecoderSpec, stages: int) -> list[range]:
    """Of about equal work, the last one's output head included."""
    work = np.cumsum([0, *map(spec.num_active_params, spec.layers)])
    total, starts = work[-1] + spec.hidden_size * spec.vocab_size, [0]
    for stage in range(1, stages):
        nearest = int(np.abs(work - total * stage / stages).argmin())
        starts.append(min(max(nearest, starts[-1] + 1), len(spec.layers) - stages + stage))
    return list(itertools.starmap(range, itertools.pairwise([*starts, len(spec.layers)])))


def _check(spec: DecoderSpec, layout: ParallelLayout) -> None:
    mixture = spec.moe
    if layout.expert_parallel and not mixture:
        raise StartupError("--enable-expert-parallel needs a mixture of experts, and this model is dense")
    if layout.pp_size > len(spec.layers):
        raise StartupError(f"--pipeline-parallel-size {layout.pp_size} is more than the {len(spec.layers)} layers")
    if layout.tp_size > spec.num_query_heads:
        raise StartupError(
            f"--tensor-parallel-size {layout.tp_size} is more than the {spec.num_query_heads} attention heads"
        )
    if spec.recurrent and layout.tp_size > (heads := spec.recurrent.num_heads):
        raise StartupError(f"--tensor-parallel-size {layout.tp_size} is more than the {heads} recurrent heads")
    widths = [spec.intermediate_size] if len(spec.moe_layers) < len(spec.layers) else []
    if mixture:
        widths += [mixture.shared_intermediate_size, 0 if layout.expert_parallel else mixture.intermediate_size]
        if _slots(spec, layout) > mixture.num_experts:
            most = mixture.num_experts * (layout.ep_size - 1)
            raise StartupError(f"--redundant-experts can be at most {most}, which gives every rank every expert")
    for width in filter(None, widths):
        if layout.tp_size > math.ceil(width / _GRAIN):
            raise StartupError(
                f"--tensor-parallel-size {layout.tp_size} is too many for an MLP of width {width}, "
                f"which is cut at multiples of {_GRAIN}"
            )
