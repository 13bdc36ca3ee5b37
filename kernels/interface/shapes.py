"""The sizes and options of each kind of layer, and the names of optional features. This does not load torch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from shoal.kernels.interface.quantization import QuantKind, quant_kind_id

PAD_MULTIPLE = 16  # LoRA factors and the recurrent layers' sums of squares are padded to multiples of this
MAX_LORA_RANK = 512  # repeated in cpu/csrc/lora.h
MAX_RESIDUAL_STREAMS = 8  # repeated in cpu/csrc/residual/hyper_connections.h
POOLING_OUTPUTS = ("first", "last", "max", "sum", "weighted")  # the parts of `Backend.pool`'s result, in order

# The optional features that a backend lists in `Backend.extras`. Plug-ins and error messages use these strings.
FEATURE_ATTENTION_SINKS = "attention sinks"
FEATURE_EXPERT_BIASES = "experts with biases"
FEATURE_EXPERT_ACTIVATIONS = "experts with another activation"  # or with no gate; see `Backend.new_coded_experts`
FEATURE_COMPRESSED_ATTENTION = "attention over compressed keys"  # see `Backend.compressed_attention_ops`
FEATURE_SQRT_SOFTPLUS = "routing by sqrtsoftplus or by token id"  # see `Routing` and `Backend.weigh_experts`
FEATURE_EXPERT_INPUTS = "experts with another input"  # see `Backend.activation` and `Backend.weigh_inputs`
FEATURE_CHUNKED_ATTENTION = "chunked attention or layers without RoPE"  # see `Heads.chunked` and `Backend.rope_store`
FEATURE_MLA = "latent attention"
FEATURE_INDEXER = "an indexer"
FEATURE_RESIDUAL_STREAMS = "several residual streams"  # see `Backend.hyper_connection_ops`
FEATURE_QK_NORM_ACROSS_HEADS = "query and key norms across heads"
FEATURE_BLOCK_ATTENTION = "block-sparse attention"  # see `Backend.block_attention_ops`
FEATURE_GATED_RESIDUAL = "Qwen 4's layers"  # `gated_residual_ops`, `ngram_ops`, and `RecurrentLayerShape.sigmoid_gate`
FEATURE_RECURRENT_LAYERS = "recurrent layers"
FEATURE_KIMI_DELTA = "Kimi delta attention"
FEATURE_POOLED_INDEXER = "an indexer of key pools"  # with latent attention that has no rotary channels
FEATURE_TRANSFORMERS_BACKEND = "layers that transformers runs"
FEATURE_QUANTIZED_WEIGHTS = "quantized weights"
FEATURE_QUANTIZED_KV = "a quantized KV cache"
FEATURE_QUANTIZED_LATENT_KV = "a quantized latent KV cache"
FEATURE_LONG_CONTEXT = "sparse attention, Blend or ReRoPE"
FEATURE_VALUE_NORM = "a norm of attention's values"
FEATURE_EXPERT_SCALES = "a scale for each expert"
FEATURE_SHARED_KV = "layers that share their KV"
FEATURE_PER_LAYER_INPUTS = "per-layer inputs"
FEATURE_QUERY_SCALES = "queries scaled by position"
FEATURE_LOOKAHEAD = "attention that looks both ways within an image"
FEATURE_ENCODERS = "encoders"  # see `Backend.encodes`
FEATURE_WINDOW_CACHE = "a sliding-window cache"  # see `Backend.sheds`
ALL_FEATURES = frozenset(
    {
        FEATURE_ATTENTION_SINKS,
        FEATURE_EXPERT_BIASES,
        FEATURE_EXPERT_ACTIVATIONS,
        FEATURE_EXPERT_INPUTS,
        FEATURE_COMPRESSED_ATTENTION,
        FEATURE_SQRT_SOFTPLUS,
        FEATURE_CHUNKED_ATTENTION,
        FEATURE_MLA,
        FEATURE_INDEXER,
        FEATURE_RESIDUAL_STREAMS,
        FEATURE_QK_NORM_ACROSS_HEADS,
        FEATURE_BLOCK_ATTENTION,
        FEATURE_GATED_RESIDUAL,
        FEATURE_RECURRENT_LAYERS,
        FEATURE_KIMI_DELTA,
        FEATURE_POOLED_INDEXER,
        FEATURE_TRANSFORMERS_BACKEND,
        FEATURE_QUANTIZED_WEIGHTS,
        FEATURE_QUANTIZED_KV,
        FEATURE_QUANTIZED_LATENT_KV,
        FEATURE_LONG_CONTEXT,
        FEATURE_VALUE_NORM,
        FEATURE_EXPERT_SCALES,
        FEATURE_SHARED_KV,
        FEATURE_PER_LAYER_INPUTS,
        FEATURE_QUERY_SCALES,
        FEATURE_LOOKAHEAD,
        FEATURE_ENCODERS,
        FEATURE_WINDOW_CACHE,
    }
)


class QuantizedLatentRow(NamedTuple):
    """Where the parts of one token lie in a quantized latent cache, in bytes. Its float32 scale is at 0.

    The rotary key is not quantized: it is a small part of the row, and has no norm to limit its outliers.
    """

    rope_start: int  # the rotary key, in the model's dtype
    codes_start: int  # a byte for each channel of the latent
    size: int  # with padding, so that every row can be read in aligned loads of 16 bytes


@dataclass(frozen=True)
class Heads:
    """The shape and options of one attention layer on one rank."""

    queries: int  # query heads
    kv: int  # KV heads
    size: int  # channels in a head
    window: int | None = None  # the sliding window: a query sees this many keys, including its token's
    soft_cap: float | None = None  # a scaled score s becomes cap * tanh(s / cap)
    own_scale: float | None = None  # the scale of the scores, if it is not 1 / sqrt(size)
    causal: bool = True  # if false, a query also sees the later tokens of its sequence
    latent: int = 0  # MLA's latent size, or 0. The one KV head's value is then the first `latent` channels of its key
    sheds: bool = False  # the layer's pages are in the hybrid cache, which frees them as they leave the window
    coded: QuantKind | None = None  # the KV cache's quantization; each key, value or latent has its own scale
    chunked: bool = False  # the window does not slide: a query sees the keys since the last multiple of `window`

    @property
    def group(self) -> int:
        """Returns the number of query heads for each KV head."""
        return self.queries // self.kv

    @property
    def scale(self) -> float:
        """Returns the factor by which q·k is multiplied before the softmax."""
        return self.own_scale or float(self.size**-0.5)

    @property
    def kv_quant_id(self) -> int:
        """Returns the `quant_kind_id` of the KV cache, or 0 if it is not quantized."""
        return quant_kind_id(self.coded) if self.coded else 0

    def quantized_head_bytes(self, page_size: int) -> int:
        """Returns the size of one KV head in a quantized page: float32 scales, then a byte for each number."""
        return 2 * page_size * (4 + self.size)

    def quantized_latent_row(self, itemsize: int) -> QuantizedLatentRow:
        """Returns the layout of a token in a quantized latent cache. `itemsize` is that of the model's dtype."""
        rope_start = 16  # repeated in cpu/csrc/attention/latent.h
        codes_start = rope_start + (self.size - self.latent) * itemsize
        return QuantizedLatentRow(rope_start, codes_start, math.ceil((codes_start + self.latent) / 16) * 16)


class BlockSelection(NamedTuple):
    """How one rank's indexer chooses the blocks of keys that a token attends to.

    The *candidates* are the whole blocks before the token's last `local_keys` keys. It attends to the `top_blocks` best
    of them, and to every key after the last candidate.

    Without `pools_keys` (MiniMax M3), each KV head has an index head and a list of blocks of its own, and a block's
    score is its best q·k. With it (Qwen 4), a block has one key, the mean of its tokens', which is rotated as its first
    token is. Its score is the sum of relu(q·k) over the index heads, and all KV heads share one list.
    """

    heads: int  # index query heads. There is one index key
    size: int  # channels in an index head
    rotary_dim: int  # its leading channels that RoPE rotates
    block_size: int  # in tokens. With `pools_keys` it divides the page size
    top_blocks: int
    local_keys: int
    pools_keys: bool

    @property
    def num_lists(self) -> int:
        """Returns how many lists of blocks a token has."""
        return 1 if self.pools_keys else self.heads

    @property
    def row_size(self) -> int:
        """Returns the numbers that a token adds to the index cache: its key, and for pooling its cosines and sines."""
        return self.size + (math.ceil(self.rotary_dim / PAD_MULTIPLE) * PAD_MULTIPLE if self.pools_keys else 0)

    @property
    def max_keys(self) -> int:
        """Returns the most keys that a token attends to."""
        return (self.top_blocks + 1) * self.block_size + self.local_keys - 1

    def num_candidates(self, position: int) -> int:
        """Returns how many blocks the token at `position` chooses from."""
        return max(position + 1 - self.local_keys, 0) // self.block_size


@dataclass(frozen=True)
class RecurrentLayerShape:
    """The shape and options of one recurrent layer on one rank.

    A token's input holds, in order: the queries and the keys of each group; then the values, the gates and the steps of
    each head; and, for the delta rule, each head's strength (beta). Queries, keys and values go through a causal
    convolution and SiLU.

    Each token decays a head's state S [key, value] by exp(-rate * step), where the step is a softplus. Mamba-2 then
    adds k ⊗ v * step. The delta rule scales q and k to fixed lengths, and adds k ⊗ (v - k·S) * sigmoid(strength). The
    result is q·S + skip * v, times SiLU of the gate.
    """

    heads: int
    groups: int  # the heads of a group share their queries and keys
    key: int  # channels in a query or a key
    value: int  # channels in a value
    taps: int  # the convolution's kernel size
    delta: bool  # true for the gated delta rule, and false for Mamba-2
    together: int  # heads under one RMS norm, or 0 for no norm
    gate_first: bool = False  # the norm measures the result after its gate
    eps: float = 1e-6
    step_limits: tuple[float, float] = (0.0, math.inf)
    first_head: int = 0  # the index of this rank's first head among all ranks' heads
    all_heads: int = 0  # the heads of all ranks; 0 means the same as `heads`
    sigmoid_gate: bool = False  # the result is multiplied by the sigmoid of the gate, in place of its SiLU
    min_log_decay: float = 0.0  # negative for `Backend.kimi_delta_attention`, whose inputs are not those above

    sheds = True  # the states are always in the hybrid cache; compare `Heads.sheds`

    @property
    def intermediate_size(self) -> int:
        return self.heads * self.value

    @property
    def conv_channels(self) -> int:
        """Returns the number of channels that go through the convolution: the queries, keys and values."""
        return 2 * self.groups * self.key + self.intermediate_size

    @property
    def input_size(self) -> int:
        """Returns the number of channels in a token's input."""
        num_scalars = 2 * self.heads if self.delta else self.heads
        return self.conv_channels + self.intermediate_size + num_scalars

    @property
    def state_size(self) -> int:
        """Returns the number of float32 values in a sequence's state, including the convolution's last inputs."""
        return self.intermediate_size * self.key + (self.taps - 1) * self.conv_channels

    @property
    def weight_shapes(self) -> list[tuple[int, ...]]:
        """Returns the shapes of the fields of `RecurrentWeights`, in order."""
        convolution = [(self.taps, self.conv_channels), (self.conv_channels,)]
        per_head = (self.heads,)
        if self.min_log_decay:
            return [*convolution, per_head, (self.heads * self.key,), per_head, (self.value,)]
        return [*convolution, per_head, per_head, per_head, (self.intermediate_size,)]

    @property
    def num_square_sum_columns(self) -> int:
        """Returns the width of `Backend.recur`'s sums of squares: one column for each head of every rank, padded."""
        return math.ceil((self.all_heads or self.heads) / PAD_MULTIPLE) * PAD_MULTIPLE


@dataclass(frozen=True)
class RowCacheShape:
    """A cache that is simply [pages, rows, size] in the model's dtype, and the same on every tensor-parallel rank."""

    rows: int  # in a page
    size: int
    sheds: bool = False  # as `Heads.sheds`


CacheShape = Heads | RecurrentLayerShape | RowCacheShape


class NgramShape(NamedTuple):
    """The shape of an n-gram embedding's convolution, whose taps are `ngram_size` tokens apart, and of its state.

    A state holds the convolution's last `history` inputs, and then the last `ngram_size` - 1 tokens as floats.
    """

    num_streams: int
    hidden_size: int
    ngram_size: int
    taps: int

    @property
    def channels(self) -> int:
        return self.num_streams * self.hidden_size

    @property
    def history(self) -> int:
        """Returns how many tokens back the convolution reaches."""
        return (self.taps - 1) * self.ngram_size

    @property
    def tokens_start(self) -> int:
        """Returns where the tokens begin in a state."""
        return self.history * self.channels

    @property
    def state(self) -> RecurrentLayerShape:
        """Returns what the hybrid cache is asked for: a layer with no keys, whose state is only earlier inputs."""
        num_heads = math.ceil((self.tokens_start + self.ngram_size - 1) / PAD_MULTIPLE)
        return RecurrentLayerShape(num_heads, groups=0, key=0, value=PAD_MULTIPLE, taps=2, delta=False, together=0)


class GatedActivation(NamedTuple):
    """The function g * sigmoid(linear * g + cubic * g³) * (v + shift) of a gate g and a value v; SiLU by default."""

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # g is first clamped to at most this, and v to [-limit, limit]
    shift: float = 0.0


SILU = GatedActivation()


@dataclass(frozen=True)
class Routing:
    """The rule by which a MoE router's logits give a token's experts and their weights."""

    top_k: int
    sigmoid: bool = False  # scores are sigmoids; otherwise they are a softmax over all the experts
    groups: int = 1  # equal runs of neighboring experts; a group's score is the sum of its best two experts' scores
    top_groups: int = 1  # experts are chosen from this many best groups
    normalize: bool = True  # the chosen experts' weights sum to one, before `scale`
    scale: float = 1.0
    best_alone: bool = False  # a group's score is just its best expert's. Only models with latent attention use this
    sqrt_softplus: bool = False  # scores are sqrt(softplus(logit)), in place of sigmoids or a softmax


@dataclass(frozen=True)
class DispatchShape:
    """The largest input that one rank gives to a `TokenDispatcher`."""

    max_num_tokens: int
    hidden_size: int
    top_k: int
    slots_per_rank: int  # expert slot s is on rank s // slots_per_rank
