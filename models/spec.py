"""The description that drives the native decoder."""

import math
from dataclasses import dataclass, field
from typing import Any

from shoal.kernels.shapes import BIASED_EXPERTS, HOSTING, INDEXER, LATENT, RECURRENCE, SILU, SINKS, Gate, Routing
from shoal.models.vision.geometry import Geometry

Config = dict[str, Any]


@dataclass(frozen=True)
class LayerSpec:
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sparse: bool = False  # it has the mixture in place of an MLP
    attends: bool = True
    recurs: bool = False  # beside its attention, if it has that too
    feeds: bool = True  # it has an MLP or the mixture


@dataclass(frozen=True)
class MlpNames:
    """A gated MLP's matrices in the checkpoint, within its layer. If `gate` is `up`, that one holds both.
    With no `gate`, its activation is the square of ReLU.

    In an expert's names, {} stands for its number. Without that, each tensor is a stack of all the experts.
    """

    gate: str
    up: str
    down: str

    @classmethod
    def under(cls, prefix: str, *ends: str) -> "MlpNames":
        return cls(*(f"{prefix}.{end}" for end in ends or ("gate_proj", "up_proj", "down_proj")))


_PLAIN_MLP = MlpNames.under("mlp")


@dataclass(frozen=True)
class BlockSpec:
    """What all of a decoder's layers have in common. The names are within a layer."""

    input_norm: str = "input_layernorm"
    attention: str = "self_attn"
    gated_attention: bool = False  # each head's queries are followed by the logits of a gate on its result
    qkv: str | None = None  # the one matrix that holds all three, if it is so
    interleaved: bool = False  # RoPE turns a channel with its neighbour, not with the one half-way along
    sinks: bool = False
    mlp: MlpNames = _PLAIN_MLP
    gate: Gate = SILU
    mlp_norm: str = "post_attention_layernorm"
    after_norms: tuple[str, str] | None = None  # of what attention adds, and of what the MLP does
    norm_offset: float = 0.0  # added to the weights of every norm


@dataclass(frozen=True)
class EndNames:
    """Of what a decoder has outside its layers."""

    embedding: str = "embed_tokens"
    norm: str = "norm"
    spare: tuple[str, ...] = ()  # how the tensors begin that are not run
    in_memory: tuple[tuple[str, str], ...] = ()  # beginnings in a checkpoint, each with what transformers makes of it


@dataclass(frozen=True)
class RecurrentSpec:
    """For all the ranks' heads, what `Recurrence` has for one's."""

    module: str
    heads: int
    groups: int
    key: int
    value: int
    taps: int
    delta: bool = False
    by_group: bool = False  # the order of its input matrices' rows
    together: int = 0
    gate_first: bool = False
    step_limits: tuple[float, float] = (0.0, math.inf)
    tap_bias: bool = False
    input_bias: bool = False
    output_bias: bool = False
    input_gain: float = 1.0
    gains: tuple[float, ...] = ()  # of queries, keys, values, gates and steps
    output_gain: float = 1.0


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    size: int
    top: int  # keys that a row attends to


@dataclass(frozen=True)
class LatentSpec:
    """DeepSeek's attention, whose keys and values all come from one latent. `DecoderSpec.head_size` is then only
    the channels that RoPE turns, which a key has beside it."""

    rank: int
    query_rank: int  # 0 if queries come straight from the stream
    plain: int  # a head's channels that do not turn
    value: int
    indexer: IndexerSpec | None = None


@dataclass(frozen=True)
class MixtureSpec:
    experts: int
    inner: int
    routing: Routing
    router: str
    names: MlpNames
    choice_bias: str | None = None  # the name of its tensor
    shared_inner: int = 0  # of the expert that every token goes through
    shared_names: MlpNames | None = None
    shared_gate: str | None = None  # a matrix with one output, whose sigmoid scales that expert's result
    # As in gpt-oss: stacks are [experts, inputs, outputs], gates and values alternate, and all have biases.
    woven: bool = False
    bare: bool = False  # the stacks' names do not end in .weight
    transposed: bool = False  # they are [experts, inputs, outputs]


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    residual: float = 1.0  # of what each attention and MLP adds
    attention: float | None = None
    logits: float = 1.0
    attention_cap: float | None = None  # as `Heads.soft_cap`
    logits_cap: float | None = None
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
    segments: int = 0  # rows in its table of token types
    first_position: int = 0


@dataclass(frozen=True)
class VisionSpec:
    modules: tuple[tuple[str, str], ...]  # the tower's, each by its name and by its class in transformers
    weights: int
    token: int  # that stands for each row of an image
    geometry: Geometry
    deep: int  # leading layers, after each of which the tower adds to an image's rows again
    axes: tuple[int, ...]  # if any, whether each of RoPE's pairs turns by time (0), by row or by column


@dataclass(frozen=True)
class Dense:
    name: str  # of its tensors
    activation: str = "Identity"
    file: str = ""  # that has them, unless the checkpoint does


@dataclass(frozen=True)
class PoolerSpec:
    """How the last layer's rows become one vector."""

    modes: tuple[str, ...]  # under sentence-transformers' names; their results stand side by side
    steps: tuple[Dense | None, ...] = ()  # None scales it to length one
    size: int = 0  # of the vector
    normalize: bool = False  # then, after it has been cut to the dimensions that are asked for
    labels: tuple[str, ...] = ()  # a classifier's, one for each number
    sigmoid: bool = False  # of a single label's score
    independent: bool = False  # its labels do not exclude each other
    prompts: tuple[tuple[str, str], ...] = ()  # by name; the default's is ""
    lower_case: bool = False
    templated: bool = False  # texts go through the chat template


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    width: int
    mlp_width: int
    query_heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    tied: bool
    dtype: str
    rope: Config  # under transformers' names; a decoder's has rope_type, rope_theta and partial_rotary_factor
    max_positions: int
    layers: tuple[LayerSpec, ...]
    mixture: MixtureSpec | None
    scales: Scales
    block: BlockSpec = field(default_factory=BlockSpec)
    names: EndNames = field(default_factory=EndNames)
    latent: LatentSpec | None = None
    recurrent: RecurrentSpec | None = None
    window_rope: Config | None = None  # for the layers with a window, if they have their own
    draft_layers: int = 0  # that the checkpoint may have after the last, to guess later tokens. They are not run
    vision: VisionSpec | None = None
    encoder: EncoderSpec | None = None
    pooler: PoolerSpec | None = None  # it makes vectors, not tokens
    hosted: int = 0  # if transformers runs it, the numbers in its checkpoint
    prefix: str = "model."  # of its tensors' names, but for the heads'

    @property
    def whole(self) -> bool:
        """Whether a prompt must run in one step, with none of it from the cache."""
        return bool(self.encoder or (self.pooler and self.pooler.modes != ("lasttoken",)))

    @property
    def extras(self) -> frozenset[str]:
        needs: dict[str, object] = {
            SINKS: self.block.sinks,
            BIASED_EXPERTS: self.mixture and self.mixture.woven,
            LATENT: self.latent,
        }
        needs |= {RECURRENCE: self.recurrent, HOSTING: self.hosted, INDEXER: self.latent and self.latent.indexer}
        return frozenset(extra for extra, needed in needs.items() if needed)

    @property
    def shed_window(self) -> int:
        """The widest window that a sequence can outgrow, or 0. No model has both such layers and recurrent ones."""
        windows = [layer.window for layer in self.layers if layer.window and layer.window < self.contexts()[1]]
        return max(windows, default=0)

    def sheds(self, layer: LayerSpec) -> bool:
        return 0 < (layer.window or 0) <= self.shed_window

    @property
    def ropes(self) -> list[Config]:
        return [self.rope, self.window_rope] if self.window_rope else [self.rope]

    @property
    def turning(self) -> int:
        """The leading channels of a head that RoPE turns."""
        return int(self.head_size * self.rope.get("partial_rotary_factor", 1))

    @property
    def spare(self) -> tuple[str, ...]:
        """How the names of tensors begin that a checkpoint need not have."""
        drafting = (f"{self.layer_name(len(self.layers) + nth)}." for nth in range(self.draft_layers))
        return *drafting, *self.names.spare

    @property
    def embedding(self) -> str:
        """The name of its tensor."""
        return f"{self.prefix}{'embeddings.word_embeddings' if self.encoder else self.names.embedding}.weight"

    def layer_name(self, index: int) -> str:
        return f"{self.prefix}{self.encoder.layers if self.encoder else 'layers'}.{index}"

    @property
    def sparse_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.sparse]

    def contexts(self) -> tuple[int, int]:
        """The default context, and the longest that the RoPE scaling allows."""
        kind, factor = self.rope["rope_type"], self.rope.get("factor") or 1
        if kind == "yarn":
            longest = max(self.max_positions, int(self.rope["original_max_position_embeddings"] * factor))
            return longest, longest
        usual = min(self.max_positions, self.rope.get("default_context", self.max_positions))
        return usual, int(self.max_positions * (factor if kind in ("linear", "dynamic") else 1))

    @property
    def kv_per_head(self) -> int:
        """The numbers that a token leaves in a layer."""
        if not (latent := self.latent):
            return 2 * self.head_size
        return latent.rank + self.head_size + (latent.indexer.size if latent.indexer else 0)

    def attention_weights(self, queries: int, kv: int) -> int:
        """Of a layer, for that many heads."""
        if not (latent := self.latent):
            return (2 * (queries + kv) + self.block.gated_attention * queries) * self.head_size * self.width
        each = (latent.query_rank or self.width) * (latent.plain + self.head_size)
        each += latent.rank * (latent.plain + latent.value) + latent.value * self.width
        indexer = latent.query_rank * latent.indexer.heads * latent.indexer.size if latent.indexer else 0
        return queries * each + indexer + self.width * (latent.query_rank + self.kv_per_head)

    def active_weights(self, layer: LayerSpec) -> int:
        """Those that one token meets in the layer."""
        attention = self.attention_weights(self.query_heads, self.kv_heads) * layer.attends
        if layer.recurs and (own := self.recurrent):
            attention += self.width * (2 * own.groups * own.key + 3 * own.heads * own.value)
        if layer.sparse and (mixture := self.mixture):
            inner = mixture.routing.top_k * mixture.inner + mixture.shared_inner
            return attention + self.width * (3 * inner + mixture.experts)
        return attention + (3 if self.block.mlp.gate else 2) * self.width * self.mlp_width * layer.feeds
