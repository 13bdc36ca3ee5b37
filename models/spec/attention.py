"""The parts of a `DecoderSpec` that describe attention and recurrent layers."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class QueryScaleSpec:
    """A scale on a token's queries: 1 + beta * log(1 + (position + offset) // period)."""

    beta: float
    period: int
    offset: int = 0


@dataclass(frozen=True)
class KVHeadsSpec:
    """The KV heads of layers whose heads differ from the model's other layers'. Their query heads are as wide."""

    num_heads: int
    head_size: int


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

    @property
    def is_kimi_delta(self) -> bool:
        return bool(self.min_log_decay)

    def num_kimi_delta_params(self, hidden_size: int, num_heads: int) -> int:
        """Returns the size of the matrices of Kimi delta attention, for that many heads."""
        channels = num_heads * self.key_size
        return hidden_size * (4 * channels + num_heads) + 2 * self.key_size * (hidden_size + channels)
