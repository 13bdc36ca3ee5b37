"""Sampling and scoring, one program for each row. reference/sampling.py is the specification.

The noise bits are those of every other backend. The race is run in float32, so it can differ from
theirs only where two noisy scores agree to about one part in a million.
"""

import triton
import triton.language as tl

BLOCK = 4096
WARPS = 16


@triton.jit
def _block(row, start, size, BLOCK: tl.constexpr):
    token = start + tl.arange(0, BLOCK)
    return token, tl.load(row + token, mask=token < size, other=-float("inf"))


@triton.jit
def _winner(values, tokens, size):
    """The best of the lanes, and the lowest token that has it."""
    best = tl.max(values, 0)
    return best, tl.min(tl.where(values == best, tokens, size), 0)


@triton.jit
def _survey(row, size, BLOCK: tl.constexpr):
    """The largest logit, +inf if any is NaN; its first token; and the smallest finite logit."""
    tops, favourites = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    bottoms = tl.full((BLOCK,), float("inf"), tl.float32)
    for start in range(0, size, BLOCK):
        token, x = _block(row, start, size, BLOCK)
        x = tl.where(x != x, float("inf"), x)
        tops, favourites = tl.maximum(tops, x), tl.where(x > tops, token, favourites)
        bottoms = tl.minimum(bottoms, tl.where(x > -float("inf"), x, float("inf")))
    top, favourite = _winner(tops, favourites, size)
    return top, favourite, tl.min(bottoms, 0)


@triton.jit
def _weigh(row, size, pivot, top, inverse, BLOCK: tl.constexpr):
    """The sum of exp((x - top) * inverse) over the logits from `pivot` up, which with an inverse of 0
    is their count; the smallest of them; and the largest of the rest."""
    sums = tl.zeros((BLOCK,), tl.float32)
    above, below = tl.full((BLOCK,), float("inf"), tl.float32), tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, size, BLOCK):
        _, x = _block(row, start, size, BLOCK)
        sums += tl.where(x >= pivot, tl.exp((tl.maximum(x, pivot) - top) * inverse), 0.0)
        above = tl.minimum(above, tl.where(x >= pivot, x, float("inf")))
        below = tl.maximum(below, tl.where(x >= pivot, -float("inf"), x))
    return tl.sum(sums, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _threshold(row, size, low, top, inverse, target, BLOCK: tl.constexpr):
    """The highest logit from which up `_weigh` reaches `target`, or `low` if none does. The bounds
    land on logits that occur, so the bisection ends after about ten passes."""
    high = top
    while low < high:
        middle = low * 0.5 + high * 0.5
        weight, above, below = _weigh(row, size, tl.where(middle > low, middle, high), top, inverse, BLOCK)
        low, high = tl.where(weight >= target, above, low), tl.where(weight >= target, high, below)
    return low


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * tl.full((), 0x7FEB352D, tl.uint32)
    x = (x ^ (x >> 15)) * tl.full((), 0x846CA68B, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _gumbel_noise(token, key):
    bits = _mix(_mix(token.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    uniform = (bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10
    rest = ((bits ^ tl.full((), 0xFFFFFFFF, tl.uint32)).to(tl.float32) + 0.5) * 2.3283064365386963e-10
    # -log(1 - u). Small values give the large noise, and there the series keeps its precision.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform / 5))))
    return -tl.log(tl.where(uniform < 0.05, series, -tl.log(rest)))


@triton.jit
def sample_kernel(logits, settings, keys, out, stride, size, BLOCK: tl.constexpr):
    r = tl.program_id(0).to(tl.int64)
    row, own = logits + r * stride, settings + 4 * r
    temperature, top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    top, chosen, floor = _survey(row, size, BLOCK)
    finite = tl.abs(top) < float("inf")
    if finite & (temperature > 0):
        inverse = 1 / temperature
        if (top_k > 0) & (top_k < size):
            floor = _threshold(row, size, floor, top, 0.0, top_k, BLOCK)
        if top_p < 1:
            mass, _above, _below = _weigh(row, size, floor, top, inverse, BLOCK)
            floor = _threshold(row, size, floor, top, inverse, top_p * mass, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, tl.minimum(top + temperature * tl.log(min_p), top))
        key = tl.load(keys + r)
        bests, leaders = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, size, BLOCK):
            token, x = _block(row, start, size, BLOCK)
            noisy = tl.where(x >= floor, (x - top) * inverse + _gumbel_noise(token, key), -float("inf"))
            bests, leaders = tl.maximum(bests, noisy), tl.where(noisy > bests, token, leaders)
        _best, chosen = _winner(bests, leaders, size)
    tl.store(out + r, tl.where(finite, chosen, -1))


@triton.jit(do_not_specialize=["alternatives"])
def score_kernel(logits, tokens, logprobs, ids, stride, size, alternatives, BLOCK: tl.constexpr):
    r = tl.program_id(0).to(tl.int64)
    row, first = logits + r * stride, r * (1 + alternatives)
    own = tl.load(row + tl.load(tokens + r))
    top, token, _bottom = _survey(row, size, BLOCK)
    sums, higher = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, size, BLOCK):
        _tokens, x = _block(row, start, size, BLOCK)
        sums, higher = sums + tl.exp(x - top), higher + (x > own).to(tl.int32)
    normaliser = top + tl.log(tl.sum(sums, 0))
    tl.store(logprobs + first, own - normaliser)
    tl.store(ids + first, tl.sum(higher, 0) + 1)

    value = top
    for place in range(1, alternatives + 1):
        tl.store(logprobs + first + place, value - normaliser)
        tl.store(ids + first + place, tl.minimum(token, size - 1))
        if place < alternatives:
            bests, leaders = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32) + size
            for start in range(0, size, BLOCK):
                other, x = _block(row, start, size, BLOCK)
                follows = (x < value) | ((x == value) & (other > token))
                better = follows & (other < size) & ((x > bests) | (leaders == size))
                bests, leaders = tl.where(better, x, bests), tl.where(better, other, leaders)
            value, token = _winner(bests, leaders, size)
