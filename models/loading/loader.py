"""Loads one rank's shard of a model onto a backend, and computes the hashes that identify it in KV keys."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shoal.configs.errors import StartupError
from shoal.kernels.batch import Capacity
from shoal.models.config import ModelConfig
from shoal.models.decoder import Decoder
from shoal.models.key_format import describe
from shoal.models.layers import rope
from shoal.models.layers.context import LayerContext
from shoal.models.layers.decoder_layer import DecoderLayer
from shoal.models.layers.embedding import EmbeddingAndHead
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.layers.loadable import load_weights, plan_reads
from shoal.models.loading.checkpoint import Checkpoint, hash_tensors
from shoal.models.loading.pinned import release_buffers
from shoal.models.loading.progress import ProgressBar
from shoal.models.loading.remote.mirror import download_whole_hub_files
from shoal.models.long_context.config import LongContextConfig
from shoal.models.long_context.offloaded import OffloadedSparseAttention
from shoal.models.long_context.rerope import ReRopeAttention
from shoal.models.long_context.sparse import SparseAttention
from shoal.models.model import Model
from shoal.models.offload import LayerOffload, OffloadPlan, TieredExpertStore, plan_offload

# Heads that a pooling model may leave unread.
_HEAD_PREFIXES = ("lm_head.", "cls.", "vocab_", "score.", "classifier.", "pre_classifier.")


def load_model(
    model_config: ModelConfig,
    ctx: LayerContext,
    max_tokens: int,
    offload_bytes: int,
    gather: Callable[[Any], list[Any]],
    aux_layers: Sequence[int] = (),
) -> tuple[Model, bytes]:
    """Returns the rank's model and a hash of the weights. Raises StartupError if they do not fit in memory.

    `max_tokens` is the most in one step. About `offload_bytes` of weights stay in host memory. `gather` collects a
    value from every rank of the replica. `aux_layers` are as `Decoder` takes them.
    """
    shard = ctx.shard
    bytes_per_param = model_config.bytes_per_param(ctx.backend.dtype.itemsize, ctx.backend.quant_format_for)
    plan = plan_offload(shard, int(offload_bytes / bytes_per_param))
    size = int((shard.num_params - plan.num_freed_params) * bytes_per_param)
    free = ctx.backend.free_memory()
    if size > free:
        raise StartupError(
            f"too little memory: a rank's weights take {size >> 20} MiB and {free >> 20} MiB are free; "
            "use more ranks, --quantization, or on an accelerator --cpu-offload-gb"
        )
    if shard.layout.world_size == 1:
        download_whole_hub_files(model_config.folder)
    known_hash = bytes.fromhex(model_config.weights_hash)
    progress = ProgressBar("loading weights", shard.num_params, " parameters")
    hashes_slices = shard.spec.is_native and not known_hash
    checkpoint = Checkpoint(model_config.headers, hashing=hashes_slices, on_progress=progress.advance)
    if not shard.spec.is_native:
        from shoal.models.transformers.model import TransformersModel  # here, since it imports transformers

        with progress, contextlib.closing(checkpoint):
            model = TransformersModel(model_config, ctx, checkpoint, max_tokens)
        return model, known_hash or hash_tensors(model_config.headers, shard.rank, shard.layout.world_size, gather)

    unused_prefixes = shard.spec.unused_prefixes
    if shard.spec.pooler:
        unused_prefixes = (*_HEAD_PREFIXES, f"{shard.spec.prefix}pooler.", *unused_prefixes)
    with progress, contextlib.closing(checkpoint):
        decoder = _load_decoder(model_config, ctx, checkpoint, plan, max_tokens, aux_layers)
        release_buffers(ctx.backend.device)
        return decoder, known_hash or checkpoint.content_hash(gather, unused_prefixes, lenient=True)


def _load_decoder(
    model_config: ModelConfig,
    ctx: LayerContext,
    checkpoint: Checkpoint,
    plan: OffloadPlan,
    max_tokens: int,
    aux_layers: Sequence[int],
) -> Decoder:
    """Builds and loads the rank's layers, embedding, head and vision tower, and offloads what `plan` says."""
    backend = ctx.backend
    shard = ctx.shard
    rope_tables = rope.build_rope_tables(shard.spec, model_config.max_model_len)
    experts: ExpertStore | None = None
    if shard.moe_layers and plan.num_cold_experts:
        experts = TieredExpertStore(backend, shard, ctx.quant_plan, plan.num_cold_experts)
    elif shard.moe_layers:
        experts = ExpertStore(backend, shard, ctx.quant_plan)

    offload = LayerOffload(backend)
    layers = []
    # They are built one by one, since they may not all fit on the device.
    for layer in _one_ahead((DecoderLayer(ctx, index, experts) for index in shard.layers), checkpoint):
        load_weights(layer, checkpoint)
        if layer.index in plan.layers:
            offload.offload_layer(layer)
        layers.append(layer)
    embedding_and_head = EmbeddingAndHead(ctx, model_config.folder)
    plan_reads(embedding_and_head, checkpoint)
    load_weights(embedding_and_head, checkpoint)
    model = Decoder(embedding_and_head, layers, experts, offload, rope_tables, max_tokens, aux_layers)

    if shard.spec.vision:
        from shoal.models.vision.tower import VisionTower, tower_hash_inputs  # here, since it imports transformers

        model.hash_inputs = (model.hash_inputs, tower_hash_inputs(model_config.folder))
        if shard.layout.is_leader(shard.rank):
            model.vision_tower = VisionTower(backend, shard.spec.vision, model_config.folder)
            model.vision_tower.load(checkpoint)
    return model


def _one_ahead(layers: Iterable[DecoderLayer], checkpoint: Checkpoint) -> Iterator[DecoderLayer]:
    """Yields each layer once the next has been built and its reads planned, so that reading never pauses."""
    waiting: list[DecoderLayer] = []
    for layer in layers:
        plan_reads(layer, checkpoint)
        yield from waiting
        waiting = [layer]
    yield from waiting


def apply_long_context(model: Model, long_context: LongContextConfig, capacity: Capacity) -> None:
    """Makes a loaded model's full-attention layers use sparse attention or ReRoPE, if the config has either."""
    if not long_context.fingerprint:
        return
    assert isinstance(model, Decoder)
    model.hash_inputs = (model.hash_inputs, long_context.fingerprint)
    ctx = model.embedding_and_head.ctx
    layers = model.full_attention_layers()
    sparse_config = long_context.sparse_attention
    if sparse_config:
        attention_class = OffloadedSparseAttention if sparse_config.offload_bytes else SparseAttention
        model.sparse_attention = attention_class(ctx, sparse_config, layers, capacity)
    if long_context.rerope_window:
        ReRopeAttention(ctx, long_context.rerope_window, layers.values(), model.rope_tables[0], capacity.rows)


def hash_model(model: Model, weights_hash: bytes) -> bytes:
    """Returns a hash of all that decides the model's output bits: its weights, spec, RoPE tables and numerics."""
    described = describe(
        (model.shard.spec, model.hash_inputs, model.backend.numerics, model.shard.layout.numerics_suffix)
    )
    return hashlib.sha256(weights_hash + (described + model.quant_plan.fingerprint).encode()).digest()


def kv_compat_hash(model: Model, weights_hash: bytes) -> bytes:
    """Returns a hash that is equal for models that can use each other's KV heads, though their bits may differ."""
    shape = f"{describe(model.shard.spec)}, {describe(model.hash_inputs)}"
    described = f"({shape}, {type(model.backend).__name__!r}, {model.backend.dtype}, {model.backend.page_size})"
    return hashlib.sha256(weights_hash + (described + model.quant_plan.fingerprint).encode()).digest()
