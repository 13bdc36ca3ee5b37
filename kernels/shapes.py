"""What operations are told of a layer, beside its tensors. Importing it does not load torch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from shoal.kernels.coding import KINDS, Kind

GRAIN = 16  # an adapter's factors are padded to multiples of this
MAX_RANK = 512  # of those; also in cpu/csrc/updates.h
POOLED = ("first", "last", "max", "sum", "weighted")  # what `Backend.pool` gives, in order

# What a model may need, and a device lack.
SINKS, BIASED_EXPERTS, LATENT = "attention sinks", "experts with biases", "latent attention"
INDEXER, RECURRENCE, HOSTING = "an indexer", "recurrent layers", "layers that transformers runs"
CODED_WEIGHTS, CODED_CACHE = "quantized weights", "a quantized KV cache"
LONG_CONTEXT = "sparse attention, Blend or ReRoPE"
EXTRAS = frozenset(
    {SINKS, BIASED_EXPERTS, LATENT, INDEXER, RECURRENCE, HOSTING, CODED_WEIGHTS, CODED_CACHE, LONG_CONTEXT}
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
    coded: Kind | None = None  # each key and value is bytes of that kind, with a scale of its own

    @property
    def group(self) -> int:
        return self.queries // self.kv

    @property
    def scale(self) -> float:
        return self.own_scale or float(self.size**-0.5)

    @property
    def coded_number(self) -> int:
        """As `Coding.number`, or 0."""
        return KINDS.index(self.coded) + 1 if self.coded else 0

    def coded_bytes(self, page_size: int) -> int:
        """Of one KV head in a page. Its scales come first."""
        return 2 * page_size * (4 + self.size)


@dataclass(frozen=True)
class Recurrence:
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
    def inner(self) -> int:
        return self.heads * self.value

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return 2 * self.groups * self.key + self.inner

    @property
    def columns(self) -> int:
        """Of the input."""
        return self.channels + self.inner + self.heads * (1 + self.delta)

    @property
    def numbers(self) -> int:
        """That a sequence leaves in the layer, all float32."""
        return self.inner * self.key + (self.taps - 1) * self.channels

    @property
    def coefficient_shapes(self) -> list[tuple[int, ...]]:
        """In the order of `Coefficients`."""
        return [(self.taps, self.channels), (self.channels,), *[(self.heads,)] * 3, (self.inner,)]

    @property
    def square_columns(self) -> int:
        return math.ceil((self.all_heads or self.heads) / GRAIN) * GRAIN


class Gate(NamedTuple):
    """g * sigmoid(linear * g + cubic * g³) * (v + shift), of a gate g and its value v. The default is SiLU."""

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # g is first held below this, and v between it and its negative
    shift: float = 0.0


SILU = Gate()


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
class Traffic:
    """The most that one rank hands to a dispatcher."""

    rows: int
    width: int
    top_k: int
    slots: int  # on each rank; slot s is on rank s // slots
