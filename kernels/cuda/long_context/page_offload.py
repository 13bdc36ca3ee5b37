"""Triton kernels that copy the pages which sparse attention selects from a KV pool in host memory to the GPU.

`DevicePageCache` describes the tables that they keep.
"""

import triton
import triton.language as tl

from shoal.kernels.cuda.attention.paged_kernels import count_sparse_rows_before


@triton.jit(do_not_specialize=["rows", "first_slot", "pool_pages", "num_slots", "max_pages"])
def assign_slots_kernel(
    page_to_slot, slot_to_page, last_used, counters, free_slots, lengths, lists, loads,
    positions, query_slots, slots, rows, first_slot, pool_pages, num_slots, max_pages,
    PAGE: tl.constexpr, AHEAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Assigns device slots to one KV head's selected pages, and makes `lists` point into the device cache.

    For each entry of `lists`, `loads` gets the host page to copy there, or -1. AHEAD marks a prefetch, which only fills
    slots.
    """
    head = tl.program_id(0).to(tl.int64)
    num_heads = tl.num_programs(0)
    offset = tl.arange(0, BLOCK)
    page_to_slot = page_to_slot + head * pool_pages
    slot_to_page = slot_to_page + head * num_slots
    last_used = last_used + head * num_slots
    free_slots = free_slots + head * num_slots
    counters += 4 * head
    call = (tl.load(counters) + 1).to(tl.int32)
    clock_hand = tl.load(counters + 1).to(tl.int32)
    # Forget the copies of pages that this step has written to.
    if not AHEAD:
        for start in range(0, rows, BLOCK):
            stored = tl.load(slots + start + offset, start + offset < rows, -1)
            tl.store(page_to_slot + stored // PAGE, 0, stored >= 0)
    tl.debug_barrier()

    # Mark the slots that already hold a selected page, so that they are not reused.
    list_index = 0
    num_selected = 0
    for row in range(rows):
        if tl.load(query_slots + row) >= 0:
            length = tl.load(lengths + tl.load(positions + row) // PAGE + 1)
            for start in range(0, length, BLOCK):
                inside = start + offset < length
                page = tl.load(lists + (list_index * num_heads + head) * max_pages + start + offset, inside, 0)
                entry = tl.load(page_to_slot + page, inside, 0)
                tl.store(last_used + entry - 1, call, entry > 0)
            list_index = list_index + 1
            num_selected = num_selected + length
    tl.debug_barrier()

    # List the other slots, starting from the clock hand.
    num_free = 0
    for start in range(0, num_slots, BLOCK):
        candidate = (clock_hand + start + offset) % num_slots
        free = (start + offset < num_slots) & (tl.load(last_used + candidate) != call)
        tl.store(free_slots + num_free + tl.cumsum(free.to(tl.int32), 0) - 1, candidate, free)
        num_free += tl.sum(free.to(tl.int32), 0)
    tl.debug_barrier()

    # Give each missing page a free slot. When none is left, the page goes to the staging area.
    list_index = 0
    num_used = 0
    num_copied = 0
    for row in range(rows):
        if tl.load(query_slots + row) >= 0:
            length = tl.load(lengths + tl.load(positions + row) // PAGE + 1)
            for start in range(0, length, BLOCK):
                inside = start + offset < length
                offsets = (list_index * num_heads + head) * max_pages + start + offset
                page = tl.load(lists + offsets, inside, 0)
                entry = tl.load(page_to_slot + page, inside, 1)
                index = num_used + tl.cumsum((entry == 0).to(tl.int32), 0) - 1
                gets_slot = (entry == 0) & (index < num_free)
                slot = tl.load(free_slots + index, gets_slot, 0)
                old_page = tl.load(slot_to_page + slot, gets_slot, 0) - 1
                evicted = tl.load(page_to_slot + old_page, old_page >= 0, 0) == slot + 1
                tl.debug_barrier()
                tl.store(page_to_slot + old_page, 0, gets_slot & evicted)
                tl.store(page_to_slot + page, slot + 1, gets_slot)
                tl.store(slot_to_page + slot, page + 1, gets_slot)
                needs_copy = gets_slot if AHEAD else entry == 0
                tl.store(
                    lists + offsets,
                    tl.where(gets_slot, first_slot + slot, tl.where(entry > 0, first_slot + entry - 1, page)),
                    inside,
                )
                tl.store(loads + offsets, tl.where(needs_copy, page, -1), inside)
                num_used = num_used + tl.sum(gets_slot.to(tl.int32), 0)
                num_copied = num_copied + tl.sum(needs_copy.to(tl.int32), 0)
                tl.debug_barrier()
            list_index += 1
    tl.store(counters, tl.load(counters) + 1)
    tl.store(counters + 1, (tl.load(free_slots + num_used - 1, num_used > 0, clock_hand - 1) + 1) % num_slots)
    tl.store(counters + 2, tl.load(counters + 2) + (0 if AHEAD else num_selected))
    tl.store(counters + 3, tl.load(counters + 3) + num_copied)


@triton.jit
def _copy_page(
    host_cache,
    device_cache,
    source,
    target,
    head,
    KV: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Copies one KV head's part of a page from the host to the device. A page is [RUNS, KV, RUN]."""
    for start in range(0, RUNS * RUN, BLOCK):
        i = start + tl.arange(0, BLOCK)
        offsets = (i // RUN * KV + head) * RUN + i % RUN
        page_elements = RUNS * KV * RUN
        values = tl.load(host_cache + source.to(tl.int64) * page_elements + offsets, i < RUNS * RUN)
        tl.store(device_cache + target.to(tl.int64) * page_elements + offsets, values, i < RUNS * RUN)


@triton.jit(do_not_specialize=["max_pages"])
def load_pages_kernel(
    host_cache, device_cache, lengths, lists, loads, positions, query_slots, max_pages,
    PAGE: tl.constexpr, KV: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Makes this program's share of the copies that `loads` lists for one token and one KV head."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    if tl.load(query_slots + row) >= 0:
        list_start = (count_sparse_rows_before(query_slots, row).to(tl.int64) * KV + head) * max_pages
        for index in range(
            tl.program_id(2), tl.load(lengths + tl.load(positions + row) // PAGE + 1), tl.num_programs(2)
        ):
            page = tl.load(loads + list_start + index)
            if page >= 0:
                _copy_page(
                    host_cache, device_cache, page, tl.load(lists + list_start + index), head, KV, RUNS, RUN, BLOCK
                )


@triton.jit
def stage_pages_kernel(
    host_cache, device_cache, page_list, KV: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr
):
    """Copies pages to the staging area, where each keeps its number. `page_list` is a count and then the pages."""
    for index in range(tl.program_id(0), tl.load(page_list), tl.num_programs(0)):
        page = tl.load(page_list + 1 + index)
        _copy_page(host_cache, device_cache, page, page, tl.program_id(1), KV, RUNS, RUN, BLOCK)
