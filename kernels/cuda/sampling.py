"""Samples tokens and computes logprobs, in two launches each. reference/sampling.py is the specification.

A token is drawn by the Gumbel-max method: a *race*, won by the highest sum of a scaled logit and its noise.

The first launch spreads each row over the GPU, and summarizes every *group* of 128 consecutive tokens.
The second has a program for each row, which reads the summaries and then only the groups that can change the result:

- At least k logits reach the k-th largest of the groups' maxima, so the bisection for top-k's threshold reads about k
  groups in each step. Only a top-k near the count of groups, or above it, makes it read the whole row each time.
- Top-p needs no threshold. The winner of the race stands if the tokens above it hold less than the nucleus's mass.
  Otherwise the race is run again among those tokens. That takes at most 1 + ln(1 / top_p) races on average.
- Each of a row's most likely tokens takes one read of one group.

Probabilities are summed as 64-bit integers, so no result depends on the order of a sum. The noise bits are those of
every other backend. The race is run in float32, so it can differ from theirs only where two noisy scores, or a mass
and the nucleus's, agree to about one part in a million.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.cuda.runtime.launch import KernelLauncher

GROUP = tl.constexpr(128)

# These are the groups that a program reads at a time: to summarize, to sum and to race. They change no result.
_SUMMARY_TILE = tl.constexpr(16)
_SUM_TILE = tl.constexpr(32)
_RACE_TILE = tl.constexpr(16)

# A row's scratch memory has these fields, each with a 32-bit number for every group.
_TOP = tl.constexpr(0)  # the largest logit, or +inf if any is NaN
_MASS = tl.constexpr(1)  # the sum of exp((logit - the group's top) / temperature)
_BEST = tl.constexpr(2)  # in sampling: the best noisy score, relative to the group's top
_LEADER = tl.constexpr(3)  # in sampling: the logit that has that score
_LIST = tl.constexpr(4)  # in sampling: the int32 numbers of the groups that a pass is about to read
_SAMPLE_FIELDS = tl.constexpr(5)
_HIGHER = tl.constexpr(2)  # for logprobs: how many logits exceed that of the scored token
_LOGPROB_FIELDS = tl.constexpr(3)

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_UNIT = tl.constexpr(2.0**40)  # the top token's mass in fixed point, which leaves room for 8 million tokens
_SLACK = tl.constexpr(1e-3)  # a score that can win is within 27 of zero, so its rounding error is far smaller
_SMALL_TOP_K = tl.constexpr(64)  # up to here, so few groups race that their summaries need no noisy scores
_MAX_RACES = tl.constexpr(8)  # after this many rejected winners, top-p's threshold is found by bisection


@triton.jit
def _read_groups(row, size, group):
    """Reads a vector of groups as tokens and logits, each [groups, GROUP]. Logits past the row's end are -inf."""
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return token, tl.load(row + token, mask=token < size, other=-float("inf"))


@triton.jit
def _nan_as_inf(x):
    return tl.where(x != x, float("inf"), x)


@triton.jit
def _fixed_point(mass):
    return (mass * _UNIT).to(tl.int64)


@triton.jit
def _group_tops(x):
    """Returns each group's largest logit, and the logits less that one."""
    tops = tl.max(_nan_as_inf(x), 1)
    return tops, x - tl.maximum(tops, _LOWEST)[:, None]


@triton.jit
def _group_masses(scaled):
    return tl.sum(_fixed_point(tl.exp(scaled)), 1).to(tl.float32) * (1 / _UNIT)


@triton.jit
def _row_mass(masses, offsets):
    """Sums the groups' masses in fixed point. `offsets` is (each group's top - the row's top) / temperature."""
    return tl.sum(_fixed_point(masses * tl.exp(offsets)), 0).to(tl.float32)


@triton.jit
def _mix(x):
    """Hashes 32 bits to 32 bits."""
    x = (x ^ (x >> 16)) * tl.full((), 0x7FEB352D, tl.uint32)
    x = (x ^ (x >> 15)) * tl.full((), 0x846CA68B, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _gumbel_noise(token, key):
    """Returns each token's Gumbel noise, which depends only on the token id and the row's 64-bit `key`."""
    bits = _mix(_mix(token.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    uniform = (bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10
    rest = ((bits ^ tl.full((), 0xFFFFFFFF, tl.uint32)).to(tl.float32) + 0.5) * 2.3283064365386963e-10
    # -log(1 - u). Small values give the large noise, and there the series keeps its precision.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform / 5))))
    return -tl.log(tl.where(uniform < 0.05, series, -tl.log(rest)))


@triton.jit
def _inverse(temperature):
    """Returns 1 / temperature, kept positive and finite so that no product with it is NaN."""
    return tl.minimum(tl.maximum(1 / temperature, 2e-38), 3e38)


@triton.jit
def _has_top_k(top_k, size):
    return (top_k > 0) & (top_k < size)


@triton.jit
def _summarizes_noise(top_k, size):
    """Tells whether the summaries of a row that is not greedy include noisy scores."""
    return ~(_has_top_k(top_k, size) & (top_k <= _SMALL_TOP_K))


@triton.jit
def sample_summary_kernel(logits, settings, keys, scratch, stride, size):
    """Summarizes a tile of one row's groups. It writes only the fields that the row's settings need."""
    row_index = tl.program_id(0).to(tl.int64)
    groups = tl.cdiv(size, GROUP)
    group = tl.program_id(1) * _SUMMARY_TILE + tl.arange(0, _SUMMARY_TILE)
    summary = scratch + row_index * _SAMPLE_FIELDS * groups + group
    temperature = tl.load(settings + 4 * row_index)
    top_k = tl.load(settings + 4 * row_index + 1)
    top_p = tl.load(settings + 4 * row_index + 2)

    token, x = _read_groups(logits + row_index * stride, size, group)
    tops, relative = _group_tops(x)
    tl.store(summary + _TOP * groups, tops, mask=group < groups)
    if temperature > 0:
        scaled = relative * _inverse(temperature)
        if (top_p < 1) & ~_has_top_k(top_k, size):
            tl.store(summary + _MASS * groups, _group_masses(scaled), mask=group < groups)
        if _summarizes_noise(top_k, size):
            noisy = scaled + _gumbel_noise(token, tl.load(keys + row_index))
            bests = tl.max(noisy, 1)
            leaders = tl.max(tl.where(noisy == bests[:, None], x, -float("inf")), 1)
            tl.store(summary + _BEST * groups, bests, mask=group < groups)
            tl.store(summary + _LEADER * groups, leaders, mask=group < groups)


@triton.jit
def _list_groups(listed, wanted):
    """Writes the numbers of the wanted groups to `listed`, for the whole program to read, and returns their count."""
    flags = wanted.to(tl.int32)
    places = tl.cumsum(flags, 0) - 1
    tl.debug_barrier()  # every warp has finished with the list before this one
    tl.store(listed + places, tl.arange(0, wanted.shape[0]), mask=wanted)
    tl.debug_barrier()
    return tl.sum(flags, 0)


@triton.jit
def _read_listed(row, size, listed, start, count, TILE: tl.constexpr):
    """Reads a tile of the listed groups. A group past the row's end stands in for those past the list's end."""
    place = start + tl.arange(0, TILE)
    return _read_groups(row, size, tl.load(listed + place, mask=place < count, other=tl.cdiv(size, GROUP)))


@triton.jit
def _passes(x, pivot, STRICT: tl.constexpr):
    """Returns which of `x` reach the pivot, or with STRICT exceed it."""
    return x > pivot if STRICT else x >= pivot


@triton.jit
def _measure_from_pivot(row, size, listed, tops, pivot, top, inverse, STRICT: tl.constexpr = False):
    """Measures the logits from a finite `pivot` up, or with STRICT those above it.

    Returns their mass in fixed point, or their count if `inverse` is None; the smallest of them; and the largest of the
    other logits.
    """
    wanted = _passes(tops, pivot, STRICT)
    count = _list_groups(listed, wanted)
    sums = tl.zeros((_SUM_TILE, GROUP), tl.int32 if inverse is None else tl.int64)
    above = tl.full((_SUM_TILE, GROUP), float("inf"), tl.float32)
    below = tl.full((_SUM_TILE, GROUP), -float("inf"), tl.float32)
    for start in range(0, count, _SUM_TILE):
        _, x = _read_listed(row, size, listed, start, count, _SUM_TILE)
        inside = _passes(x, pivot, STRICT)
        if inverse is None:
            sums += inside.to(tl.int32)
        else:
            sums += _fixed_point(tl.where(inside, tl.exp((x - top) * inverse), 0.0))
        above = tl.minimum(above, tl.where(inside, x, float("inf")))
        below = tl.maximum(below, tl.where(inside, -float("inf"), x))
    unread = tl.max(tl.where(wanted, -float("inf"), tops), 0)
    return tl.sum(sums).to(tl.float32), tl.min(above), tl.maximum(tl.max(below), unread)


@triton.jit
def _middle(low, high):
    """Returns a pivot that is above `low` and at most `high`."""
    middle = low * 0.5 + high * 0.5
    return tl.where((middle > low) & (middle < high), middle, high)


@triton.jit
def _bisect_threshold(row, size, listed, tops, low, top, inverse, target):
    """Returns the highest logit from which up `_measure_from_pivot` reaches `target`, or `low` if none above it does.

    The bounds of the bisection land on logits that occur, so it takes about log2 of the logits between them in steps.
    """
    high = top
    while low < high:
        weight, above, below = _measure_from_pivot(row, size, listed, tops, _middle(low, high), top, inverse)
        low = tl.where(weight >= target, above, low)
        high = tl.where(weight >= target, high, below)
    return low


@triton.jit
def _kth_largest(values, top, k):
    """Finds the k-th largest of a vector whose largest is `top`. It is the lowest float if fewer are finite."""
    low = tl.full((), _LOWEST, tl.float32)
    high = top
    while low < high:
        inside = values >= _middle(low, high)
        if tl.sum(inside.to(tl.int32), 0) >= k:
            low = tl.min(tl.where(inside, values, float("inf")), 0)
        else:
            high = tl.max(tl.where(inside, -float("inf"), values), 0)
    return low


@triton.jit
def _race(row, size, listed, tops, bests, leaders, floor, top, inverse, key):
    """Returns the token with the best noisy score among the logits from `floor` up, and the lowest among equals.

    A group is read unless an allowed leader of another group clearly beats every token in it.
    """
    reached = tl.max(tl.where(leaders >= floor, bests, -float("inf")), 0)
    count = _list_groups(listed, (tops >= floor) & (bests >= reached - _SLACK))
    scores = tl.full((_RACE_TILE, GROUP), -float("inf"), tl.float32)
    tokens = tl.zeros((_RACE_TILE, GROUP), tl.int32)
    for start in range(0, count, _RACE_TILE):
        token, x = _read_listed(row, size, listed, start, count, _RACE_TILE)
        noisy = tl.where(x >= floor, (x - top) * inverse + _gumbel_noise(token, key), -float("inf"))
        tokens = tl.where(noisy > scores, token, tokens)
        scores = tl.maximum(scores, noisy)
    return tl.min(tl.where(scores == tl.max(scores), tokens, size))


@triton.jit
def _draw(row, size, summaries, tops, top, settings, key):
    """Draws the token of a row that has a finite maximum and a positive temperature."""
    groups = tl.cdiv(size, GROUP)
    group = tl.arange(0, tops.shape[0])
    listed = (summaries + _LIST * groups).to(tl.pointer_type(tl.int32))
    temperature = tl.load(settings)
    top_k = tl.load(settings + 1)
    top_p = tl.load(settings + 2)
    min_p = tl.load(settings + 3)
    inverse = _inverse(temperature)
    offsets = (tops - top) * inverse

    floor = tl.full((), _LOWEST, tl.float32)
    mass = tl.full((), 0.0, tl.float32)
    if _has_top_k(top_k, size):
        floor = _bisect_threshold(row, size, listed, tops, _kth_largest(tops, top, top_k), top, None, top_k)
        if top_p < 1:
            mass, _above, _below = _measure_from_pivot(row, size, listed, tops, floor, top, inverse)
    elif top_p < 1:
        mass = _row_mass(tl.load(summaries + _MASS * groups + group, mask=group < groups, other=0.0), offsets)
    nucleus = top_p * mass
    if min_p > 0:
        floor = tl.maximum(floor, tl.minimum(top + temperature * tl.log(min_p), top))

    # Where the summaries left the noise out, no group has an allowed leader, and so none is ruled out by its score.
    has_noise = group < tl.where(_summarizes_noise(top_k, size), groups, 0)
    bests = offsets + tl.load(summaries + _BEST * groups + group, mask=has_noise, other=0.0)
    leaders = tl.load(summaries + _LEADER * groups + group, mask=has_noise, other=-float("inf"))

    chosen = tl.full((), -1, tl.int32)
    races = tl.full((), 0, tl.int32)
    while chosen < 0:
        if races == _MAX_RACES:
            floor = _bisect_threshold(row, size, listed, tops, floor, top, inverse, nucleus)
        chosen = _race(row, size, listed, tops, bests, leaders, floor, top, inverse, key)
        races += 1
        logit = tl.load(row + chosen)
        if (top_p < 1) & (logit < top):
            mass_above, next_logit, _rest = _measure_from_pivot(
                row, size, listed, tops, logit, top, inverse, STRICT=True
            )
            floor = next_logit
            chosen = tl.where(mass_above < nucleus, chosen, -1)
    return chosen


@triton.jit
def sample_kernel(logits, settings, keys, scratch, out, stride, size, GROUPS: tl.constexpr):
    """Chooses one row's token from its summaries. GROUPS is its count of groups, padded to a power of two."""
    row_index = tl.program_id(0).to(tl.int64)
    row = logits + row_index * stride
    groups = tl.cdiv(size, GROUP)
    group = tl.arange(0, GROUPS)
    summaries = scratch + row_index * _SAMPLE_FIELDS * groups
    tops = tl.load(summaries + _TOP * groups + group, mask=group < groups, other=-float("inf"))
    top = tl.max(tops, 0)
    chosen = tl.full((), -1, tl.int32)
    if tl.abs(top) < float("inf"):
        if tl.load(settings + 4 * row_index) > 0:
            chosen = _draw(row, size, summaries, tops, top, settings + 4 * row_index, tl.load(keys + row_index))
        else:
            token = tl.min(tl.where(tops == top, group, GROUPS), 0) * GROUP + tl.arange(0, GROUP)
            x = tl.load(row + token, mask=token < size, other=-float("inf"))
            chosen = tl.min(tl.where(x == top, token, size), 0)
    tl.store(out + row_index, chosen)


@triton.jit
def logprobs_summary_kernel(logits, tokens, scratch, stride, size):
    """Summarizes a tile of one row's groups."""
    row_index = tl.program_id(0).to(tl.int64)
    row = logits + row_index * stride
    groups = tl.cdiv(size, GROUP)
    group = tl.program_id(1) * _SUMMARY_TILE + tl.arange(0, _SUMMARY_TILE)
    summary = scratch + row_index * _LOGPROB_FIELDS * groups + group
    _, x = _read_groups(row, size, group)
    tops, relative = _group_tops(x)
    higher = tl.sum((x > tl.load(row + tl.load(tokens + row_index))).to(tl.int32), 1)
    tl.store(summary + _TOP * groups, tops, mask=group < groups)
    tl.store(summary + _MASS * groups, _group_masses(relative), mask=group < groups)
    tl.store(summary + _HIGHER * groups, higher.to(tl.float32), mask=group < groups)


@triton.jit(do_not_specialize=["alternatives"])
def logprobs_kernel(
    logits, tokens, scratch, logprobs, ids, normalizers, stride, size, alternatives, GROUPS: tl.constexpr
):
    """Scores one row's token and lists its most likely tokens, from its summaries."""
    row_index = tl.program_id(0).to(tl.int64)
    row = logits + row_index * stride
    first = row_index * (1 + alternatives)
    groups = tl.cdiv(size, GROUP)
    group = tl.arange(0, GROUPS)
    summary = scratch + row_index * _LOGPROB_FIELDS * groups + group
    tops = tl.load(summary + _TOP * groups, mask=group < groups, other=-float("inf"))
    masses = tl.load(summary + _MASS * groups, mask=group < groups, other=0.0)
    higher = tl.load(summary + _HIGHER * groups, mask=group < groups, other=0.0)
    top = tl.max(tops, 0)
    normalizer = top + tl.log(_row_mass(masses, tops - top) * (1 / _UNIT))
    normalizer = tl.where(tl.abs(top) < float("inf"), normalizer, float("nan"))
    tl.store(normalizers + row_index, normalizer)
    tl.store(logprobs + first, tl.load(row + tl.load(tokens + row_index)) - normalizer)
    tl.store(ids + first, tl.sum(higher.to(tl.int32), 0) + 1)

    # From here on, `tops` leaves out the tokens that have been listed, and `left` marks the groups that have others.
    left = group < groups
    last_logit = tl.full((), float("inf"), tl.float32)
    last_token = tl.full((), -1, tl.int32)
    for place in range(1, alternatives + 1):
        logit = tl.max(tops, 0)
        source = tl.min(tl.where(left & (tops == logit), group, GROUPS), 0)
        token = source * GROUP + tl.arange(0, GROUP)
        x = _nan_as_inf(tl.load(row + token, mask=token < size, other=-float("inf")))
        unlisted = (token < size) & ((x < last_logit) | ((x == last_logit) & (token > last_token)))
        last_token = tl.min(tl.where(unlisted & (x == logit), token, size - 1), 0)
        last_logit = logit
        tl.store(logprobs + first + place, logit - normalizer)
        tl.store(ids + first + place, last_token)
        unlisted &= token != last_token
        tops = tl.where(group == source, tl.max(tl.where(unlisted, x, -float("inf")), 0), tops)
        left &= group != tl.where(tl.max(unlisted.to(tl.int32), 0) > 0, -1, source)


def sample(launch: KernelLauncher, logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    """Chooses each row's token, as `Backend.sample` describes. The logits of a row must be adjacent in memory."""
    rows, size = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    if rows:
        inputs = (logits, settings, keys, _new_scratch(logits, _SAMPLE_FIELDS.value))
        layout = (logits.stride(0), size)
        launch(sample_summary_kernel, _summary_grid(logits), *inputs, *layout, num_warps=8)
        launch(sample_kernel, (rows,), *inputs, out, *layout, GROUPS=_padded_groups(size), num_warps=16)
    return out


def compute_logprobs(
    launch: KernelLauncher, logits: Tensor, tokens: Tensor, alternatives: int
) -> tuple[Tensor, Tensor]:
    """Implements `Backend.compute_logprobs`. The logits of a row must be adjacent in memory."""
    logprobs, ids, _ = _score(launch, logits, tokens, alternatives)
    return logprobs, ids


def log_normalizers(launch: KernelLauncher, logits: Tensor) -> Tensor:
    """Implements `Backend.log_normalizers`, with the kernels of `compute_logprobs`."""
    _, _, normalizers = _score(launch, logits, logits.new_zeros(len(logits), dtype=torch.int32), 0)
    return normalizers


def _score(launch: KernelLauncher, logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the logprobs and ids of `compute_logprobs`, and each row's normalizer."""
    rows, size = logits.shape
    normalizers = logits.new_empty(rows)
    logprobs = logits.new_empty(rows, 1 + alternatives)
    ids = torch.empty_like(logprobs, dtype=torch.int32)
    if rows:
        inputs = (logits, tokens, _new_scratch(logits, _LOGPROB_FIELDS.value))
        layout = (logits.stride(0), size)
        launch(logprobs_summary_kernel, _summary_grid(logits), *inputs, *layout, num_warps=8)
        outputs = (logprobs, ids, normalizers)
        launch(logprobs_kernel, (rows,), *inputs, *outputs, *layout, alternatives, GROUPS=_padded_groups(size))
    return logprobs, ids, normalizers


def _count_groups(size: int) -> int:
    return math.ceil(size / int(GROUP.value))


def _padded_groups(size: int) -> int:
    """Returns the number of groups in a row, rounded up to a power of two and to at least 32."""
    return max(32, 1 << (_count_groups(size) - 1).bit_length())


def _summary_grid(logits: Tensor) -> tuple[int, int]:
    rows, size = logits.shape
    return rows, math.ceil(_count_groups(size) / _SUMMARY_TILE.value)


def _new_scratch(logits: Tensor, fields: int) -> Tensor:
    """Allocates the summaries, which take at most 4% of the memory of a large vocabulary's logits."""
    rows, size = logits.shape
    return logits.new_empty(rows, fields, _count_groups(size), dtype=torch.float32)
