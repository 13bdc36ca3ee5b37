"""`DecoderSpec` and its parts: a description of an architecture, from which the native decoder is built.

These values are hashed into KV keys. A new field that decides a bit must be added to `key_format.py` too.
"""

import math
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
    Routing,
)
from shoal.models.compression_spec import CompressedAttentionSpec, KeyCompression
from shoal.models.vision.geometry import ImageGeometry

HFConfig = dict[str, Any]


@dataclass(frozen=True)
class NgramEmbeddingSpec:
    """One of Qwen 4's n-gram embeddings. `NgramTable` explains its hash."""

    multipliers: tuple[int, ...]  # one for each token of the longest n-gram
    head_rows: tuple[int, ...]  # each head's rows of the table, which are a prime number
    num_rows: int  # of the whole table, with padding
    head_size: int
    conv_kernel_size: int
    eos_token_id: int

    @property
    def embedding_size(self) -> int:
        """Returns the channels of all the heads together."""
        return len(self.head_rows) * self.head_size


@dataclass(frozen=True)
class QueryScaleSpec:
    """A scale on a token's queries: 1 + beta * log(1 + (position + offset) // period)."""

    beta: float
    period: int
    offset: int = 0


@dataclass(frozen=True)
class LayerSpec:
    """What may differ from one layer of a model to the next."""

    sliding_window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    is_moe: bool = False  # it has experts in place of a dense MLP
    has_attention: bool = True
    has_recurrence: bool = False  # beside attention, if it has that too
    has_mlp: bool = True  # it has a dense MLP or experts
    qk_norm_across_heads: bool = False  # one norm spans all its query heads, and another all its key heads
    reuses_chosen_keys: bool = False  # it has no indexer, and attends to the keys that the last indexer chose
    has_block_indexer: bool = False  # it attends only to the blocks that `DecoderSpec.block_indexer` chooses
    ngram_embedding: NgramEmbeddingSpec | None = None  # is added to the residual streams as they enter the layer
    is_chunked: bool = False  # its `sliding_window` is the size of a chunk, as `Heads.chunked` describes
    omits_rope: bool = False  # though the model's other layers have it
    weightless_qk_norm: bool = False  # each query head and key head has an RMS norm with no weights
    keys_as_values: bool = False  # it has no value matrix: the values are the keys before their norm and RoPE
    compression: KeyCompression | None = None  # in a model with a `CompressedAttentionSpec`
    routes_by_token: bool = False  # a table of token ids chooses its experts
    kv_layers_back: int = 0  # if not 0, it has no keys or values, and attends to those of the layer this far before it
    intermediate_size: int = 0  # of its dense MLP, if that is not the model's
    query_scale: QueryScaleSpec | None = None  # not together with `qk_norm`, which would undo it


@dataclass(frozen=True)
class KVHeadsSpec:
    """The KV heads of layers whose heads differ from the model's other layers'. Their query heads are as wide."""

    num_heads: int
    head_size: int


@dataclass(frozen=True)
class PerLayerInputSpec:
    """The per-layer embeddings of Gemma 4 E2B and E4B."""

    size: int  # channels in one layer's input
    image_token_row: int | None  # the row of their table for each token of an image


@dataclass(frozen=True)
class MLPNames:
    """The checkpoint's names for an MLP's matrices, within its layer.

    If `gate` equals `up`, that one matrix holds both. With no `gate`, the activation is the square of ReLU. In an
    expert's names, {} stands for its number. Without that, each tensor is a stack of all the experts.
    """

    gate: str
    up: str
    down: str

    @classmethod
    def with_prefix(cls, prefix: str, *suffixes: str) -> "MLPNames":
        """Returns the names under one module. The gate, up and down `suffixes` default to Llama's."""
        return cls(*(f"{prefix}.{suffix}" for suffix in suffixes or ("gate_proj", "up_proj", "down_proj")))

    @property
    def by_part(self) -> dict[str, str]:
        """Returns the names under "gate", if there is one, "up" and "down"."""
        return {part: name for part, name in {"gate": self.gate, "up": self.up, "down": self.down}.items() if name}


_PLAIN_MLP = MLPNames.with_prefix("mlp")


@dataclass(frozen=True)
class BlockSpec:
    """The structure and the tensor names that all of a decoder's layers share. The names are within a layer."""

    input_norm: str = "input_layernorm"
    attention: str = "self_attn"
    gated_attention: bool = False  # each head's queries are followed by the logits of a gate on its result
    fused_qkv: str | None = None  # the name of the one matrix that holds queries, keys and values, if any
    rope_interleaved: bool = False  # RoPE pairs a channel with its neighbour, not with the one half-way along
    has_sinks: bool = False  # each head has a learned attention-sink logit
    mlp: MLPNames = _PLAIN_MLP
    activation: GatedActivation = SILU
    mlp_norm: str = "post_attention_layernorm"
    post_norms: tuple[str, str] | None = None  # the norms of attention's result and of the MLP's
    norm_offset: float = 0.0  # added to the weights of every norm
    value_norm: bool = False  # where there are query and key norms, each value head has an RMS norm without weights
    layer_scalar: str | None = None  # the name of a number that multiplies the residual stream after each layer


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
class RecurrentSpec:
    """A whole recurrent layer: Mamba-2 or the gated delta rule. `RecurrentLayerShape` describes one rank's part."""

    module: str  # its name within a layer
    num_heads: int
    num_groups: int  # of heads that share their queries and keys
    key_size: int
    value_size: int
    conv_kernel_size: int
    is_delta_rule: bool = False
    interleaved_by_group: bool = False  # whether its input matrices' rows go group by group
    heads_per_norm: int = 0  # 0 if its output is not normalized
    gate_before_norm: bool = False
    time_step_limits: tuple[float, float] = (0.0, math.inf)
    conv_bias: bool = False
    input_bias: bool = False
    output_bias: bool = False
    input_gain: float = 1.0
    gains: tuple[float, ...] = ()  # multipliers of the queries, keys, values, gates and time steps
    output_gain: float = 1.0
    has_sigmoid_gate: bool = False  # in place of SiLU
    min_log_decay: float = 0.0  # negative for Kimi delta attention, which decays each key channel by at most this

    def num_kimi_delta_params(self, hidden_size: int, num_heads: int) -> int:
        """Returns the size of the matrices of Kimi delta attention, for that many heads."""
        channels = num_heads * self.key_size
        return hidden_size * (4 * channels + num_heads) + 2 * self.key_size * (hidden_size + channels)


@dataclass(frozen=True)
class IndexerSpec:
    """DeepSeek-V3.2's indexer, which chooses the keys that each token attends to."""

    num_heads: int
    head_size: int
    top_k: int  # how many keys it chooses
    rope_interleaved: bool = False  # as in `BlockSpec`, for its own queries and keys
    pool_size: int = 0  # if set, it chooses whole pools of this many consecutive keys, and has no RoPE

    @property
    def cached_size(self) -> int:
        """Returns the numbers that it caches for a token: its key, and with pools also its gates."""
        return 2 * self.head_size if self.pool_size else self.head_size


@dataclass(frozen=True)
class BlockIndexerSpec:
    """The indexer of block-sparse attention. `BlockSelection` explains the numbers. Names are within a layer."""

    num_heads: int
    head_size: int
    block_size: int
    top_blocks: int
    local_keys: int
    pools_keys: bool
    query: str
    key: str  # if it equals `query`, that one matrix holds the queries and then the key
    query_norm: str
    key_norm: str


@dataclass(frozen=True)
class MLASpec:
    """DeepSeek's multi-head latent attention, whose keys and values all come from one latent vector.

    `DecoderSpec.head_size` is then only the rotary channels, which a key has beside the latent.
    """

    kv_lora_rank: int
    q_lora_rank: int  # 0 if queries come straight from the stream
    qk_nope_head_dim: int  # a head's channels without RoPE
    v_head_dim: int
    indexer: IndexerSpec | None = None
    uses_model_norm_eps: bool = False  # in the latents' norms, which otherwise have 1e-6 whatever the config says


@dataclass(frozen=True)
class MoESpec:
    """A model's mixture-of-experts layers. The names are within a layer."""

    num_experts: int
    intermediate_size: int
    routing: Routing
    router: str  # the name of its matrix
    names: MLPNames
    correction_bias: str | None = None  # the name of a bias that affects only which experts are chosen
    shared_intermediate_size: int = 0  # of the expert that every token goes through
    shared_names: MLPNames | None = None
    shared_gate: str | None = None  # a matrix with one output, whose sigmoid scales that expert's result
    # As in gpt-oss: stacks are [experts, inputs, outputs], gates and values alternate, and all have biases.
    interleaved: bool = False
    omits_weight_suffix: bool = False  # the stacks' names do not end in .weight
    transposed: bool = False  # the stacks are [experts, inputs, outputs]
    latent_size: int = 0  # in a latent MoE, the routed experts' inputs and results have this size
    latent_names: MLPNames | None = None  # `down` projects a token to the latent, and `up` the experts' sum back
    transposed_in_memory: bool = False  # transformers holds stacks [experts, inputs, outputs], and so adapters do
    weighs_inputs: bool = False  # the routing weight scales an expert's input, not its result
    has_branch_norms: bool = False  # the layer is a `BranchedMoELayer`, as in Gemma 4


@dataclass(frozen=True)
class HyperConnectionSpec:
    """Several residual streams, joined to each sublayer by manifold-constrained hyper-connections."""

    num_streams: int
    sinkhorn_iters: int
    eps: float
    has_learned_head: bool  # the final norm reads a gated sum of the streams; otherwise it reads their mean

    @property
    def num_logits(self) -> int:
        """Returns the outputs of a sublayer's projection: gates to read and to write, and a matrix to mix with."""
        return (2 + self.num_streams) * self.num_streams

    def num_layer_params(self, hidden_size: int) -> int:
        """Returns the size of one layer's two connections."""
        return 2 * self.num_logits * self.num_streams * hidden_size


@dataclass(frozen=True)
class GatedResidualSpec:
    """Several residual streams, joined to each sublayer by Qwen 4's gated residual."""

    num_streams: int
    rank: int  # of the gates through which a sublayer reads

    def num_layer_params(self, hidden_size: int) -> int:
        """Returns the size of one layer's two connections."""
        return 2 * (2 * self.rank + self.num_streams) * self.num_streams * hidden_size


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
class EncoderSpec:
    """An encoder like BERT: positions are learned, attention is bidirectional, and a norm follows each sum.

    The tensor names are within a layer.
    """

    layers: str
    attention: tuple[str, str, str, str]  # queries, keys, values and output
    attention_norm: str
    up: str
    down: str
    mlp_norm: str
    classifier: tuple[str, str, str]  # a matrix, its activation and another matrix. {} stands for the prefix
    num_token_types: int = 0  # rows in its table of token types
    position_offset: int = 0  # the row of position 0 in its table of positions


@dataclass(frozen=True)
class BidirectionalImageSpec:
    """Attention in which each of an image's tokens also sees the later ones. One step must hold all of them."""

    max_tokens: int  # of one image
    only_in_windows: bool  # the layers without a sliding window stay causal


@dataclass(frozen=True)
class FusedRows:
    """A tensor of transformers' model that a checkpoint holds as some of the rows of a larger one."""

    name: str  # in transformers' model
    fused_name: str  # in the checkpoint
    span: range
    permutation: tuple[int, ...] = ()  # if set, transformers has each run of that many rows in this order

    def indices(self) -> list[int]:
        """Returns where each of transformers' rows is in the checkpoint's tensor."""
        order = self.permutation or (0,)
        return [start + offset for start in self.span[:: len(order)] for offset in order]


@dataclass(frozen=True)
class VisionSpec:
    """A model's vision tower, and how its features enter the decoder."""

    modules: tuple[tuple[str, str], ...]  # each module's name in the checkpoint, and its class in transformers
    num_params: int
    image_token_id: int  # the placeholder token that an image's features replace
    geometry: ImageGeometry
    num_deepstack_layers: int  # leading layers after each of which more image features are added
    mrope_axes: tuple[int, ...]  # under M-RoPE, each pair's axis: time (0), row (1) or column (2)
    mark_token_ids: tuple[int, ...] = ()  # the tokens that are {1}, {2} and so on in the geometry's placeholders
    template_token_id: int | None = None  # what a chat template writes for an image, if that is not its image token
    bidirectional: BidirectionalImageSpec | None = None
    fused_rows: tuple[FusedRows, ...] = ()  # the tower's tensors that the checkpoint does not hold by themselves


@dataclass(frozen=True)
class PoolerDenseSpec:
    """One dense layer of a pooler."""

    name: str  # the prefix of its tensors' names
    activation: str = "Identity"
    file: str = ""  # the file that has its tensors, or "" for the checkpoint


@dataclass(frozen=True)
class LogitScoreSpec:
    """A reranker on a decoder, whose score is one token's logit, less another's if there is a second."""

    head: str  # the name of the LM head's tensor
    token_ids: tuple[int, ...]  # such as those of "yes" and "no"
    scale: float  # of the logits
    soft_cap: float | None


@dataclass(frozen=True)
class PoolerSpec:
    """How a sequence's final hidden states become one vector."""

    modes: tuple[str, ...]  # under sentence-transformers' names; their results are concatenated
    steps: tuple[PoolerDenseSpec | None, ...] = ()  # dense layers; None normalizes to length one
    output_size: int = 0  # of the vector
    normalize: bool = False  # whether to normalize last, after truncating to the requested dimensions
    labels: tuple[str, ...] = ()  # a classifier's name for each output
    sigmoid: bool = False  # whether a single label's score goes through a sigmoid
    is_multi_label: bool = False  # its labels do not exclude each other
    prompts: tuple[tuple[str, str], ...] = ()  # by name; the default's is ""
    lower_case: bool = False
    uses_chat_template: bool = False  # texts go through the chat template
    adds_generation_prompt: bool = False  # and the template then begins the assistant's turn
    logit_score: LogitScoreSpec | None = None  # in place of `steps`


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
            FEATURE_EXPERT_BIASES: self.moe and self.moe.interleaved,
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
            FEATURE_KIMI_DELTA: self.recurrent and self.recurrent.min_log_decay,
            FEATURE_POOLED_INDEXER: self.mla and self.mla.indexer and self.mla.indexer.pool_size,
            FEATURE_RESIDUAL_STREAMS: self.residual_streams,
            FEATURE_TRANSFORMERS_BACKEND: self.num_transformers_params,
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
        if layer.has_recurrence and recurrent and recurrent.min_log_decay:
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
