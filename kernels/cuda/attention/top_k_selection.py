"""Triton functions with which one program picks the best of many scores, the earlier first among equals."""

import triton
import triton.language as tl

_INT32_MAX = tl.constexpr(2**31 - 1)


@triton.jit
def _sort_keys(scores, offsets, count):
    """Returns int32 numbers that are ordered as the scores are, with NaN above all."""
    values = tl.load(scores + offsets, offsets < count, 0.0)
    bits = tl.where(values == values, values, float("inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & _INT32_MAX), bits)


@triton.jit
def _count_reaching(scores, count, threshold, BLOCK: tl.constexpr):
    """Counts the scores whose sort key is at least `threshold`."""
    reached = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        reached += ((_sort_keys(scores, offsets, count) >= threshold) & (offsets < count)).to(tl.int32)
    return tl.sum(reached, 0)


@triton.jit
def find_threshold(scores, count, k, BLOCK: tl.constexpr):
    """Returns the sort key of the k-th best score, and how many of the scores that equal it are to be picked."""
    threshold = tl.full((), -_INT32_MAX - 1, tl.int64)
    for bit in range(32):
        higher = threshold + (tl.full((), 1, tl.int64) << (31 - bit))
        threshold = tl.where(_count_reaching(scores, count, higher.to(tl.int32), BLOCK) >= k, higher, threshold)
    return threshold.to(tl.int32), k - _count_reaching(scores, count, threshold.to(tl.int32) + 1, BLOCK)


@triton.jit
def pick_block(scores, candidate, count, threshold, num_ties, num_picked):
    """Picks among the next block of candidates, given the counts of picks so far and of ties still to pick.

    Returns which are picked, each one's place among all the picks, and the new `num_ties` and `num_picked`.
    """
    sort_keys = _sort_keys(scores, candidate, count)
    equal = ((sort_keys == threshold) & (candidate < count)).to(tl.int32)
    picked = ((sort_keys > threshold) & (candidate < count)) | ((equal > 0) & (tl.cumsum(equal, 0) <= num_ties))
    place = num_picked + tl.cumsum(picked.to(tl.int32), 0) - 1
    return picked, place, num_ties - tl.sum(equal, 0), num_picked + tl.sum(picked.to(tl.int32), 0)
