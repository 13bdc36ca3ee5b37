"""Blend's pass over a prompt's rows. They get fresh KV in the first two layers, and a document's rows get its cached
KV in the others, turned to their place. It gives how far each row's fresh key in the second is from the cached one."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.batch import Batch, HostBatch, Sources, is_adapted
from shoal.kernels.replay import run_eagerly
from shoal.models.attention import Attention
from shoal.models.decoder import Decoder
from shoal.models.model import Caches, Model
from shoal.models.rope import Turning


def probe(model: Model, caches: Caches, host: HostBatch, sources: Sources) -> Tensor:
    """Of one sequence's rows. On a lane's leader, float32 [rows], with 0 for those of no document."""
    assert isinstance(model, Decoder)
    ops, long, size, adapted = model.ops, model.ops.long_context(), model.ops.page_size, is_adapted(host)
    rows = np.flatnonzero(np.asarray(sources.slots) >= 0)
    positions, slots = np.asarray(host.positions)[rows], np.asarray(host.slots)[rows]
    homes = np.asarray(host.pages)[positions // size] * size + positions % size
    theirs = ops.upload(np.asarray(sources.slots)[rows]), ops.upload(np.asarray(sources.positions)[rows])
    at, ours = ops.upload(rows), (ops.upload(homes), ops.upload(positions))
    places = {"positions": ours[1], "slots": ops.upload(slots)}
    if model.sparse:
        model.sparse.forget(host.pages[host.positions[0] // size :])

    def forward(batch: Batch[Tensor]) -> Tensor:
        turning, adapters = Turning(model.rotations, batch.positions), batch.adapters if adapted else None
        hidden = model.enter(batch.tokens, batch, adapted)
        for block in model.offload.stream(model.blocks):
            ((norm, layer),), cache = block.mixers, caches[0][block.index]
            assert isinstance(layer, Attention)
            heads, table = layer.heads, model.rotations[layer.rope]
            if block.index == 0:
                hidden = block(hidden, turning, caches, batch, adapted)
            elif block.index == 1:
                ops.rope_store(layer.qkv(norm(hidden), adapters), table, layer.norms, heads, cache, batch)
                change = long.read_back(cache, heads, *ours, table) - long.read_back(cache, heads, *theirs, table)
                own, hidden = ops.zeros(hidden), ops.zeros(hidden)
                own[at, 0] = _sum_of_squares(change[:, heads.size : (1 + heads.kv) * heads.size])
                model.ends.rig.sum_into(hidden, own)
            else:
                cached, moved = long.read_back(cache, heads, *theirs, table), replace(batch, **places)
                ops.rope_store(cached, table, None, replace(heads, queries=1), cache, moved)
        if model.sparse:
            model.sparse.settle()
        return hidden[:, 0] if model.shard.last else model.leave(hidden)

    return run_eagerly(ops, forward, host)


def _sum_of_squares(x: Tensor) -> Tensor:
    """Of each row. Whole numbers add up alike in any order, so its bits do not depend on the other rows."""
    levels = (x.nan_to_num().clamp(-1024, 1024) * 4096).round().to(torch.int64)
    return (levels * levels).sum(1).float() / 4096**2
