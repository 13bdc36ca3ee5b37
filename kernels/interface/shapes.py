"""What operations are told of a layer, beside its tensors. Importing it does not load torch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from shoal.kernels.interface.quantization import QUANT_KINDS, QuantKind

PAD_MULTIPLE = 16  # an adapter's factors are padded to multiples of this
MAX_LORA_RANK = 512  # of those; also in cpu/csrc/updates.h
POOLING_OUTPUTS = ("first", "last", "max", "sum", "weighted")  # what `Backend.pool` gives, in order

# What a model may need, and a device lack.
FEATURE_ATTENTION_SINKS, FEATURE_EXPERT_BIASES, FEATURE_MLA = (
    "attention sinks",
    "experts with biases",
    "latent attention",
)
FEATURE_INDEXER, FEATURE_RECURRENT_LAYERS, FEATURE_TRANSFORMERS_BACKEND = (
    "an indexer",
    "recurrent layers",
    "layers that transformers runs",
)
FEATURE_QUANTIZED_WEIGHTS, FEATURE_QUANTIZED_KV = "quantized weights", "a quantized KV cache"
FEATURE_LONG_CONTEXT = "sparse attention, Blend or ReRoPE"
ALL_FEATURES = frozenset(
    {
        FEATURE_ATTENTION_SINKS,
        FEATURE_EXPERT_BIASES,
        FEATURE_MLA,
        FEATURE_INDEXER,
        FEATURE_RECURRENT_LAYERS,
        FEATURE_TRANSFORMERS_BACKEND,
        FEATURE_QUANTIZED_WEIGHTS,
        FEATURE_QUANTIZED_KV,
        FEATURE_LONG_CONTEXT,
    }
)


@dataclass(frozen=True)
class Heads:
    """The shape of one attention layer."""

    queries: int
    kv: int
    size: int
    window: int | None = None  # a query sees this many keys, its own included
    soft_cap: float | None = None  # a scaled score s becomes cap * tanh(s / cap)
    own_scale: float | None = None  # for the scores, in place of the usual one
    causal: bool = True  # or else a query sees its sequence's later rows too
    latent: int = 0  # if so, there is one KV head, whose value is this many leading channels of its key
    sheds: bool = False  # its pages are in the annex, and go as they leave the window
    coded: QuantKind | None = None  # each key and value is bytes of that kind, with a scale of its own

    @property
    def group(self) -> int:
        return self.queries // self.kv

    @property
    def scale(self) -> float:
        return self.own_scale or float(self.size**-0.5)

    @property
    def kv_quant_id(self) -> int:
        """As `Coding.number`, or 0."""
        return QUANT_KINDS.index(self.coded) + 1 if self.coded else 0

    def quantized_head_bytes(self, page_size: int) -> int:
        """Of one KV head in a page. Its scales come first."""
        return 2 * page_size * (4 + self.size)


@dataclass(frozen=True)
class RecurrentLayerShape:
    """The shape of one recurrent layer. Its input has queries and keys for each group; then for each head values,
    gates, steps and, in the delta rule, strengths. The first three go through a causal convolution and SiLU.

    Each row shrinks a head's state S [key, value] by exp(-rate * step), where the step is a softplus. Mamba-2 then adds
    k ⊗ v * step. The delta rule scales q and k to fixed lengths, and adds k ⊗ (v - k·S) * sigmoid(strength). The result
    is q·S + skip * v, times SiLU of the gate.
    """

    heads: int
    groups: int
    key: int
    value: int
    taps: int
    delta: bool
    together: int  # heads under one RMS norm, or 0 for no norm
    gate_first: bool = False  # the norm measures the result after its gate
    eps: float = 1e-6
    step_limits: tuple[float, float] = (0.0, math.inf)
    first_head: int = 0  # among those of all the ranks
    all_heads: int = 0

    sheds = True  # as `Heads.sheds`

    @property
    def intermediate_size(self) -> int:
        return self.heads * self.value

    @property
    def conv_channels(self) -> int:
        """Of the convolution."""
        return 2 * self.groups * self.key + self.intermediate_size

    @property
    def input_size(self) -> int:
        """Of the input."""
        return self.conv_channels + self.intermediate_size + self.heads * (1 + self.delta)

    @property
    def state_size(self) -> int:
        """That a sequence leaves in the layer, all float32."""
        return self.intermediate_size * self.key + (self.taps - 1) * self.conv_channels

    @property
    def weight_shapes(self) -> list[tuple[int, ...]]:
        """In the order of `Coefficients`."""
        return [(self.taps, self.conv_channels), (self.conv_channels,), *[(self.heads,)] * 3, (self.intermediate_size,)]

    @property
    def num_square_sum_columns(self) -> int:
        return math.ceil((self.all_heads or self.heads) / PAD_MULTIPLE) * PAD_MULTIPLE


class GatedActivation(NamedTuple):
    """g * sigmoid(linear * g + cubic * g³) * (v + shift), of a gate g and its value v. The default is SiLU."""

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # g is first held below this, and v between it and its negative
    shift: float = 0.0


SILU = GatedActivation()


@dataclass(frozen=True)
class Routing:
    """How a token's experts and their weights follow from the router's logits."""

    top_k: int
    sigmoid: bool = False  # else a softmax over all the experts
    groups: int = 1  # runs of neighbouring experts, each worth the sum of its best two
    top_groups: int = 1  # only this many groups are chosen from
    normalize: bool = True  # the chosen experts' weights sum to one, before `scale`
    scale: float = 1.0
    best_alone: bool = False  # a group is worth just its best. Only models with latent attention have this


@dataclass(frozen=True)
class DispatchShape:
    """The most that one rank hands to a dispatcher."""

    max_num_tokens: int
    hidden_size: int
    top_k: int
    slots_per_rank: int  # on each rank; slot s is on rank s // slots
