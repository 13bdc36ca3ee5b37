"""The description that drives the native decoder."""

import math
from dataclasses import dataclass, field
from typing import Any

from shoal.kernels.interface.shapes import (
    FEATURE_ATTENTION_SINKS,
    FEATURE_EXPERT_BIASES,
    FEATURE_INDEXER,
    FEATURE_MLA,
    FEATURE_RECURRENT_LAYERS,
    FEATURE_TRANSFORMERS_BACKEND,
    SILU,
    GatedActivation,
    Routing,
)
from shoal.models.vision.geometry import ImageGeometry

HFConfig = dict[str, Any]


@dataclass(frozen=True)
class LayerSpec:
    sliding_window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    is_moe: bool = False  # it has the mixture in place of an MLP
    has_attention: bool = True
    has_recurrence: bool = False  # beside its attention, if it has that too
    has_mlp: bool = True  # it has an MLP or the mixture


@dataclass(frozen=True)
class MLPNames:
    """A gated MLP's matrices in the checkpoint, within its layer. If `gate` is `up`, that one holds both.
    With no `gate`, its activation is the square of ReLU.

    In an expert's names, {} stands for its number. Without that, each tensor is a stack of all the experts.
    """

    gate: str
    up: str
    down: str

    @classmethod
    def with_prefix(cls, prefix: str, *ends: str) -> "MLPNames":
        return cls(*(f"{prefix}.{end}" for end in ends or ("gate_proj", "up_proj", "down_proj")))


_PLAIN_MLP = MLPNames.with_prefix("mlp")


@dataclass(frozen=True)
class BlockSpec:
    """What all of a decoder's layers have in common. The names are within a layer."""

    input_norm: str = "input_layernorm"
    attention: str = "self_attn"
    gated_attention: bool = False  # each head's queries are followed by the logits of a gate on its result
    fused_qkv: str | None = None  # the one matrix that holds all three, if it is so
    rope_interleaved: bool = False  # RoPE turns a channel with its neighbour, not with the one half-way along
    has_sinks: bool = False
    mlp: MLPNames = _PLAIN_MLP
    activation: GatedActivation = SILU
    mlp_norm: str = "post_attention_layernorm"
    post_norms: tuple[str, str] | None = None  # of what attention adds, and of what the MLP does
    norm_offset: float = 0.0  # added to the weights of every norm


@dataclass(frozen=True)
class TopLevelNames:
    """Of what a decoder has outside its layers."""

    embedding: str = "embed_tokens"
    norm: str = "norm"
    unused_prefixes: tuple[str, ...] = ()  # how the tensors begin that are not run
    prefix_aliases: tuple[
        tuple[str, str], ...
    ] = ()  # beginnings in a checkpoint, each with what transformers makes of it


@dataclass(frozen=True)
class RecurrentSpec:
    """For all the ranks' heads, what `Recurrence` has for one's."""

    module: str
    num_heads: int
    num_groups: int
    key_size: int
    value_size: int
    conv_kernel_size: int
    is_delta_rule: bool = False
    interleaved_by_group: bool = False  # the order of its input matrices' rows
    heads_per_norm: int = 0
    gate_before_norm: bool = False
    time_step_limits: tuple[float, float] = (0.0, math.inf)
    conv_bias: bool = False
    input_bias: bool = False
    output_bias: bool = False
    input_gain: float = 1.0
    gains: tuple[float, ...] = ()  # of queries, keys, values, gates and steps
    output_gain: float = 1.0


@dataclass(frozen=True)
class IndexerSpec:
    num_heads: int
    head_size: int
    top_k: int  # keys that a row attends to


@dataclass(frozen=True)
class MLASpec:
    """DeepSeek's attention, whose keys and values all come from one latent. `DecoderSpec.head_size` is then only
    the channels that RoPE turns, which a key has beside it."""

    kv_lora_rank: int
    q_lora_rank: int  # 0 if queries come straight from the stream
    qk_nope_head_dim: int  # a head's channels that do not turn
    v_head_dim: int
    indexer: IndexerSpec | None = None


@dataclass(frozen=True)
class MoESpec:
    num_experts: int
    intermediate_size: int
    routing: Routing
    router: str
    names: MLPNames
    correction_bias: str | None = None  # the name of its tensor
    shared_intermediate_size: int = 0  # of the expert that every token goes through
    shared_names: MLPNames | None = None
    shared_gate: str | None = None  # a matrix with one output, whose sigmoid scales that expert's result
    # As in gpt-oss: stacks are [experts, inputs, outputs], gates and values alternate, and all have biases.
    interleaved: bool = False
    omits_weight_suffix: bool = False  # the stacks' names do not end in .weight
    transposed: bool = False  # they are [experts, inputs, outputs]


@dataclass(frozen=True)
class ModelScales:
    embedding: float = 1.0
    residual: float = 1.0  # of what each attention and MLP adds
    attention: float | None = None
    logits: float = 1.0
    attention_soft_cap: float | None = None  # as `Heads.soft_cap`
    logits_soft_cap: float | None = None
    before_attention: float = 1.0
    after_attention: float = 1.0
    gate: float = 1.0
    after_mlp: float = 1.0


@dataclass(frozen=True)
class EncoderSpec:
    """BERT's kind: positions are learned, attention looks both ways, and a norm follows each sum. The names are
    within a layer."""

    layers: str
    attention: tuple[str, str, str, str]  # queries, keys, values and output
    attention_norm: str
    up: str
    down: str
    mlp_norm: str
    classifier: tuple[str, str, str]  # a matrix, its activation and another matrix. {} stands for the prefix
    num_token_types: int = 0  # rows in its table of token types
    position_offset: int = 0


@dataclass(frozen=True)
class VisionSpec:
    modules: tuple[tuple[str, str], ...]  # the tower's, each by its name and by its class in transformers
    num_params: int
    image_token_id: int  # that stands for each row of an image
    geometry: ImageGeometry
    num_deepstack_layers: int  # leading layers, after each of which the tower adds to an image's rows again
    mrope_axes: tuple[int, ...]  # if any, whether each of RoPE's pairs turns by time (0), by row or by column


@dataclass(frozen=True)
class PoolerDenseSpec:
    name: str  # of its tensors
    activation: str = "Identity"
    file: str = ""  # that has them, unless the checkpoint does


@dataclass(frozen=True)
class PoolerSpec:
    """How the last layer's rows become one vector."""

    modes: tuple[str, ...]  # under sentence-transformers' names; their results stand side by side
    steps: tuple[PoolerDenseSpec | None, ...] = ()  # None scales it to length one
    output_size: int = 0  # of the vector
    normalize: bool = False  # then, after it has been cut to the dimensions that are asked for
    labels: tuple[str, ...] = ()  # a classifier's, one for each number
    sigmoid: bool = False  # of a single label's score
    is_multi_label: bool = False  # its labels do not exclude each other
    prompts: tuple[tuple[str, str], ...] = ()  # by name; the default's is ""
    lower_case: bool = False
    uses_chat_template: bool = False  # texts go through the chat template


@dataclass(frozen=True)
class DecoderSpec:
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
    recurrent: RecurrentSpec | None = None
    sliding_window_rope: HFConfig | None = None  # for the layers with a window, if they have their own
    num_mtp_layers: int = 0  # that the checkpoint may have after the last, to guess later tokens. They are not run
    vision: VisionSpec | None = None
    encoder: EncoderSpec | None = None
    pooler: PoolerSpec | None = None  # it makes vectors, not tokens
    num_transformers_params: int = 0  # if transformers runs it, the numbers in its checkpoint
    prefix: str = "model."  # of its tensors' names, but for the heads'

    @property
    def needs_whole_prompt(self) -> bool:
        """Whether a prompt must run in one step, with none of it from the cache."""
        return bool(self.encoder or (self.pooler and self.pooler.modes != ("lasttoken",)))

    @property
    def required_extras(self) -> frozenset[str]:
        needs: dict[str, object] = {
            FEATURE_ATTENTION_SINKS: self.block.has_sinks,
            FEATURE_EXPERT_BIASES: self.moe and self.moe.interleaved,
            FEATURE_MLA: self.mla,
        }
        needs |= {
            FEATURE_RECURRENT_LAYERS: self.recurrent,
            FEATURE_TRANSFORMERS_BACKEND: self.num_transformers_params,
            FEATURE_INDEXER: self.mla and self.mla.indexer,
        }
        return frozenset(extra for extra, needed in needs.items() if needed)

    @property
    def hybrid_cache_window(self) -> int:
        """The widest window that a sequence can outgrow, or 0. No model has both such layers and recurrent ones."""
        windows = [
            layer.sliding_window
            for layer in self.layers
            if layer.sliding_window and layer.sliding_window < self.context_limits()[1]
        ]
        return max(windows, default=0)

    def uses_window_cache(self, layer: LayerSpec) -> bool:
        return 0 < (layer.sliding_window or 0) <= self.hybrid_cache_window

    @property
    def ropes(self) -> list[HFConfig]:
        return [self.rope, self.sliding_window_rope] if self.sliding_window_rope else [self.rope]

    @property
    def rotary_dim(self) -> int:
        """The leading channels of a head that RoPE turns."""
        return int(self.head_size * self.rope.get("partial_rotary_factor", 1))

    @property
    def unused_prefixes(self) -> tuple[str, ...]:
        """How the names of tensors begin that a checkpoint need not have."""
        drafting = (f"{self.layer_name(len(self.layers) + nth)}." for nth in range(self.num_mtp_layers))
        return *drafting, *self.names.unused_prefixes

    @property
    def embedding_name(self) -> str:
        """The name of its tensor."""
        return f"{self.prefix}{'embeddings.word_embeddings' if self.encoder else self.names.embedding}.weight"

    def layer_name(self, index: int) -> str:
        return f"{self.prefix}{self.encoder.layers if self.encoder else 'layers'}.{index}"

    @property
    def moe_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.is_moe]

    def context_limits(self) -> tuple[int, int]:
        """The default context, and the longest that the RoPE scaling allows."""
        kind, factor = self.rope["rope_type"], self.rope.get("factor") or 1
        if kind == "yarn":
            longest = max(self.max_positions, int(self.rope["original_max_position_embeddings"] * factor))
            return longest, longest
        usual = min(self.max_positions, self.rope.get("default_context", self.max_positions))
        return usual, int(self.max_positions * (factor if kind in ("linear", "dynamic") else 1))

    @property
    def kv_elements_per_head(self) -> int:
        """The numbers that a token leaves in a layer."""
        if not (latent := self.mla):
            return 2 * self.head_size
        return latent.kv_lora_rank + self.head_size + (latent.indexer.head_size if latent.indexer else 0)

    def num_attention_params(self, queries: int, kv: int) -> int:
        """Of a layer, for that many heads."""
        if not (latent := self.mla):
            return (2 * (queries + kv) + self.block.gated_attention * queries) * self.head_size * self.hidden_size
        each = (latent.q_lora_rank or self.hidden_size) * (latent.qk_nope_head_dim + self.head_size)
        each += (
            latent.kv_lora_rank * (latent.qk_nope_head_dim + latent.v_head_dim) + latent.v_head_dim * self.hidden_size
        )
        indexer = latent.q_lora_rank * latent.indexer.num_heads * latent.indexer.head_size if latent.indexer else 0
        return queries * each + indexer + self.hidden_size * (latent.q_lora_rank + self.kv_elements_per_head)

    def num_active_params(self, layer: LayerSpec) -> int:
        """Those that one token meets in the layer."""
        attention = self.num_attention_params(self.num_query_heads, self.num_kv_heads) * layer.has_attention
        if layer.has_recurrence and (own := self.recurrent):
            attention += self.hidden_size * (2 * own.num_groups * own.key_size + 3 * own.num_heads * own.value_size)
        if layer.is_moe and (mixture := self.moe):
            inner = mixture.routing.top_k * mixture.intermediate_size + mixture.shared_intermediate_size
            return attention + self.hidden_size * (3 * inner + mixture.num_experts)
        return attention + (3 if self.block.mlp.gate else 2) * self.hidden_size * self.intermediate_size * layer.has_mlp
