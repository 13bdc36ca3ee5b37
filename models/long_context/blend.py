"""Blend's probe: a pass over a prompt that reuses its documents' cached KV, and finds the tokens to recompute.

Every token gets fresh KV in the first two layers. In the other layers, a document's tokens get its cached KV, rotated
to their new positions. The result is how far each fresh key in the second layer is from the cached one.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.batch import Batch, BlendSources, HostBatch, has_lora
from shoal.kernels.replay import run_eagerly
from shoal.models.decoder import Decoder
from shoal.models.layers.attention import SelfAttention
from shoal.models.layers.caches import MAIN_POOL, LayerCaches
from shoal.models.layers.rope import RopeTables
from shoal.models.model import Model


def probe_key_deviation(model: Model, caches: LayerCaches, host: HostBatch, sources: BlendSources) -> Tensor:
    """Runs the probe over one sequence's tokens, and returns each one's squared key deviation.

    On the engine's leader rank the result is float32 [tokens], with 0 for the tokens of no document.
    """
    assert isinstance(model, Decoder)
    backend = model.backend
    long_context = backend.long_context_ops()
    page_size = backend.page_size
    uses_lora = has_lora(host)

    # The documents' tokens: where each is cached, and where it belongs in this sequence.
    token_indices = np.flatnonzero(np.asarray(sources.slots) >= 0)
    positions = np.asarray(host.positions)[token_indices]
    slots = np.asarray(host.slots)[token_indices]
    read_slots = np.asarray(host.pages)[positions // page_size] * page_size + positions % page_size
    source = (
        backend.upload(np.asarray(sources.slots)[token_indices]),
        backend.upload(np.asarray(sources.positions)[token_indices]),
    )
    document_tokens = backend.upload(token_indices)
    target = (backend.upload(read_slots), backend.upload(positions))
    write_slots = backend.upload(slots)
    if model.sparse_attention:
        model.sparse_attention.invalidate_pages(host.pages[host.positions[0] // page_size :])

    def forward(batch: Batch[Tensor]) -> Tensor:
        rope = RopeTables(model.rope_tables, batch.positions)
        lora_slots = batch.adapters if uses_lora else None
        hidden = model.pipeline_stage_input(batch.tokens, batch, uses_lora)
        for layer in model.offload.prefetch_layers(model.layers):
            ((norm, attention),) = layer.mixers
            cache = caches[MAIN_POOL][layer.index]
            assert isinstance(attention, SelfAttention)
            heads = attention.attention_spec
            table = model.rope_tables[attention.rope_index]
            if layer.index == 0:
                hidden = layer(hidden, layer.bind(rope, caches, batch, uses_lora))
            elif layer.index == 1:
                backend.rope_store(
                    attention.project(norm(hidden), lora_slots), table, attention.qk_norms, heads, cache, batch
                )
                fresh = long_context.read_unrotated_kv(cache, heads, *target, table)
                change = fresh - long_context.read_unrotated_kv(cache, heads, *source, table)
                # From here on, the stream only carries each token's deviation, in its first channel.
                partial = backend.zeros(hidden)
                hidden = backend.zeros(hidden)
                partial[document_tokens, 0] = _sum_of_squares(change[:, heads.size : (1 + heads.kv) * heads.size])
                model.embedding_and_head.ctx.sum_into(hidden, partial)
            else:
                cached = long_context.read_unrotated_kv(cache, heads, *source, table)
                moved = replace(batch, positions=target[1], slots=write_slots)
                backend.rope_store(cached, table, None, replace(heads, queries=1), cache, moved)
        if model.sparse_attention:
            model.sparse_attention.wait_for_prefetch()
        return hidden[:, 0] if model.shard.is_last_stage else model.pipeline_stage_output(hidden)

    return run_eagerly(backend, forward, host)


def _sum_of_squares(x: Tensor) -> Tensor:
    """Returns each row's sum of squares. It adds in fixed point, so that the bits do not depend on the other rows."""
    levels = (x.nan_to_num().clamp(-1024, 1024) * 4096).round().to(torch.int64)
    return (levels * levels).sum(1).float() / 4096**2
