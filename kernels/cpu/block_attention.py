"""Block-sparse attention as calls into csrc/attention/block_attention.h."""

import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.kernels.batch import Batch
from shoal.kernels.cpu.runtime import CpuRuntime
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.block_attention import BlockAttentionOps
from shoal.kernels.interface.shapes import PAD_MULTIPLE, BlockSelection, Heads


class CpuBlockAttentionOps(BlockAttentionOps):
    """The CPU's kernels for block-sparse attention, which are recorded like the backend's other operations."""

    def __init__(self, backend: CpuRuntime) -> None:
        self._backend = backend

    def store_index_keys(
        self,
        qk: Tensor,
        rotations: Tensor,
        norms: HeadNorms,
        selection: BlockSelection,
        cache: Tensor,
        batch: Batch[Tensor],
    ) -> Tensor:
        backend = self._backend
        if selection.size % PAD_MULTIPLE:
            raise StartupError(f"the CPU kernels need index heads in multiples of {PAD_MULTIPLE}, not {selection.size}")
        queries = backend._new_result(qk, selection.heads * selection.size, backend.activation_dtype)
        rows = cache.view(-1, selection.row_size)
        norm_args = (norms.query, norms.key, norms.eps)
        backend.call_native(
            "store_index_keys", qk, batch.positions, batch.slots, rotations, *norm_args, *selection, rows, queries
        )
        return queries

    def choose_blocks(self, queries: Tensor, selection: BlockSelection, cache: Tensor, batch: Batch[Tensor]) -> Tensor:
        chosen = self._backend._new_result(queries, selection.num_lists * selection.top_blocks, torch.int32)
        layout = (batch.positions, batch.query_starts, batch.page_starts, batch.pages)
        rows = cache.view(-1, selection.row_size)
        self._backend.call_native("choose_blocks", queries, *layout, *selection, rows, chosen)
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
        return self._backend.call_attention("block_attention", queries, heads, cache, batch, None, *selection, blocks)
