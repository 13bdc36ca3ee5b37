"""Launches the kernels of block-sparse attention. Their tiles come from the model alone."""

import math
from collections.abc import Iterator

import torch
import triton
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cuda.attention.indexer import page_table_starts
from shoal.kernels.cuda.attention.triton_attention import TritonAttention
from shoal.kernels.cuda.block_attention import block_indexer, chosen_blocks
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.cuda.runtime.target import GpuTarget
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.block_attention import BlockAttentionOps
from shoal.kernels.interface.shapes import BlockSelection, Heads

_TOKENS_PER_TILE = 32  # that are scored together
_KEYS_PER_SPLIT = 256
_MAX_SCRATCH = 64 << 20  # float32 numbers that are held in memory at a time
_ENOUGH_PROGRAMS = 1024  # programs that fill a GPU


def _chunks(num_tokens: int, scratch_per_token: int) -> Iterator[slice]:
    """Cuts a step's tokens into runs whose scratch memory is bounded. Multiples of a tile keep each run aligned."""
    length = max(1, _MAX_SCRATCH // scratch_per_token // _TOKENS_PER_TILE) * _TOKENS_PER_TILE
    return (slice(first, first + length) for first in range(0, num_tokens, length))


def _padded(size: int) -> int:
    """Returns the length of a tile's side that holds `size` numbers and that `tl.dot` accepts."""
    return max(16, int(triton.next_power_of_2(size)))


def _candidate_options(selection: BlockSelection) -> dict[str, int]:
    """Returns the compile-time arguments that say which blocks are candidates, and how many are chosen."""
    return {"BLOCK_SIZE": selection.block_size, "TOP": selection.top_blocks, "LOCAL_KEYS": selection.local_keys}


class TritonBlockAttentionOps(BlockAttentionOps):
    """The GPU's kernels for block-sparse attention. `attention` knows how long the step's sequences may be."""

    def __init__(self, launch: KernelLauncher, attention: TritonAttention, target: GpuTarget, page_size: int) -> None:
        self._launch = launch
        self._attention = attention
        self._target = target
        self._page_size = page_size

    def store_index_keys(
        self,
        qk: Tensor,
        rotations: Tensor,
        norms: HeadNorms,
        selection: BlockSelection,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        size = selection.size
        queries = cache.new_empty(len(qk), selection.heads * size)
        if not len(qk):
            return queries
        shape = {"SIZE": size, "WIDTH": _padded(size), "ROPE": selection.rotary_dim, "ROW": selection.row_size}
        self._launch(
            block_indexer.store_index_keys_kernel, (len(qk), selection.heads + 1),
            qk, rotations, batch.positions, batch.slots, norms.query, norms.key, cache, queries, norms.eps,
            HEADS=selection.heads, TABLE_WIDTH=rotations.shape[1], POOLS=selection.pools_keys, num_warps=1, **shape,
        )  # fmt: skip
        if selection.pools_keys:
            self._launch(
                block_indexer.pool_index_keys_kernel, (len(qk),), batch.slots, norms.key, cache, norms.eps,
                BLOCK_SIZE=selection.block_size, num_warps=1, **shape,
            )  # fmt: skip
        return queries

    def choose_blocks(self, queries: Tensor, selection: BlockSelection, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        num_lists = selection.num_lists
        max_blocks = triton.cdiv(self._attention.max_seq_len, selection.block_size)
        keys_per_block = 1 if selection.pools_keys else triton.next_power_of_2(selection.block_size)
        blocks_per_tile = max(1, 64 // keys_per_block)
        # Each sequence of a decode step has a program at work, but only one token in a tile of a prompt has.
        num_tiles = max(len(batch.query_starts) - 1, len(queries) // _TOKENS_PER_TILE)
        shares = min(triton.cdiv(max_blocks, blocks_per_tile), triton.cdiv(_ENOUGH_PROGRAMS, max(num_tiles, 1)))
        tables = page_table_starts(batch)
        chosen = queries.new_empty(len(queries), num_lists * selection.top_blocks, dtype=torch.int32)
        for chunk in _chunks(len(queries), num_lists * max_blocks):
            positions = batch.positions[chunk]
            scores = queries.new_empty(len(positions), num_lists, max_blocks, dtype=torch.float32)
            self._launch(
                block_indexer.score_blocks_kernel, (len(positions), shares),
                queries[chunk], positions, tables[chunk], batch.pages, cache, scores, max_blocks,
                HEADS=selection.heads, SIZE=selection.size, WIDTH=_padded(selection.size), ROW=selection.row_size,
                PAGE=self._page_size, POOLS=selection.pools_keys, TOKENS=_TOKENS_PER_TILE, BLOCKS=blocks_per_tile,
                KEYS_PER_BLOCK=keys_per_block, num_stages=2, **_candidate_options(selection),
            )  # fmt: skip
            self._launch(
                block_indexer.pick_blocks_kernel, (len(positions), num_lists),
                scores, positions, chosen[chunk], max_blocks, STRIDE=2048, num_warps=8, **_candidate_options(selection),
            )  # fmt: skip
        return chosen

    def block_attention(
        self,
        queries: Tensor,
        blocks: Tensor,
        selection: BlockSelection,
        heads: Heads,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        splits = triton.cdiv(selection.max_keys, _KEYS_PER_SPLIT)
        width = _padded(heads.size)
        tables = page_table_starts(batch)
        out = torch.empty_like(queries)
        for chunk in _chunks(len(queries), splits * queries.shape[1]):
            positions = batch.positions[chunk]
            outputs = queries.new_empty(len(positions), heads.queries, splits, heads.size, dtype=torch.float32)
            statistics = outputs.new_empty(len(positions), heads.queries, splits, 2)
            self._launch(
                chosen_blocks.attend_blocks_kernel, (len(positions), heads.kv, splits),
                queries[chunk], blocks[chunk], positions, tables[chunk], batch.pages, cache, outputs, statistics,
                heads.scale * math.log2(math.e),
                KV=heads.kv, GROUP=heads.group, SIZE=heads.size, WIDTH=width, PAGE=self._page_size,
                KV_QUANT=heads.kv_quant_id, NATIVE_FP8=self._target.has_fp8, LISTS=selection.num_lists,
                QUERIES=_padded(heads.group), KEYS=64 if width * queries.itemsize <= 256 else 32,
                SPLIT=_KEYS_PER_SPLIT, num_stages=2, **_candidate_options(selection),
            )  # fmt: skip
            self._launch(
                chosen_blocks.merge_block_splits_kernel, (len(positions) * heads.queries,),
                outputs, statistics, out[chunk], SPLITS=splits, SIZE=heads.size, WIDTH=width, num_warps=1,
            )  # fmt: skip
        return out
