"""Triton functions with which one program picks the best of many scores, the earlier first among equals."""

import triton
import triton.language as tl

_LAST = tl.constexpr(2**31 - 1)


@triton.jit
def _ranks(scores, at, count):
    """Returns int32 numbers that are ordered as the scores are, with NaN above all."""
    own = tl.load(scores + at, at < count, 0.0)
    bits = tl.where(own == own, own, float("inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & _LAST), bits)


@triton.jit
def _count_reaching(scores, count, threshold, BLOCK: tl.constexpr):
    reached = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        reached += ((_ranks(scores, at, count) >= threshold) & (at < count)).to(tl.int32)
    return tl.sum(reached, 0)


@triton.jit
def find_threshold(scores, count, wanted, BLOCK: tl.constexpr):
    """Returns the highest rank that `wanted` of the scores reach, and how many of those that equal it are wanted."""
    threshold = tl.full((), -_LAST - 1, tl.int64)
    for bit in range(32):
        higher = threshold + (tl.full((), 1, tl.int64) << (31 - bit))
        threshold = tl.where(_count_reaching(scores, count, higher.to(tl.int32), BLOCK) >= wanted, higher, threshold)
    return threshold.to(tl.int32), wanted - _count_reaching(scores, count, threshold.to(tl.int32) + 1, BLOCK)


@triton.jit
def pick_block(scores, candidate, count, threshold, equals, taken):
    """Picks among the next block of candidates. `taken` are picked, and `equals` more are wanted at the threshold.

    Returns which are picked, each one's place among all the picks, and the new `equals` and `taken`.
    """
    ranks = _ranks(scores, candidate, count)
    equal = ((ranks == threshold) & (candidate < count)).to(tl.int32)
    picked = ((ranks > threshold) & (candidate < count)) | ((equal > 0) & (tl.cumsum(equal, 0) <= equals))
    place = taken + tl.cumsum(picked.to(tl.int32), 0) - 1
    return picked, place, equals - tl.sum(equal, 0), taken + tl.sum(picked.to(tl.int32), 0)
