"""From a model's card to one rank's part of it, loaded on a backend."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from shoal.configs.errors import StartupError
from shoal.kernels.batch import Capacity
from shoal.models import rope
from shoal.models.card import ModelCard
from shoal.models.checkpoint import Checkpoint, hash_tensors
from shoal.models.decoder import Block, Decoder
from shoal.models.ends import Ends
from shoal.models.expert_store import ExpertStore
from shoal.models.key_format import describe
from shoal.models.layers import Rig, load_weights
from shoal.models.long.methods import Methods
from shoal.models.long.offloaded import OffloadedAttention
from shoal.models.long.rerope import ReRope
from shoal.models.long.sparse import SparseAttention
from shoal.models.model import Model
from shoal.models.offload import LayerOffload, TieredExpertStore, plan_offload

_HEADS = ("lm_head.", "cls.", "vocab_", "score.", "classifier.", "pre_classifier.")  # that a pooler may leave unused


def load_model(
    card: ModelCard,
    rig: Rig,
    rows: int,
    offload_bytes: int,
    gather: Callable[[Any], list[Any]],
    taps: Sequence[int] = (),
) -> tuple[Model, bytes]:
    """The model, and a hash of its weights. `gather` reaches all the ranks of the replica."""
    ops, shard, checkpoint = rig.ops, rig.shard, Checkpoint(card.headers, hashing=not card.content)
    each = card.weight_bytes(ops.dtype.itemsize)
    plan = plan_offload(shard, int(offload_bytes / each))
    size, free = int((shard.weights - plan.freed) * each), ops.free_memory()
    if size > free:
        raise StartupError(
            f"too little memory: a rank's weights take {size >> 20} MiB and {free >> 20} MiB are free; "
            "use more ranks, --quantization, or on an accelerator --cpu-offload-gb"
        )
    if shard.spec.hosted:
        from shoal.models.hosted.model import HostedModel  # here, since it needs transformers

        hosted = HostedModel(card, rig, rows)
        return hosted, bytes.fromhex(card.content) or hash_tensors(card.headers, shard.rank, shard.layout.size, gather)
    rotations = rope.rotations(shard.spec, card.context)
    experts, offload, blocks = None, LayerOffload(ops), []
    if shard.sparse:
        experts = TieredExpertStore(ops, shard, rig.plan, plan.cold) if plan.cold else ExpertStore(ops, shard, rig.plan)
    for index in shard.layers:  # one by one, since they may not all fit on the device
        blocks.append(Block(rig, index, experts))
        load_weights(blocks[-1], checkpoint)
        if index in plan.layers:
            offload.take(blocks[-1])
    load_weights(ends := Ends(rig, card.folder), checkpoint)
    model = Decoder(ends, blocks, experts, offload, rotations, rows, taps)
    if shard.spec.vision:
        from shoal.models.vision.tower import Tower, describe_tower  # likewise

        model.particulars = model.particulars, describe_tower(card.folder)
        if shard.layout.leads(shard.rank):
            model.tower = Tower(ops, shard.spec.vision, card.folder)
            model.tower.load(checkpoint)
    spare = (*_HEADS, f"{shard.spec.prefix}pooler.") if shard.spec.pooler else ()
    content = bytes.fromhex(card.content) or checkpoint.content_hash(gather, spare + shard.spec.spare)
    return model, content


def apply_methods(model: Model, methods: Methods, capacity: Capacity) -> None:
    if not methods.name:
        return
    assert isinstance(model, Decoder)
    model.particulars, rig, whole = (model.particulars, methods.name), model.ends.rig, model.whole_attention()
    if sparsity := methods.sparsity:
        model.sparse = (OffloadedAttention if sparsity.offload else SparseAttention)(rig, sparsity, whole, capacity)
    if methods.rerope:
        ReRope(rig, methods.rerope, whole.values(), model.rotations[0], capacity.rows)


def hash_model(model: Model, content: bytes) -> bytes:
    """Of all that decides its bits: the weights' content, its shape, rotations and numerics."""
    described = describe((model.shard.spec, model.particulars, model.ops.numerics, model.shard.layout.numerics))
    return hashlib.sha256(content + (described + model.plan.name).encode()).digest()


def hash_kin(model: Model, content: bytes) -> bytes:
    """Models with the same one can use each other's KV heads, though their bits may differ."""
    shape = f"{describe(model.shard.spec)}, {describe(model.particulars)}"
    described = f"({shape}, {type(model.ops).__name__!r}, {model.ops.dtype}, {model.ops.page_size})"
    return hashlib.sha256(content + (described + model.plan.name).encode()).digest()
