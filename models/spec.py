"""The description that drives the native decoder."""

from dataclasses import dataclass
from typing import Any

from shoal.kernels.shapes import Routing

Config = dict[str, Any]


@dataclass(frozen=True)
class LayerSpec:
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sparse: bool = False  # it has the mixture in place of an MLP


@dataclass(frozen=True)
class MlpNames:
    """A gated MLP's matrices in the checkpoint, within its layer. If `gate` is `up`, that one holds both.

    In an expert's names, {} stands for its number. Without that, each tensor is a stack of all the experts.
    """

    gate: str
    up: str
    down: str

    @classmethod
    def under(cls, prefix: str, *ends: str) -> "MlpNames":
        return cls(*(f"{prefix}.{end}" for end in ends or ("gate_proj", "up_proj", "down_proj")))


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


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    residual: float = 1.0  # of what each attention and MLP adds
    attention: float | None = None
    logits: float = 1.0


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
    rope: Config  # under transformers' names; always has rope_type and rope_theta
    max_positions: int
    layers: tuple[LayerSpec, ...]
    mixture: MixtureSpec | None
    scales: Scales

    @property
    def sparse_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.sparse]

    def contexts(self) -> tuple[int, int]:
        """The default context, and the longest that the RoPE scaling allows."""
        kind, factor = self.rope["rope_type"], self.rope.get("factor") or 1
        if kind == "yarn":
            longest = max(self.max_positions, int(self.rope["original_max_position_embeddings"] * factor))
            return longest, longest
        return self.max_positions, int(self.max_positions * (factor if kind in ("linear", "dynamic") else 1))

    def active_weights(self, layer: LayerSpec) -> int:
        """Those that one token meets in the layer."""
        attention = 2 * (self.query_heads + self.kv_heads) * self.head_size
        if layer.sparse and (mixture := self.mixture):
            inner = mixture.routing.top_k * mixture.inner + mixture.shared_inner
            return self.width * (attention + 3 * inner + mixture.experts)
        return self.width * (attention + 3 * self.mlp_width)
