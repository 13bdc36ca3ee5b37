"""From a model's card to one rank's part of it, loaded on a backend."""

import hashlib
from collections.abc import Callable
from typing import Any

from shoal.configs.engine import StartupError
from shoal.models import rope
from shoal.models.card import ModelCard
from shoal.models.checkpoint import Checkpoint
from shoal.models.decoder import Block, Decoder, Ends
from shoal.models.expert_store import ExpertStore
from shoal.models.layers import Rig, load_weights
from shoal.models.offload import LayerOffload, TieredExpertStore, plan_offload


def load_model(
    card: ModelCard, rig: Rig, rows: int, offload_bytes: int, gather: Callable[[Any], list[Any]]
) -> tuple[Decoder, bytes]:
    """The model, and a hash of all that decides its bits: weights, shape, rotations and numerics.

    `gather` reaches all the ranks of the replica.
    """
    ops, shard, checkpoint = rig.ops, rig.shard, Checkpoint(card.headers)
    plan = plan_offload(shard, offload_bytes // ops.dtype.itemsize)
    size, free = (shard.weights - plan.freed) * ops.dtype.itemsize, ops.free_memory()
    if size > free:
        raise StartupError(
            f"too little memory: a rank's weights take {size >> 20} MiB and {free >> 20} MiB are free; "
            "use more ranks, or on an accelerator --cpu-offload-gb"
        )
    rotations = rope.rotations(shard.spec, card.context)
    experts, offload, blocks = None, LayerOffload(ops), []
    if shard.sparse:
        experts = TieredExpertStore(ops, shard, plan.cold) if plan.cold else ExpertStore(ops, shard)
    for index in shard.layers:  # one by one, since they may not all fit on the device
        blocks.append(Block(rig, index, experts))
        load_weights(blocks[-1], checkpoint)
        if index in plan.layers:
            offload.take(blocks[-1])
    load_weights(ends := Ends(rig), checkpoint)

    first_turn = rotations[1].tolist()  # some scalings depend on the context
    described = repr((shard.spec, first_turn, ops.numerics, shard.layout.numerics)).encode()
    model_hash = hashlib.sha256(checkpoint.content_hash(gather) + described).digest()
    return Decoder(ends, blocks, experts, offload, rotations, rows), model_hash
