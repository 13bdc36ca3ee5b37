"""`DecoderSpec`, the description of a whole model, and the sizes and names that follow from it."""

from dataclasses import dataclass, field, replace
from typing import Any

from shoal.kernels.interface.shapes import (
    FEATURE_ATTENTION_SINKS,
    FEATURE_BLOCK_ATTENTION,
    FEATURE_CHUNKED_ATTENTION,
    FEATURE_COMPRESSED_ATTENTION,
    FEATURE_EXPERT_ACTIVATIONS,
    FEATURE_EXPERT_BIASES,
    FEATURE_EXPERT_INPUTS,
    FEATURE_EXPERT_SCALES,
    FEATURE_GATED_RESIDUAL,
    FEATURE_INDEXER,
    FEATURE_KIMI_DELTA,
    FEATURE_LOOKAHEAD,
    FEATURE_MLA,
    FEATURE_PER_LAYER_INPUTS,
    FEATURE_POOLED_INDEXER,
    FEATURE_QK_NORM_ACROSS_HEADS,
    FEATURE_QUERY_SCALES,
    FEATURE_RECURRENT_LAYERS,
    FEATURE_RESIDUAL_STREAMS,
    FEATURE_SHARED_KV,
    FEATURE_SQRT_SOFTPLUS,
    FEATURE_TRANSFORMERS_BACKEND,
    FEATURE_VALUE_NORM,
    SILU,
    BlockSelection,
    GatedActivation,
    NgramShape,
)
from shoal.models.spec.attention import BlockIndexerSpec, KVHeadsSpec, MLASpec, RecurrentSpec
from shoal.models.spec.compression import CompressedAttentionSpec
from shoal.models.spec.layer import BlockSpec, LayerSpec
from shoal.models.spec.mlp import MoESpec
from shoal.models.spec.pooling import EncoderSpec, PoolerSpec
from shoal.models.spec.residual import GatedResidualSpec, HyperConnectionSpec, NgramEmbeddingSpec, PerLayerInputSpec
from shoal.models.spec.vision import BidirectionalImageSpec, VisionSpec

HFConfig = dict[str, Any]


@dataclass(frozen=True)
class TopLevelNames:
    """The checkpoint's names for the tensors outside the layers."""

    embedding: str = "embed_tokens"
    norm: str = "norm"
    unused_prefixes: tuple[str, ...] = ()  # of tensors that are never loaded
    # Prefixes of names in the checkpoint, each with the prefix that transformers gives them in memory.
    prefix_aliases: tuple[tuple[str, str], ...] = ()
    # Regular expressions with their replacements, applied in order to the names in checkpoints, adapters and weight
    # updates. They turn other spellings into those of this spec, and must leave a name of this spec as it is.
    renames: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class ModelScales:
    """The constant multipliers and soft caps that some families apply."""

    embedding: float = 1.0
    residual: float = 1.0  # of what each attention and MLP adds
    attention: float | None = None  # of the scores; None for the usual head_size ** -0.5
    logits: float = 1.0
    attention_soft_cap: float | None = None  # as `Heads.soft_cap`
    logits_soft_cap: float | None = None
    before_attention: float = 1.0
    after_attention: float = 1.0
    gate: float = 1.0  # of an MLP's gate, before its activation
    after_mlp: float = 1.0


@dataclass(frozen=True)
class DecoderSpec:
    """A whole model's architecture, independent of how it is sharded."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_query_heads: int
    num_kv_heads: int
    head_size: int
    norm_eps: float
    has_tied_embeddings: bool
    dtype: str
    rope: HFConfig  # under transformers' names; a decoder's has rope_type, rope_theta and partial_rotary_factor
    max_positions: int
    layers: tuple[LayerSpec, ...]
    moe: MoESpec | None
    scales: ModelScales
    block: BlockSpec = field(default_factory=BlockSpec)
    names: TopLevelNames = field(default_factory=TopLevelNames)
    mla: MLASpec | None = None
    block_indexer: BlockIndexerSpec | None = None
    recurrent: RecurrentSpec | None = None
    sliding_window_rope: HFConfig | None = None  # a second RoPE, for the sliding-window layers
    sliding_window_heads: KVHeadsSpec | None = None  # those layers' own heads: no wider than the others', and no fewer
    per_layer_input: PerLayerInputSpec | None = None
    num_mtp_layers: int = 0  # multi-token prediction layers after the last; the decoder does not run them
    mtp_block: tuple[LayerSpec, ...] = ()  # the layers of a multi-token head that has several, as Nemotron's does
    vision: VisionSpec | None = None
    encoder: EncoderSpec | None = None
    pooler: PoolerSpec | None = None  # set for a model that embeds or classifies instead of generating
    num_transformers_params: int = 0  # its size if the transformers backend runs it, or else 0
    prefix: str = "model."  # of all its tensors' names, except the heads'
    compressed_attention: CompressedAttentionSpec | None = None
    residual_streams: HyperConnectionSpec | GatedResidualSpec | None = None  # None for one; see `layers/residual/`

    @property
    def is_native(self) -> bool:
        """Returns whether Shoal's own decoder runs the model, and not the transformers backend."""
        return not self.num_transformers_params

    @property
    def num_residual_streams(self) -> int:
        """Returns how many residual streams a token has."""
        return self.residual_streams.num_streams if self.residual_streams else 1

    @property
    def stream_size(self) -> int:
        """Returns the channels that a token carries from one layer to the next, in all its residual streams."""
        return self.num_residual_streams * self.hidden_size

    @property
    def needs_whole_prompt(self) -> bool:
        """Returns whether a prompt must run in one step, with none of it from the cache."""
        return bool(self.encoder or (self.pooler and self.pooler.modes != ("lasttoken",)))

    @property
    def required_extras(self) -> frozenset[str]:
        """Returns the optional features that the backend must have."""
        needs: dict[str, object] = {
            FEATURE_ATTENTION_SINKS: self.block.has_sinks,
            FEATURE_EXPERT_BIASES: self.moe and self.moe.has_biases,
            FEATURE_EXPERT_ACTIVATIONS: self.moe and not self.moe.interleaved and self.expert_activation != SILU,
            FEATURE_EXPERT_INPUTS: self.moe and (self.moe.latent_size or self.moe.weighs_inputs),
            FEATURE_EXPERT_SCALES: self.moe and self.moe.has_branch_norms,
            FEATURE_VALUE_NORM: self.block.value_norm,
            FEATURE_SHARED_KV: self.shares_kv,
            FEATURE_PER_LAYER_INPUTS: self.per_layer_input,
            FEATURE_LOOKAHEAD: self.bidirectional_images,
            FEATURE_CHUNKED_ATTENTION: any(layer.is_chunked or layer.omits_rope for layer in self.layers),
            FEATURE_MLA: self.mla,
            FEATURE_COMPRESSED_ATTENTION: self.compressed_attention,
            FEATURE_SQRT_SOFTPLUS: (self.moe and self.moe.routing.sqrt_softplus)
            or any(layer.routes_by_token for layer in self.layers),
            FEATURE_QUERY_SCALES: any(layer.query_scale for layer in self.layers),
            FEATURE_QK_NORM_ACROSS_HEADS: any(layer.qk_norm_across_heads for layer in self.layers),
            FEATURE_BLOCK_ATTENTION: self.block_indexer,
            FEATURE_GATED_RESIDUAL: isinstance(self.residual_streams, GatedResidualSpec),
            FEATURE_RECURRENT_LAYERS: self.recurrent,
            FEATURE_KIMI_DELTA: self.recurrent and self.recurrent.is_kimi_delta,
            FEATURE_POOLED_INDEXER: self.mla and self.mla.indexer and self.mla.indexer.pool_size,
            FEATURE_RESIDUAL_STREAMS: self.residual_streams,
            FEATURE_TRANSFORMERS_BACKEND: not self.is_native,
            FEATURE_INDEXER: self.mla and self.mla.indexer,
        }
        return frozenset(extra for extra, needed in needs.items() if needed)

    @property
    def hybrid_cache_window(self) -> int:
        """Returns the widest sliding window that a sequence can outgrow, in tokens, or 0 if there is none.

        No model has both such layers and recurrent ones.
        """
        windows = [
            layer.sliding_window
            for layer in self.layers
            if layer.sliding_window and layer.sliding_window < self.context_limits()[1]
        ]
        return max(windows, default=0)

    def uses_window_cache(self, layer: LayerSpec) -> bool:
        """Returns whether the layer's old pages can be freed, and so belong in the hybrid pool."""
        return 0 < (layer.sliding_window or 0) <= self.hybrid_cache_window

    @property
    def bidirectional_images(self) -> BidirectionalImageSpec | None:
        """Returns how an image's tokens attend to the later ones, or None if they do not."""
        return self.vision.bidirectional if self.vision else None

    @property
    def min_step_tokens(self) -> int:
        """Returns how many tokens a step must have room for, whatever --max-num-batched-tokens says."""
        return self.bidirectional_images.max_tokens if self.bidirectional_images else 1

    @property
    def shares_kv(self) -> bool:
        """Returns whether some layer attends to an earlier layer's keys and values."""
        return any(layer.kv_layers_back for layer in self.layers)

    def with_heads_of(self, layer: LayerSpec) -> "DecoderSpec":
        """Returns the spec as that layer's attention sees it: with its own KV heads, head size and indexer."""
        if self.mla and layer.reuses_chosen_keys:
            return replace(self, mla=replace(self.mla, indexer=None))
        heads = self.sliding_window_heads
        if not (heads and layer.sliding_window):
            return self
        return replace(self, num_kv_heads=heads.num_heads, head_size=heads.head_size, sliding_window_heads=None)

    @property
    def ropes(self) -> list[HFConfig]:
        """Returns the settings of each of the model's RoPE tables."""
        return [self.rope, self.sliding_window_rope] if self.sliding_window_rope else [self.rope]

    @property
    def rotary_dim(self) -> int:
        """Returns how many leading channels of a head RoPE rotates."""
        return int(self.head_size * self.rope.get("partial_rotary_factor", 1))

    @property
    def unused_prefixes(self) -> tuple[str, ...]:
        """Returns the prefixes of the tensors that the decoder does not load, and that a checkpoint need not have."""
        mtp_prefixes = (f"{self.layer_name(len(self.layers) + offset)}." for offset in range(self.num_mtp_layers))
        shared_kv_prefixes = (
            f"{self.layer_name(index)}.{self.block.attention}.{module}."
            for index, layer in enumerate(self.layers)
            if layer.kv_layers_back
            for module in ("k_proj", "v_proj", "k_norm")
        )
        return *mtp_prefixes, *shared_kv_prefixes, *self.names.unused_prefixes

    @property
    def embedding_name(self) -> str:
        """Returns the name of the token embedding's tensor."""
        return f"{self.prefix}{'embeddings.word_embeddings' if self.encoder else self.names.embedding}.weight"

    def layer_name(self, index: int) -> str:
        """Returns the prefix of a layer's tensor names."""
        return f"{self.prefix}{self.encoder.layers if self.encoder else 'layers'}.{index}"

    @property
    def moe_layers(self) -> list[int]:
        """Returns the indices of the layers that have experts."""
        return [index for index, layer in enumerate(self.layers) if layer.is_moe]

    @property
    def expert_width(self) -> int:
        """Returns the size of a routed expert's input and of its result."""
        return (self.moe and self.moe.latent_size) or self.hidden_size

    @property
    def expert_activation(self) -> GatedActivation | None:
        """Returns the routed experts' activation, or None if they have no gate, and so take the square of ReLU."""
        return self.block.activation if self.moe and self.moe.names.gate else None

    def num_expert_params(self, num_channels: int) -> int:
        """Returns the size of that many intermediate channels of one routed expert."""
        return (3 if self.expert_activation else 2) * self.expert_width * num_channels

    def context_limits(self) -> tuple[int, int]:
        """Returns the default context length, and the longest that the RoPE scaling allows."""
        kind = self.rope["rope_type"]
        factor = self.rope.get("factor") or 1
        if kind == "yarn":
            longest = max(self.max_positions, int(self.rope["original_max_position_embeddings"] * factor))
            return longest, longest
        default = min(self.max_positions, self.rope.get("default_context", self.max_positions))
        return default, int(self.max_positions * (factor if kind in ("linear", "dynamic") else 1))

    @property
    def kv_elements_per_head(self) -> int:
        """Returns the numbers that one token adds to one KV head's cache in one layer."""
        mla = self.mla
        if not mla:
            return 2 * self.head_size
        return mla.kv_lora_rank + self.head_size + (mla.indexer.cached_size if mla.indexer else 0)

    def ngram_shape(self, ngrams: NgramEmbeddingSpec) -> NgramShape:
        """Returns the shape of one of the model's n-gram embeddings, which is the same on every rank."""
        return NgramShape(self.num_residual_streams, self.hidden_size, len(ngrams.multipliers), ngrams.conv_kernel_size)

    def block_selection(self, num_kv_heads: int) -> BlockSelection:
        """Returns the shape of the block indexer on a rank with that many KV heads."""
        indexer = self.block_indexer
        assert indexer
        return BlockSelection(
            heads=indexer.num_heads if indexer.pools_keys else num_kv_heads,
            size=indexer.head_size,
            rotary_dim=self.rotary_dim,
            block_size=indexer.block_size,
            top_blocks=indexer.top_blocks,
            local_keys=indexer.local_keys,
            pools_keys=indexer.pools_keys,
        )

    def num_block_indexer_params(self, layer: LayerSpec, num_kv_heads: int) -> int:
        """Returns the size of the layer's block indexer, if it has one, on a rank with that many KV heads."""
        if not layer.has_block_indexer:
            return 0
        selection = self.block_selection(num_kv_heads)
        return (selection.heads + 1) * selection.size * self.hidden_size

    def num_attention_params(self, num_query_heads: int, num_kv_heads: int) -> int:
        """Returns the size of a layer's attention matrices, for that many heads."""
        mla = self.mla
        if not mla:
            num_gates = num_query_heads if self.block.gated_attention else 0
            return (2 * (num_query_heads + num_kv_heads) + num_gates) * self.head_size * self.hidden_size
        per_head = (mla.q_lora_rank or self.hidden_size) * (mla.qk_nope_head_dim + self.head_size)
        per_head += mla.kv_lora_rank * (mla.qk_nope_head_dim + mla.v_head_dim) + mla.v_head_dim * self.hidden_size
        indexer = mla.q_lora_rank * mla.indexer.num_heads * mla.indexer.head_size if mla.indexer else 0
        return num_query_heads * per_head + indexer + self.hidden_size * (mla.q_lora_rank + self.kv_elements_per_head)

    def num_active_params(self, layer: LayerSpec) -> int:
        """Returns the parameters that one token uses in the layer."""
        spec = self.with_heads_of(layer)
        num_kv_heads = 0 if layer.kv_layers_back else spec.num_kv_heads
        mixers = spec.num_attention_params(spec.num_query_heads, num_kv_heads) if layer.has_attention else 0
        if self.compressed_attention:
            heads = (self.num_query_heads, self.compressed_attention.num_output_groups)
            mixers = self.compressed_attention.num_params(layer.compression, self.hidden_size, *heads)
        mixers += self.num_block_indexer_params(layer, self.num_kv_heads)
        recurrent = self.recurrent
        if layer.has_recurrence and recurrent and recurrent.is_kimi_delta:
            mixers += recurrent.num_kimi_delta_params(self.hidden_size, recurrent.num_heads)
        elif layer.has_recurrence and recurrent:
            mixers += self.hidden_size * (
                2 * recurrent.num_groups * recurrent.key_size + 3 * recurrent.num_heads * recurrent.value_size
            )
        moe = self.moe
        if layer.is_moe and moe:
            routed = self.num_expert_params(moe.routing.top_k * moe.intermediate_size)
            shared = len(moe.names.by_part) * moe.shared_intermediate_size
            return mixers + routed + self.hidden_size * (shared + moe.num_experts + 2 * moe.latent_size)
        if not layer.has_mlp:
            return mixers
        num_matrices = 3 if self.block.mlp.gate else 2
        return mixers + num_matrices * self.hidden_size * (layer.intermediate_size or self.intermediate_size)
