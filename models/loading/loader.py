"""From a model's card to one rank's part of it, loaded on a backend."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from shoal.configs.errors import StartupError
from shoal.kernels.batch import Capacity
from shoal.models.config import ModelConfig
from shoal.models.decoder import Decoder, DecoderLayer
from shoal.models.key_format import describe
from shoal.models.layers import rope
from shoal.models.layers.embedding import EmbeddingAndHead
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.layers.linear import LayerContext, load_weights
from shoal.models.loading.checkpoint import Checkpoint, hash_tensors
from shoal.models.long_context.config import LongContextConfig
from shoal.models.long_context.offloaded import OffloadedSparseAttention
from shoal.models.long_context.rerope import ReRopeAttention
from shoal.models.long_context.sparse import SparseAttention
from shoal.models.model import Model
from shoal.models.offload import LayerOffload, TieredExpertStore, plan_offload

_HEADS = ("lm_head.", "cls.", "vocab_", "score.", "classifier.", "pre_classifier.")  # that a pooler may leave unused


def load_model(
    card: ModelConfig,
    rig: LayerContext,
    rows: int,
    offload_bytes: int,
    gather: Callable[[Any], list[Any]],
    taps: Sequence[int] = (),
) -> tuple[Model, bytes]:
    """The model, and a hash of its weights. `gather` reaches all the ranks of the replica."""
    ops, shard, checkpoint = rig.backend, rig.shard, Checkpoint(card.headers, hashing=not card.weights_hash)
    each = card.bytes_per_param(ops.dtype.itemsize)
    plan = plan_offload(shard, int(offload_bytes / each))
    size, free = int((shard.num_params - plan.num_freed_params) * each), ops.free_memory()
    if size > free:
        raise StartupError(
            f"too little memory: a rank's weights take {size >> 20} MiB and {free >> 20} MiB are free; "
            "use more ranks, --quantization, or on an accelerator --cpu-offload-gb"
        )
    if shard.spec.num_transformers_params:
        from shoal.models.transformers.model import TransformersModel  # here, since it needs transformers

        hosted = TransformersModel(card, rig, rows)
        return hosted, bytes.fromhex(card.weights_hash) or hash_tensors(
            card.headers, shard.rank, shard.layout.world_size, gather
        )
    rotations = rope.build_rope_tables(shard.spec, card.max_model_len)
    experts, offload, blocks = None, LayerOffload(ops), []
    if shard.moe_layers:
        experts = (
            TieredExpertStore(ops, shard, rig.quant_plan, plan.num_cold_experts)
            if plan.num_cold_experts
            else ExpertStore(ops, shard, rig.quant_plan)
        )
    for index in shard.layers:  # one by one, since they may not all fit on the device
        blocks.append(DecoderLayer(rig, index, experts))
        load_weights(blocks[-1], checkpoint)
        if index in plan.layers:
            offload.offload_layer(blocks[-1])
    load_weights(ends := EmbeddingAndHead(rig, card.folder), checkpoint)
    model = Decoder(ends, blocks, experts, offload, rotations, rows, taps)
    if shard.spec.vision:
        from shoal.models.vision.tower import VisionTower, tower_hash_inputs  # likewise

        model.hash_inputs = model.hash_inputs, tower_hash_inputs(card.folder)
        if shard.layout.is_leader(shard.rank):
            model.vision_tower = VisionTower(ops, shard.spec.vision, card.folder)
            model.vision_tower.load(checkpoint)
    spare = (*_HEADS, f"{shard.spec.prefix}pooler.") if shard.spec.pooler else ()
    content = bytes.fromhex(card.weights_hash) or checkpoint.content_hash(gather, spare + shard.spec.unused_prefixes)
    return model, content


def apply_long_context(model: Model, methods: LongContextConfig, capacity: Capacity) -> None:
    if not methods.fingerprint:
        return
    assert isinstance(model, Decoder)
    model.hash_inputs, rig, whole = (
        (model.hash_inputs, methods.fingerprint),
        model.embedding_and_head.ctx,
        model.full_attention_layers(),
    )
    if sparsity := methods.sparse_attention:
        model.sparse_attention = (OffloadedSparseAttention if sparsity.offload_bytes else SparseAttention)(
            rig, sparsity, whole, capacity
        )
    if methods.rerope_window:
        ReRopeAttention(rig, methods.rerope_window, whole.values(), model.rope_tables[0], capacity.rows)


def hash_model(model: Model, content: bytes) -> bytes:
    """Of all that decides its bits: the weights' content, its shape, rotations and numerics."""
    described = describe(
        (model.shard.spec, model.hash_inputs, model.backend.numerics, model.shard.layout.numerics_suffix)
    )
    return hashlib.sha256(content + (described + model.quant_plan.fingerprint).encode()).digest()


def kv_compat_hash(model: Model, content: bytes) -> bytes:
    """Models with the same one can use each other's KV heads, though their bits may differ."""
    shape = f"{describe(model.shard.spec)}, {describe(model.hash_inputs)}"
    described = f"({shape}, {type(model.backend).__name__!r}, {model.backend.dtype}, {model.backend.page_size})"
    return hashlib.sha256(content + (described + model.quant_plan.fingerprint).encode()).digest()
