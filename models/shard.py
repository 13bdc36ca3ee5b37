"""Says which part of a model one rank holds, and how large that is. It needs no torch, so start-up can ask early."""

import copy
import itertools
import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shoal.configs.errors import StartupError
from shoal.configs.layout import ParallelLayout
from shoal.kernels.interface.shapes import RecurrentLayerShape
from shoal.models.spec import DecoderSpec, LayerSpec, NgramEmbeddingSpec

ExpertPlacement = NDArray[np.int32]  # [MoE layers, ranks, slots on a rank]: the expert in each slot

_MLP_MULTIPLE = 16  # an MLP is cut at multiples of this, which the CPU kernels need


def split_range(count: int, parts: int, index: int) -> range:
    """Returns run `index` of `count` items cut into nearly equal `parts`.

    The first is never longer than another, since its rank also samples.
    """
    return range(count * index // parts, count * (index + 1) // parts)


class ModelShard:
    """The layers, heads, vocabulary and experts of one rank.

    Raises StartupError for a layout that the model cannot take.
    """

    def __init__(self, spec: DecoderSpec, layout: ParallelLayout, rank: int) -> None:
        _check_layout(spec, layout)
        self.spec = spec
        self.layout = layout
        self.rank = rank
        self.coords = layout.coords(rank)
        self.is_first_stage = self.coords.pp_rank == 0
        self.is_last_stage = self.coords.pp_rank == layout.pp_size - 1
        self.layers = _split_layers(spec, layout.pp_size)[self.coords.pp_rank]
        self.query_heads, self.kv_heads = _split_heads(
            spec.num_query_heads, spec.num_kv_heads, layout.tp_size, self.coords.tp_rank
        )
        self.output_groups = range(1)  # of a grouped output projection. Heads follow them, as they would KV heads
        if spec.compressed_attention:
            self.query_heads, self.output_groups = _split_heads(
                spec.num_query_heads, spec.compressed_attention.num_output_groups, layout.tp_size, self.coords.tp_rank
            )
        self.vocab = split_range(spec.vocab_size, layout.tp_size, self.coords.tp_rank)
        self.expert_rank = rank % layout.ep_size

    def with_heads_of(self, layer: LayerSpec) -> "ModelShard":
        """Returns the shard as that layer's attention sees it. Only its heads are of use; see `DecoderSpec`."""
        spec = self.spec.with_heads_of(layer)
        if spec is self.spec:
            return self
        own = copy.copy(self)  # building a shard for each layer would take time in the square of their number
        own.spec = spec
        own.query_heads, own.kv_heads = _split_heads(
            spec.num_query_heads, spec.num_kv_heads, self.layout.tp_size, self.coords.tp_rank
        )
        return own

    @property
    def kv_page_heads(self) -> range:
        """Returns the KV heads by which this rank's pages are known to stores and to other replicas.

        Where layers differ, they are those of the layers with the most, so ranks with equal ranges hold equal pages.
        """
        heads = self.spec.sliding_window_heads
        if not heads:
            return self.kv_heads
        return _split_heads(self.spec.num_query_heads, heads.num_heads, self.layout.tp_size, self.coords.tp_rank)[1]

    def mlp_channels(self, intermediate_size: int) -> range:
        """Returns this rank's channels of an MLP of that size."""
        blocks = split_range(math.ceil(intermediate_size / _MLP_MULTIPLE), self.layout.tp_size, self.coords.tp_rank)
        return range(blocks.start * _MLP_MULTIPLE, min(intermediate_size, blocks.stop * _MLP_MULTIPLE))

    @cached_property
    def recurrent_heads(self) -> tuple[range, range]:
        """Returns this rank's recurrent heads, and their groups."""
        recurrent = self.spec.recurrent
        assert recurrent
        return _split_heads(recurrent.num_heads, recurrent.num_groups, self.layout.tp_size, self.coords.tp_rank)

    @cached_property
    def recurrence(self) -> RecurrentLayerShape:
        """Returns the shape of this rank's part of a recurrent layer."""
        recurrent = self.spec.recurrent
        heads, groups = self.recurrent_heads
        assert recurrent
        return RecurrentLayerShape(
            len(heads),
            len(groups),
            recurrent.key_size,
            recurrent.value_size,
            recurrent.conv_kernel_size,
            recurrent.is_delta_rule,
            recurrent.heads_per_norm,
            recurrent.gate_before_norm,
            self.spec.norm_eps,
            recurrent.time_step_limits,
            heads.start,
            recurrent.num_heads,
            sigmoid_gate=recurrent.has_sigmoid_gate,
            min_log_decay=recurrent.min_log_decay,
        )

    @property
    def shares_norms(self) -> bool:
        """Returns whether a recurrent layer's norm spans several ranks."""
        recurrent = self.spec.recurrent
        return bool(recurrent and recurrent.heads_per_norm > 1 and self.layout.tp_size > recurrent.num_groups)

    def ngram_rows(self, ngrams: NgramEmbeddingSpec) -> range:
        """Returns this rank's rows of an n-gram embedding's table."""
        return split_range(ngrams.num_rows, self.layout.tp_size, self.coords.tp_rank)

    @property
    def ngram_embeddings(self) -> list[NgramEmbeddingSpec]:
        """Returns the n-gram embeddings of this rank's layers."""
        return list(filter(None, (self.spec.layers[index].ngram_embedding for index in self.layers)))

    @cached_property
    def expert_channels(self) -> range:
        """Returns the intermediate channels that this rank holds of each of its experts."""
        intermediate_size = self.spec.moe.intermediate_size if self.spec.moe else 0
        return range(intermediate_size) if self.layout.expert_parallel else self.mlp_channels(intermediate_size)

    @cached_property
    def moe_layers(self) -> range:
        """Returns this rank's MoE layers, as indices into `spec.moe_layers`."""
        layers = self.spec.moe_layers
        return range(sum(i < self.layers.start for i in layers), sum(i < self.layers.stop for i in layers))

    @cached_property
    def num_expert_slots(self) -> int:
        """Returns how many experts the rank holds in each MoE layer."""
        return _num_expert_slots(self.spec, self.layout)

    @property
    def num_spare_cells(self) -> int:
        """Returns the room for experts that are moving to this rank: one layer's worth, if experts can move."""
        return self.num_expert_slots if self.layout.ep_size > 1 and self.moe_layers else 0

    def initial_placement(self) -> ExpertPlacement:
        """Returns the placement at start-up.

        Each rank has a run of neighbours, so a group of experts stays on few nodes.
        """
        experts = self.spec.moe.num_experts if self.spec.moe else 1
        ranks = self.layout.ep_size
        layer = (np.arange(ranks)[:, None] * experts // ranks + np.arange(self.num_expert_slots)) % experts
        return np.tile(layer.astype(np.int32), (len(self.spec.moe_layers), 1, 1))

    # The sizes below count parameters. Norms and biases are too small to count.

    @property
    def num_params_per_expert(self) -> int:
        """Returns the size of this rank's slice of one expert."""
        return self.spec.num_expert_params(len(self.expert_channels))

    @property
    def _num_recurrent_params(self) -> int:
        spec = self.spec
        if spec.recurrent and spec.recurrent.min_log_decay:
            return spec.recurrent.num_kimi_delta_params(spec.hidden_size, self.recurrence.heads)
        return spec.hidden_size * (self.recurrence.input_size + self.recurrence.intermediate_size)

    def num_layer_params(self, layer: LayerSpec) -> int:
        """Returns the size of this rank's part of a layer, without its routed experts."""
        spec = self.spec
        moe = self.spec.moe if layer.is_moe else None
        num_matrices = 0
        if layer.has_mlp:
            num_matrices = 3 if spec.block.mlp.gate and not spec.encoder else 2
        dense_size = layer.intermediate_size or spec.intermediate_size
        mlp = num_matrices * len(self.mlp_channels(moe.shared_intermediate_size if moe else dense_size))
        own = self.with_heads_of(layer)
        num_kv_heads = 0 if layer.kv_layers_back else len(own.kv_heads)
        attention = own.spec.num_attention_params(len(own.query_heads), num_kv_heads) if layer.has_attention else 0
        if spec.compressed_attention:
            heads = (len(self.query_heads), len(self.output_groups))
            attention = spec.compressed_attention.num_params(layer.compression, spec.hidden_size, *heads)
        attention += spec.num_block_indexer_params(layer, len(self.kv_heads))
        inputs = spec.per_layer_input.size * (spec.vocab_size + 3 * spec.hidden_size) if spec.per_layer_input else 0
        recurrent = self._num_recurrent_params if layer.has_recurrence else 0
        connections = spec.residual_streams.num_layer_params(spec.hidden_size) if spec.residual_streams else 0
        routing = moe.num_experts + 2 * moe.latent_size if moe else 0  # the router, and a latent MoE's projections
        return attention + recurrent + inputs + connections + spec.hidden_size * (mlp + routing)

    @property
    def num_params(self) -> int:
        """Returns the size of all that this rank holds."""
        experts = (len(self.moe_layers) * self.num_expert_slots + self.num_spare_cells) * self.num_params_per_expert
        if not self.spec.is_native:  # transformers' plans may shard less than this assumes
            moe = self.spec.moe
            per_layer = moe.num_experts * self.spec.num_expert_params(moe.intermediate_size) if moe else 0
            others = self.spec.num_transformers_params - len(self.moe_layers) * per_layer
            return others // self.layout.tp_size + experts
        has_head = self.is_last_stage and not (
            self.spec.pooler or (self.spec.has_tied_embeddings and self.is_first_stage)
        )
        tables = int(self.is_first_stage) + int(has_head)
        layers = sum(self.num_layer_params(self.spec.layers[index]) for index in self.layers)
        tower = self.spec.vision.num_params if self.spec.vision and self.layout.is_leader(self.rank) else 0
        return tables * len(self.vocab) * self.spec.hidden_size + layers + experts + tower + self._num_ngram_params

    @property
    def _num_ngram_params(self) -> int:
        """Returns the size of this rank's n-gram embeddings: their tables, and their keys' and values' matrices."""
        outputs = self.spec.stream_size + self.spec.hidden_size
        return sum(
            len(self.ngram_rows(ngrams)) * ngrams.head_size + ngrams.embedding_size * outputs
            for ngrams in self.ngram_embeddings
        )

    @property
    def num_active_params(self) -> int:
        """Returns the parameters that one token uses on one tensor-parallel rank, summed over the pipeline stages."""
        spec = self.spec
        native = sum(map(spec.num_active_params, spec.layers)) + spec.hidden_size * spec.vocab_size
        return (spec.num_transformers_params or native) // self.layout.tp_size

    def kv_elements_per_token(self, windowed: bool) -> int:
        """Returns the numbers that a token adds to this rank's sliding-window caches, or to its other KV caches."""
        layers = (self.spec.layers[index] for index in self.layers if not self.spec.layers[index].kv_layers_back)
        compressed = self.spec.compressed_attention
        if compressed:
            return sum(
                compressed.token_size(layer.compression) * (self.spec.uses_window_cache(layer) == windowed)
                + compressed.entry_elements_per_token(layer.compression) * (not windowed)
                for layer in layers
            )
        cached = (layer for layer in layers if layer.has_attention and self.spec.uses_window_cache(layer) == windowed)
        elements = sum(len(own.kv_heads) * own.spec.kv_elements_per_head for own in map(self.with_heads_of, cached))
        return elements if windowed else elements + self.block_index_elements_per_token

    @property
    def block_index_elements_per_token(self) -> int:
        """Returns the numbers that a token adds to the caches of this rank's block indexers. None is quantized."""
        count = sum(self.spec.layers[index].has_block_indexer for index in self.layers)
        return count and count * self.spec.block_selection(len(self.kv_heads)).row_size

    @property
    def num_state_elements(self) -> int:
        """Returns the numbers in one sequence's recurrent state on this rank."""
        scans = sum(self.recurrence.state_size for index in self.layers if self.spec.layers[index].has_recurrence)
        return scans + sum(self.spec.ngram_shape(ngrams).state.state_size for ngrams in self.ngram_embeddings)


def _num_expert_slots(spec: DecoderSpec, layout: ParallelLayout) -> int:
    """Returns the experts on each rank in a layer. All have as many, and more copies fill what rounding up adds."""
    return math.ceil((spec.moe.num_experts + layout.redundant_experts) / layout.ep_size) if spec.moe else 0


def _split_heads(queries: int, kv_heads: int, parts: int, part: int) -> tuple[range, range]:
    """Returns the query heads and the KV heads of rank `part` among `parts`.

    Ranks divide whole KV heads. With more ranks than KV heads, each is replicated on several ranks, which divide its
    queries. Either way, a rank's KV heads all have the same number of queries.
    """
    group = queries // kv_heads
    if parts <= kv_heads:
        kv = split_range(kv_heads, parts, part)
        return range(kv.start * group, kv.stop * group), kv
    ranks_by_head = [split_range(parts, kv_heads, head) for head in range(kv_heads)]
    head = next(head for head, ranks in enumerate(ranks_by_head) if part in ranks)
    share = split_range(group, len(ranks_by_head[head]), ranks_by_head[head].index(part))
    return range(head * group + share.start, head * group + share.stop), range(head, head + 1)


def _split_layers(spec: DecoderSpec, stages: int) -> list[range]:
    """Returns each pipeline stage's layers. The stages have about equal work, counting the last one's LM head."""
    work = np.cumsum([0, *map(spec.num_active_params, spec.layers)])
    total = work[-1] + spec.hidden_size * spec.vocab_size
    allowed = _allowed_stage_starts(spec)
    chosen = [0]  # indices into `allowed`
    for stage in range(1, stages):
        nearest = int(np.abs(work[allowed] - total * stage / stages).argmin())
        chosen.append(min(max(nearest, chosen[-1] + 1), len(allowed) - stages + stage))
    starts = [allowed[index] for index in chosen]
    return list(itertools.starmap(range, itertools.pairwise([*starts, len(spec.layers)])))


def _allowed_stage_starts(spec: DecoderSpec) -> list[int]:
    """Returns the layers at which a pipeline stage may begin. A choice of keys is not passed from stage to stage."""
    allowed = []
    for start in range(len(spec.layers)):
        first_attention = next((layer for layer in spec.layers[start:] if layer.has_attention), None)
        if not (first_attention and first_attention.reuses_chosen_keys):
            allowed.append(start)
    return allowed


def _check_layout(spec: DecoderSpec, layout: ParallelLayout) -> None:
    moe = spec.moe
    if layout.expert_parallel and not moe:
        raise StartupError("--enable-expert-parallel needs a mixture of experts, and this model is dense")
    if layout.pp_size > len(spec.layers):
        raise StartupError(f"--pipeline-parallel-size {layout.pp_size} is more than the {len(spec.layers)} layers")
    max_stages = len(_allowed_stage_starts(spec))
    if layout.pp_size > max_stages:
        raise StartupError(
            f"--pipeline-parallel-size can be at most {max_stages}, since layers that share an indexer stay together"
        )
    if layout.pp_size > 1 and (spec.per_layer_input or spec.shares_kv):
        raise StartupError("--pipeline-parallel-size is not supported with per-layer inputs or layers that share KV")
    if layout.tp_size > spec.num_query_heads:
        raise StartupError(
            f"--tensor-parallel-size {layout.tp_size} is more than the {spec.num_query_heads} attention heads"
        )
    if spec.recurrent and layout.tp_size > spec.recurrent.num_heads:
        heads = spec.recurrent.num_heads
        raise StartupError(f"--tensor-parallel-size {layout.tp_size} is more than the {heads} recurrent heads")
    ngram_sizes = [layer.ngram_embedding.embedding_size for layer in spec.layers if layer.ngram_embedding]
    if layout.tp_size > 1 and max(ngram_sizes, default=0) > spec.hidden_size:
        raise StartupError("--tensor-parallel-size needs a ple_embed_dim of at most hidden_size, the width of its sums")
    intermediate_sizes = [spec.intermediate_size] if len(spec.moe_layers) < len(spec.layers) else []
    if moe:
        intermediate_sizes += [moe.shared_intermediate_size, 0 if layout.expert_parallel else moe.intermediate_size]
        if _num_expert_slots(spec, layout) > moe.num_experts:
            limit = moe.num_experts * (layout.ep_size - 1)
            raise StartupError(f"--redundant-experts can be at most {limit}, which gives every rank every expert")
    for intermediate_size in filter(None, intermediate_sizes):
        if layout.tp_size > math.ceil(intermediate_size / _MLP_MULTIPLE):
            raise StartupError(
                f"--tensor-parallel-size {layout.tp_size} is too many for an MLP of width {intermediate_size}, "
                f"which is cut at multiples of {_MLP_MULTIPLE}"
            )
