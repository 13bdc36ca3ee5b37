"""Adds LoRA updates to a matrix product in two kernels: "shrink" computes x times A, and "expand" that times B.

An *item* is a token, or in a MoE layer a pair of a token and an expert. Its *key* is its adapter's slot, plus its
expert above the low 16 bits, or -1 for no adapter. Items are taken in tiles of 16, and those of a tile that have the
same key are multiplied together. Ranks are read from the table as the kernels run. No tile size depends on the batch,
so neither does an item's result.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.cuda.runtime.launch import KernelLauncher, triton_dtype
from shoal.kernels.interface.lora import MAX_LORA_PARTS, LoraBatch
from shoal.kernels.interface.shapes import PAD_MULTIPLE

_PARTS = tl.constexpr(MAX_LORA_PARTS)
_TILE = tl.constexpr(PAD_MULTIPLE)
_SMALL_BATCH_ITEMS = 512  # up to this many items, each key of a tile has a program of its own
_SPLITS = 4  # programs that share one token's inputs. MoE pairs are numerous enough to need no split
_DEPTH_BYTES = 512  # bytes of an input row that the shrink kernel reads at a time
_COLUMNS = 256  # output columns for each program of the expand kernel


@dataclass(frozen=True)
class LoraItems:
    """The items that LoRA updates are applied to. `keys` is int32 [items]."""

    keys: Tensor
    order: Tensor | None = None  # the item that each key is for, unless they are in order
    per_row: int = 1  # how many items read each row of the input


@triton.jit
def _load_tile(keys, order, count, per_tile):
    """Returns the keys of this program's tile, its items, and their number. `per_tile` programs share each tile."""
    offsets = tl.program_id(0) // per_tile * _TILE + tl.arange(0, _TILE)
    tile_keys = tl.load(keys + offsets, mask=offsets < count, other=-1)
    item = offsets
    if order is not None:
        item = tl.load(order + offsets, mask=tile_keys >= 0, other=0)
    return tile_keys, item.to(tl.int64), tl.minimum(count - tl.program_id(0) // per_tile * _TILE, _TILE)


@triton.jit
def _locate_factors(tile_keys, index, table, addresses, inputs, width, kind: tl.constexpr):
    """Returns the mask of the tile's items that have the key at `index`, a pointer to that key's A, and its rank.

    The rank is 0 unless `index` is the first item with that key, so that each key is applied once.
    """
    indices = tl.arange(0, _TILE)
    key = tl.sum(tl.where(indices == index, tile_keys, 0), 0)
    is_first = (key >= 0) & (tl.min(tl.where(tile_keys == key, indices, _TILE), 0) == index)
    slot = tl.maximum(key, 0) & 0xFFFF
    entry = table + 2 * (slot * _PARTS + tl.program_id(1))
    rank = tl.multiple_of(tl.load(entry + 1, mask=is_first, other=0), _TILE)
    start = tl.load(entry) + (tl.maximum(key, 0) >> 16) * rank * (inputs + tl.cdiv(width, _TILE) * _TILE)
    a = tl.multiple_of(tl.load(addresses + slot).to(tl.pointer_type(kind)) + start, 16)
    return (tile_keys == key)[:, None], a, rank.to(tl.int32)


@triton.jit
def _part_columns(first, second, third, fourth):
    """Returns the first column and the width of this program's part of a fused product, given the parts' widths."""
    part = tl.program_id(1)
    start = tl.where(part > 0, first, 0) + tl.where(part > 1, second, 0) + tl.where(part > 2, third, 0)
    return start, tl.where(part == 0, first, tl.where(part == 1, second, tl.where(part == 2, third, fourth)))


@triton.jit(do_not_specialize=["count", "per_tile", "per_row", "first_token"], do_not_specialize_on_alignment=["keys"])
def shrink_kernel(
    x, shrunk, keys, order, table, addresses, count, per_tile, per_row, first_token, stride,
    inputs, first, second, third, fourth,
    KIND: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, MAX_RANK: tl.constexpr,
):  # fmt: skip
    """Writes x times A to `shrunk`, which is float32 [items, parts, splits, MAX_RANK].

    With TOKENS, `x` holds token ids, each of which stands for a one-hot input.
    """
    tile_keys, item, size = _load_tile(keys, order, count, per_tile)
    _, width = _part_columns(first, second, third, fourth)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    target = shrunk + ((item[:, None] * tl.num_programs(1) + tl.program_id(1)) * splits + split) * MAX_RANK
    for index in range(tl.program_id(0) % per_tile, size, per_tile):
        live, a, rank = _locate_factors(tile_keys, index, table, addresses, inputs, width, KIND)
        for low in range(0, rank, _TILE):
            j = (low + tl.arange(0, _TILE)).to(tl.int64)[None, :]
            if TOKENS:
                token = tl.load(x + item[:, None], mask=live, other=0) - first_token
                sums = tl.load(a + j * inputs + token, mask=live & (token >= 0) & (token < inputs), other=0.0)
                sums = sums.to(tl.float32)
            else:
                sums = tl.zeros((_TILE, _TILE), tl.float32)
                for start in range(split * DEPTH, stride, splits * DEPTH):
                    k = start + tl.arange(0, DEPTH)
                    row = x + item[:, None] // per_row * stride
                    left = tl.load(row + k[None, :], mask=live & (k[None, :] < stride), other=0.0)
                    right = tl.load(a + j * inputs + k[:, None], mask=k[:, None] < stride, other=0.0)
                    sums = tl.dot(left, right, sums, input_precision="ieee")
            tl.store(target + j, sums, mask=live)


@triton.jit(do_not_specialize=["count", "per_tile", "splits"], do_not_specialize_on_alignment=["keys"])
def expand_kernel(
    out, shrunk, keys, order, table, addresses, count, per_tile, splits, inputs, first, second, third, fourth,
    KIND: tl.constexpr, COLUMNS: tl.constexpr, MAX_RANK: tl.constexpr,
):  # fmt: skip
    """Sums the splits of `shrunk`, multiplies by B, and adds the result to `out`."""
    tile_keys, item, size = _load_tile(keys, order, count, per_tile)
    start, width = _part_columns(first, second, third, fourth)
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    source = shrunk + (item[:, None] * tl.num_programs(1) + tl.program_id(1)) * splits * MAX_RANK
    for index in range(tl.program_id(0) % per_tile, tl.where(tl.program_id(2) * COLUMNS < width, size, 0), per_tile):
        live, a, rank = _locate_factors(tile_keys, index, table, addresses, inputs, width, KIND)
        if rank > 0:
            sums = tl.zeros((_TILE, COLUMNS), tl.float32)
            for low in range(0, rank, _TILE):
                j = low + tl.arange(0, _TILE)
                left = tl.zeros((_TILE, _TILE), tl.float32)
                for split in range(splits):
                    left += tl.load(source + split * MAX_RANK + j[None, :], mask=live, other=0.0)
                right = tl.load(a + (inputs + column) * rank + j[:, None], mask=column < width, other=0.0)
                sums = tl.dot(left.to(KIND), right, sums, input_precision="ieee")
            target = out + item[:, None] * (first + second + third + fourth) + start + column
            mask = live & (column < width)
            tl.store(target, (tl.load(target, mask=mask, other=0.0) + sums).to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["count", "first"], do_not_specialize_on_alignment=["cells", "experts", "adapters"])
def moe_lora_keys_kernel(
    pairs, slots, cells, experts, adapters, keys, count, first, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """Writes the key of each token-expert pair. `pairs` is as `sort_kernel` lists them, with -1 after the last."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pair = tl.load(pairs + offsets, mask=offsets < count, other=-1)
    local_slot = tl.load(slots + pair, mask=pair >= 0, other=0) - first
    is_resident = tl.load(cells + local_slot, mask=pair >= 0, other=-1) >= 0
    adapter = tl.load(adapters + pair // TOP_K, mask=is_resident, other=-1)
    expert = tl.load(experts + local_slot, mask=is_resident, other=0)
    tl.store(keys + offsets, tl.where(adapter < 0, -1, adapter + (expert << 16)), mask=offsets < count)


def apply_lora(
    launch: KernelLauncher,
    out: Tensor,
    x: Tensor,
    updates: LoraBatch,
    items: LoraItems,
    dtype: torch.dtype,
    first_token: int = 0,
) -> None:
    """Adds each item's LoRA update to its row of `out`, which is contiguous.

    `x` is an activation, or for an embedding int32 token ids, of which this rank's vocabulary begins at `first_token`.
    """
    count = len(items.keys)
    parts = len(updates.widths)
    is_embedding = not x.is_floating_point()
    if not count:
        return
    splits = 1 if is_embedding or items.order is not None else _SPLITS
    per_tile = min(PAD_MULTIPLE, count) if count <= _SMALL_BATCH_ITEMS else 1  # programs for each tile
    shrunk = torch.empty(count * parts * splits * updates.max_rank, dtype=torch.float32, device=out.device)
    common_args = (shrunk, items.keys, items.order, updates.table, updates.addresses, count, per_tile)
    programs = triton.cdiv(count, PAD_MULTIPLE) * per_tile
    kind = triton_dtype(dtype)
    launch(
        shrink_kernel, (programs, parts, splits), x, *common_args, items.per_row, first_token, updates.inputs,
        *updates.kernel_sizes, KIND=kind, TOKENS=is_embedding, DEPTH=_DEPTH_BYTES // dtype.itemsize,
        MAX_RANK=updates.max_rank, num_warps=2,
    )  # fmt: skip
    grid = (programs, parts, triton.cdiv(max(updates.widths), _COLUMNS))
    launch(
        expand_kernel, grid, out, *common_args, splits, *updates.kernel_sizes, KIND=kind, COLUMNS=_COLUMNS,
        MAX_RANK=updates.max_rank,
    )  # fmt: skip
