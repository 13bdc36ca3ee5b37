"""What adapters add to a product, in two kernels: x times A, then that times B.

An *item* is a row, or a pair of a row and an expert. Its *key* is its adapter's slot, plus its expert above the low
16 bits; or -1. Items are taken 16 at a time, and those of them with one key are multiplied together. Ranks are read
from the table as the kernels run, and no tile depends on the batch, so neither does an item's result.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.lora import MAX_LORA_PARTS, LoraBatch
from shoal.kernels.interface.shapes import MAX_LORA_RANK, PAD_MULTIPLE

_PARTS = tl.constexpr(MAX_LORA_PARTS)
_TILE = tl.constexpr(PAD_MULTIPLE)
_MAX_RANK = tl.constexpr(MAX_LORA_RANK)
_FEW = 512  # up to this many items, each key of a tile has a program of its own
_SPLITS = 4  # of a row's inputs. Pairs are many enough without
_DEPTH_BYTES, _COLUMNS = 512, 256


@dataclass(frozen=True)
class LoraItems:
    keys: Tensor
    order: Tensor | None = None  # the item that each key is for, unless they are in order
    per_row: int = 1  # that read one row of the input


@triton.jit
def _tile(keys, order, count, lanes):
    """Its keys, its items, and how many there are."""
    at = tl.program_id(0) // lanes * _TILE + tl.arange(0, _TILE)
    own = tl.load(keys + at, mask=at < count, other=-1)
    item = at
    if order is not None:
        item = tl.load(order + at, mask=own >= 0, other=0)
    return own, item.to(tl.int64), tl.minimum(count - tl.program_id(0) // lanes * _TILE, _TILE)


@triton.jit
def _factors(own, place, table, addresses, inputs, width, kind: tl.constexpr):
    """The rows that have the key at `place`, and its A and rank. The rank is 0 unless `place` is the first of them."""
    nth = tl.arange(0, _TILE)
    key = tl.sum(tl.where(nth == place, own, 0), 0)
    leads = (key >= 0) & (tl.min(tl.where(own == key, nth, _TILE), 0) == place)
    slot = tl.maximum(key, 0) & 0xFFFF
    entry = table + 2 * (slot * _PARTS + tl.program_id(1))
    rank = tl.multiple_of(tl.load(entry + 1, mask=leads, other=0), _TILE)
    start = tl.load(entry) + (tl.maximum(key, 0) >> 16) * rank * (inputs + tl.cdiv(width, _TILE) * _TILE)
    a = tl.multiple_of(tl.load(addresses + slot).to(tl.pointer_type(kind)) + start, 16)
    return (own == key)[:, None], a, rank.to(tl.int32)


@triton.jit
def _part(first, second, third, fourth):
    """Its first column, and its width."""
    part = tl.program_id(1)
    start = tl.where(part > 0, first, 0) + tl.where(part > 1, second, 0) + tl.where(part > 2, third, 0)
    return start, tl.where(part == 0, first, tl.where(part == 1, second, tl.where(part == 2, third, fourth)))


@triton.jit(do_not_specialize=["count", "lanes", "per_row", "first_token"], do_not_specialize_on_alignment=["keys"])
def shrink_kernel(
    x, narrow, keys, order, table, addresses, count, lanes, per_row, first_token, stride,
    inputs, first, second, third, fourth,
    KIND: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`narrow` is float32 [items, parts, splits, MAX_RANK]. With TOKENS, `x` names the one input that is not zero."""
    own, item, size = _tile(keys, order, count, lanes)
    _, width = _part(first, second, third, fourth)
    split, splits = tl.program_id(2), tl.num_programs(2)
    to = narrow + ((item[:, None] * tl.num_programs(1) + tl.program_id(1)) * splits + split) * _MAX_RANK
    for place in range(tl.program_id(0) % lanes, size, lanes):
        live, a, rank = _factors(own, place, table, addresses, inputs, width, KIND)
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
            tl.store(to + j, sums, mask=live)


@triton.jit(do_not_specialize=["count", "lanes", "splits"], do_not_specialize_on_alignment=["keys"])
def expand_kernel(
    out, narrow, keys, order, table, addresses, count, lanes, splits, inputs, first, second, third, fourth,
    KIND: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    own, item, size = _tile(keys, order, count, lanes)
    start, width = _part(first, second, third, fourth)
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    source = narrow + (item[:, None] * tl.num_programs(1) + tl.program_id(1)) * splits * _MAX_RANK
    for place in range(tl.program_id(0) % lanes, tl.where(tl.program_id(2) * COLUMNS < width, size, 0), lanes):
        live, a, rank = _factors(own, place, table, addresses, inputs, width, KIND)
        if rank > 0:
            sums = tl.zeros((_TILE, COLUMNS), tl.float32)
            for low in range(0, rank, _TILE):
                j = low + tl.arange(0, _TILE)
                left = tl.zeros((_TILE, _TILE), tl.float32)
                for split in range(splits):
                    left += tl.load(source + split * _MAX_RANK + j[None, :], mask=live, other=0.0)
                right = tl.load(a + (inputs + column) * rank + j[:, None], mask=column < width, other=0.0)
                sums = tl.dot(left.to(KIND), right, sums, input_precision="ieee")
            to, mask = out + item[:, None] * (first + second + third + fourth) + start + column, live & (column < width)
            tl.store(to, (tl.load(to, mask=mask, other=0.0) + sums).to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["count", "first"], do_not_specialize_on_alignment=["cells", "experts", "adapters"])
def moe_lora_keys_kernel(
    pairs, slots, cells, experts, adapters, keys, count, first, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """For pairs as `sort_kernel` lists them, with -1 after the last."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pair = tl.load(pairs + at, mask=at < count, other=-1)
    own = tl.load(slots + pair, mask=pair >= 0, other=0) - first
    here = tl.load(cells + own, mask=pair >= 0, other=-1) >= 0
    adapter = tl.load(adapters + pair // TOP_K, mask=here, other=-1)
    expert = tl.load(experts + own, mask=here, other=0)
    tl.store(keys + at, tl.where(adapter < 0, -1, adapter + (expert << 16)), mask=at < count)


def apply_lora(
    launch: KernelLauncher,
    out: Tensor,
    x: Tensor,
    updates: LoraBatch,
    items: LoraItems,
    dtype: torch.dtype,
    first_token: int = 0,
) -> None:
    """`out` is contiguous, with a row for each item. `x` is an activation, or int32 tokens."""
    count, parts, tokens = len(items.keys), len(updates.widths), not x.is_floating_point()
    if not count:
        return
    splits, lanes = (
        1 if tokens or items.order is not None else _SPLITS,
        min(PAD_MULTIPLE, count) if count <= _FEW else 1,
    )
    narrow = torch.empty(count * parts * splits * MAX_LORA_RANK, dtype=torch.float32, device=out.device)
    shared = (narrow, items.keys, items.order, updates.table, updates.addresses, count, lanes)
    programs, kind = triton.cdiv(count, PAD_MULTIPLE) * lanes, getattr(tl, str(dtype).removeprefix("torch."))
    launch(
        shrink_kernel, (programs, parts, splits), x, *shared, items.per_row, first_token, updates.inputs,
        *updates.kernel_sizes, KIND=kind, TOKENS=tokens, DEPTH=_DEPTH_BYTES // dtype.itemsize, num_warps=2,
    )  # fmt: skip
    grid = (programs, parts, triton.cdiv(max(updates.widths), _COLUMNS))
    launch(expand_kernel, grid, out, *shared, splits, *updates.kernel_sizes, KIND=kind, COLUMNS=_COLUMNS)
