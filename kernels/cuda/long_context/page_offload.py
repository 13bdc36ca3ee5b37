"""Copies of listed pages, from a pool in host memory. `Near` has the terms."""

import triton
import triton.language as tl

from shoal.kernels.cuda.attention.paged_kernels import count_sparse_rows_before


@triton.jit(do_not_specialize=["rows", "first", "pool", "size", "longest"])
def assign_slots_kernel(
    homes, tenants, marks, counts, spare, lengths, lists, loads, positions, places, slots,
    rows, first, pool, size, longest, PAGE: tl.constexpr, AHEAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one KV head, with `size` slots. Beside each entry, `loads` gets the page to copy there, or -1."""
    head, kv, lane = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.arange(0, BLOCK)
    homes, tenants, marks, spare = homes + head * pool, tenants + head * size, marks + head * size, spare + head * size
    counts += 4 * head
    call, hand = (tl.load(counts) + 1).to(tl.int32), tl.load(counts + 1).to(tl.int32)
    if not AHEAD:
        for start in range(0, rows, BLOCK):
            stored = tl.load(slots + start + lane, start + lane < rows, -1)
            tl.store(homes + stored // PAGE, 0, stored >= 0)
    tl.debug_barrier()

    line, listed = 0, 0
    for row in range(rows):
        if tl.load(places + row) >= 0:
            length = tl.load(lengths + tl.load(positions + row) // PAGE + 1)
            for start in range(0, length, BLOCK):
                inside = start + lane < length
                page = tl.load(lists + (line * kv + head) * longest + start + lane, inside, 0)
                home = tl.load(homes + page, inside, 0)
                tl.store(marks + home - 1, call, home > 0)
            line, listed = line + 1, listed + length
    tl.debug_barrier()

    spares = 0
    for start in range(0, size, BLOCK):
        tried = (hand + start + lane) % size
        free = (start + lane < size) & (tl.load(marks + tried) != call)
        tl.store(spare + spares + tl.cumsum(free.to(tl.int32), 0) - 1, tried, free)
        spares += tl.sum(free.to(tl.int32), 0)
    tl.debug_barrier()

    line, used, copied = 0, 0, 0
    for row in range(rows):
        if tl.load(places + row) >= 0:
            length = tl.load(lengths + tl.load(positions + row) // PAGE + 1)
            for start in range(0, length, BLOCK):
                inside, at = start + lane < length, (line * kv + head) * longest + start + lane
                page = tl.load(lists + at, inside, 0)
                home = tl.load(homes + page, inside, 1)
                nth = used + tl.cumsum((home == 0).to(tl.int32), 0) - 1
                housed = (home == 0) & (nth < spares)
                slot = tl.load(spare + nth, housed, 0)
                before = tl.load(tenants + slot, housed, 0) - 1
                evicted = tl.load(homes + before, before >= 0, 0) == slot + 1
                tl.debug_barrier()
                tl.store(homes + before, 0, housed & evicted)
                tl.store(homes + page, slot + 1, housed)
                tl.store(tenants + slot, page + 1, housed)
                wanted = housed if AHEAD else home == 0
                tl.store(lists + at, tl.where(housed, first + slot, tl.where(home > 0, first + home - 1, page)), inside)
                tl.store(loads + at, tl.where(wanted, page, -1), inside)
                used, copied = used + tl.sum(housed.to(tl.int32), 0), copied + tl.sum(wanted.to(tl.int32), 0)
                tl.debug_barrier()
            line += 1
    tl.store(counts, tl.load(counts) + 1)
    tl.store(counts + 1, (tl.load(spare + used - 1, used > 0, hand - 1) + 1) % size)
    tl.store(counts + 2, tl.load(counts + 2) + (0 if AHEAD else listed))
    tl.store(counts + 3, tl.load(counts + 3) + copied)


@triton.jit
def _copy(
    far, near, source, target, head, KV: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr
):
    """A page is [RUNS, KV, RUN]."""
    for start in range(0, RUNS * RUN, BLOCK):
        i = start + tl.arange(0, BLOCK)
        at, size = (i // RUN * KV + head) * RUN + i % RUN, RUNS * KV * RUN
        numbers = tl.load(far + source.to(tl.int64) * size + at, i < RUNS * RUN)
        tl.store(near + target.to(tl.int64) * size + at, numbers, i < RUNS * RUN)


@triton.jit(do_not_specialize=["longest"])
def load_pages_kernel(
    far, near, lengths, lists, loads, positions, places, longest,
    PAGE: tl.constexpr, KV: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    if tl.load(places + row) >= 0:
        own = (count_sparse_rows_before(places, row).to(tl.int64) * KV + head) * longest
        for nth in range(tl.program_id(2), tl.load(lengths + tl.load(positions + row) // PAGE + 1), tl.num_programs(2)):
            page = tl.load(loads + own + nth)
            if page >= 0:
                _copy(far, near, page, tl.load(lists + own + nth), head, KV, RUNS, RUN, BLOCK)


@triton.jit
def stage_pages_kernel(far, near, roll, KV: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr):
    for nth in range(tl.program_id(0), tl.load(roll), tl.num_programs(0)):
        page = tl.load(roll + 1 + nth)
        _copy(far, near, page, page, tl.program_id(1), KV, RUNS, RUN, BLOCK)
