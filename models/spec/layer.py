"""The parts of a `DecoderSpec` that describe a layer: what may differ between layers, and what all of them share."""

from dataclasses import dataclass

from shoal.kernels.interface.shapes import SILU, GatedActivation
from shoal.models.spec.attention import QueryScaleSpec
from shoal.models.spec.compression import KeyCompression
from shoal.models.spec.mlp import MLPNames
from shoal.models.spec.residual import NgramEmbeddingSpec

_PLAIN_MLP = MLPNames.with_prefix("mlp")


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
