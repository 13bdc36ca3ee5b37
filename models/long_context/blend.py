"""Blend's pass over a prompt's rows. They get fresh KV in the first two layers, and a document's rows get its cached
KV in the others, turned to their place. It gives how far each row's fresh key in the second is from the cached one."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.batch import Batch, BlendSources, HostBatch, has_lora
from shoal.kernels.replay import run_eagerly
from shoal.models.decoder import Decoder
from shoal.models.layers.attention import SelfAttention
from shoal.models.layers.rope import RopeTables
from shoal.models.model import LayerCaches, Model


def probe_key_deviation(model: Model, caches: LayerCaches, host: HostBatch, sources: BlendSources) -> Tensor:
    """Of one sequence's rows. On a lane's leader, float32 [rows], with 0 for those of no document."""
    assert isinstance(model, Decoder)
    ops, long, size, adapted = model.backend, model.backend.long_context_ops(), model.backend.page_size, has_lora(host)
    rows = np.flatnonzero(np.asarray(sources.slots) >= 0)
    positions, slots = np.asarray(host.positions)[rows], np.asarray(host.slots)[rows]
    homes = np.asarray(host.pages)[positions // size] * size + positions % size
    theirs = ops.upload(np.asarray(sources.slots)[rows]), ops.upload(np.asarray(sources.positions)[rows])
    at, ours = ops.upload(rows), (ops.upload(homes), ops.upload(positions))
    places = {"positions": ours[1], "slots": ops.upload(slots)}
    if model.sparse_attention:
        model.sparse_attention.invalidate_pages(host.pages[host.positions[0] // size :])

    def forward(batch: Batch[Tensor]) -> Tensor:
        turning, adapters = RopeTables(model.rope_tables, batch.positions), batch.adapters if adapted else None
        hidden = model.stage_input(batch.tokens, batch, adapted)
        for block in model.offload.prefetch_layers(model.blocks):
            ((norm, layer),), cache = block.mixers, caches[0][block.index]
            assert isinstance(layer, SelfAttention)
            heads, table = layer.attention_spec, model.rope_tables[layer.rope_index]
            if block.index == 0:
                hidden = block(hidden, turning, caches, batch, adapted)
            elif block.index == 1:
                ops.rope_store(layer.qkv_proj(norm(hidden), adapters), table, layer.qk_norms, heads, cache, batch)
                change = long.read_unrotated_kv(cache, heads, *ours, table) - long.read_unrotated_kv(
                    cache, heads, *theirs, table
                )
                own, hidden = ops.zeros(hidden), ops.zeros(hidden)
                own[at, 0] = _sum_of_squares(change[:, heads.size : (1 + heads.kv) * heads.size])
                model.embedding_and_head.ctx.sum_into(hidden, own)
            else:
                cached, moved = long.read_unrotated_kv(cache, heads, *theirs, table), replace(batch, **places)
                ops.rope_store(cached, table, None, replace(heads, queries=1), cache, moved)
        if model.sparse_attention:
            model.sparse_attention.wait_for_prefetch()
        return hidden[:, 0] if model.shard.is_last_stage else model.stage_output(hidden)

    return run_eagerly(ops, forward, host)


def _sum_of_squares(x: Tensor) -> Tensor:
    """Of each row. Whole numbers add up alike in any order, so its bits do not depend on the other rows."""
    levels = (x.nan_to_num().clamp(-1024, 1024) * 4096).round().to(torch.int64)
    return (levels * levels).sum(1).float() / 4096**2
