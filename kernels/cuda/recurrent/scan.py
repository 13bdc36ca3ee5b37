"""Recurrent layers in Triton. A program takes one sequence's rows in turn, so a row has the same bits in any chunk.

A page is laid out as in the reference.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.backend import RecurrentWeights
from shoal.kernels.batch import Batch
from shoal.kernels.cuda.activations import times_sigmoid
from shoal.kernels.cuda.recurrent import flash_linear_attention
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.shapes import RecurrentLayerShape

_CHANNELS, _COLUMNS = 128, 32  # that one program takes


@triton.jit
def convolve_kernel(
    product, taps, tap_bias, states, mixed, positions, query_starts, slots, table_starts, tables,
    COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, PAGE: tl.constexpr, TAPS: tl.constexpr,
    TAP_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, tap = tl.load(query_starts + sequence), tl.arange(0, TAP_BLOCK)[:, None]
    if first == tl.load(query_starts + sequence + 1):  # a graph's padding
        return
    cells, tail = (tap < TAPS) & (channel < CHANNELS)[None, :], PAGE - (TAPS - 1) * CHANNELS + channel[None, :]
    weights = tl.load(taps + tap * CHANNELS + channel[None, :], mask=cells, other=0.0)
    bias = tl.load(tap_bias + channel, mask=channel < CHANNELS, other=0.0)
    source = states + tl.load(tables + tl.load(table_starts + sequence)).to(tl.int64) * PAGE + tail
    resumes = tl.load(positions + first) > 0
    for row in range(first, tl.load(query_starts + sequence + 1)):
        earlier = row - first + tap  # among the state's rows, and then the chunk's
        at = (first + earlier - (TAPS - 1)).to(tl.int64) * COLUMNS + channel[None, :]
        inputs = tl.load(product + at, mask=cells & (earlier >= TAPS - 1), other=0.0)
        inputs += tl.load(source + earlier * CHANNELS, mask=cells & (earlier < TAPS - 1) & resumes, other=0.0)
        total = tl.sum(inputs * weights, 0) + bias
        tl.store(mixed + tl.cast(row, tl.int64) * CHANNELS + channel, times_sigmoid(total, total), channel < CHANNELS)
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            tl.debug_barrier()  # it may be the page that was just read
            tl.store(states + slot * PAGE + tail + (tap - 1) * CHANNELS, inputs, mask=cells & (tap > 0))


@triton.jit
def _softplus(x):
    """By the series of atanh, which keeps the digits of a small result."""
    small = tl.exp(-tl.abs(x))
    s = small / (2 + small)
    total = s * 0
    for n in tl.static_range(8):
        total = total * s * s + 1 / (15 - 2 * n)
    return tl.where(x < 0, 0.0, x) + 2 * s * total


@triton.jit
def scan_kernel(
    product, mixed, rates, step_bias, skips, states, out, positions, query_starts, slots, table_starts, tables,
    least_step, most_step, too_many,
    COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr, KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes some columns of one head's state, which stay in its registers. It leaves out a sequence with
    no rows, or with `too_many`."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    d, column = tl.arange(0, KEY_BLOCK), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    first, group = tl.load(query_starts + sequence), head // (HEADS // GROUPS)
    stop = tl.load(query_starts + sequence + 1)
    if (stop == first) | (stop - first >= too_many):
        return
    cells, place = (d < KEY)[:, None] & (column < VALUE)[None, :], (head * KEY + d[:, None]) * VALUE + column[None, :]
    source = tl.load(tables + tl.load(table_starts + sequence)).to(tl.int64)
    state = tl.load(states + source * PAGE + place, mask=cells & (tl.load(positions + first) > 0), other=0.0)
    rate, bias, skip = tl.load(rates + head), tl.load(step_bias + head), tl.load(skips + head)
    for number in range(first, stop):
        row = tl.cast(number, tl.int64)
        own, steps = mixed + row * CHANNELS, product + row * COLUMNS + CHANNELS + HEADS * VALUE + head
        q = tl.load(own + group * KEY + d, mask=d < KEY, other=0.0)
        k = tl.load(own + (GROUPS + group) * KEY + d, mask=d < KEY, other=0.0)
        v = tl.load(own + 2 * GROUPS * KEY + head * VALUE + column, mask=column < VALUE, other=0.0)
        step = _softplus(tl.load(steps) + bias)
        step = tl.where(step < least_step, least_step, tl.where(step > most_step, most_step, step))
        state *= tl.exp(-step * rate)
        if DELTA:
            q, k = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY), k * tl.rsqrt(tl.sum(k * k) + 1e-6)
            change = times_sigmoid(v - tl.sum(state * k[:, None], 0), tl.load(steps + HEADS))
        else:
            change = v * step
        state += k[:, None] * change[None, :]
        result = tl.sum(state * q[:, None], 0) + skip * v
        tl.store(out + (row * HEADS + head) * VALUE + column, result, mask=column < VALUE)
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            tl.store(states + slot * PAGE + place, state, mask=cells)


@triton.jit
def gate_heads_kernel(
    out, product, gains, squares, first_head, square_columns,
    COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, VALUE: tl.constexpr, GATE_FIRST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one row and one head."""
    row, head, inside = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK) < VALUE
    column = head * VALUE + tl.arange(0, BLOCK)
    at = out + row * tl.num_programs(1) * VALUE + column
    plain, gate = tl.load(at, inside, 0.0), tl.load(product + row * COLUMNS + CHANNELS + column, inside, 0.0)
    gated = plain * times_sigmoid(gate, gate)
    tl.store(squares + row * square_columns + first_head + head, tl.sum(gated * gated if GATE_FIRST else plain * plain))
    tl.store(at, gated * tl.load(gains + column, inside, 0.0), inside)


@triton.jit
def normalize_heads_kernel(
    x, squares, out, first_head, square_columns, eps,
    VALUE: tl.constexpr, TOGETHER: tl.constexpr, TOGETHER_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    at = (row * tl.num_programs(1) + head) * VALUE + column
    result = tl.load(x + at, mask=column < VALUE, other=0.0)
    if TOGETHER > 0:
        other, first = tl.arange(0, TOGETHER_BLOCK), (first_head + head) // TOGETHER * TOGETHER
        total = tl.sum(tl.load(squares + row * square_columns + first + other, mask=other < TOGETHER, other=0.0))
        result *= tl.rsqrt(total / (TOGETHER * VALUE) + eps)
    tl.store(out + at, result.to(out.dtype.element_ty), mask=column < VALUE)


def recurrent_scan(
    launch: KernelLauncher,
    product: Tensor,
    own: RecurrentWeights,
    rule: RecurrentLayerShape,
    states: Tensor,
    batch: Batch[Tensor],
    long_runs: flash_linear_attention.FlaChunkedScan | None,
) -> tuple[Tensor, Tensor]:
    (rows, columns), sequences, padded = product.shape, len(batch.query_starts) - 1, triton.next_power_of_2
    mixed, out = product.new_empty(rows, rule.conv_channels), product.new_empty(rows, rule.intermediate_size)
    layout = (batch.positions, batch.query_starts, batch.slots, batch.page_starts, batch.pages)
    shape = {"COLUMNS": columns, "CHANNELS": rule.conv_channels}
    launch(
        convolve_kernel, (sequences, triton.cdiv(rule.conv_channels, _CHANNELS)),
        product, own.taps, own.tap_bias, states, mixed, *layout,
        PAGE=rule.state_size, TAPS=rule.taps, TAP_BLOCK=padded(rule.taps), BLOCK=_CHANNELS, num_warps=1, **shape,
    )  # fmt: skip
    launch(
        scan_kernel, (sequences, rule.heads, triton.cdiv(rule.value, _COLUMNS)),
        product, mixed, own.rates, own.step_bias, own.skips, states, out, *layout, *rule.step_limits,
        flash_linear_attention.MIN_CHUNK_TOKENS if long_runs else 2**30,
        PAGE=rule.state_size, HEADS=rule.heads, GROUPS=rule.groups, KEY=rule.key, VALUE=rule.value, DELTA=rule.delta,
        KEY_BLOCK=padded(rule.key), BLOCK=_COLUMNS, num_warps=2, **shape,
    )  # fmt: skip
    if long_runs:
        long_runs.run(product, mixed, own, rule, states, out)
    squares = product.new_zeros(rows, rule.num_square_sum_columns)
    launch(
        gate_heads_kernel, (rows, rule.heads), out, product, own.gains, squares, rule.first_head, rule.num_square_sum_columns,
        VALUE=rule.value, GATE_FIRST=rule.gate_first, BLOCK=padded(rule.value), num_warps=1, **shape,
    )  # fmt: skip
    return out, squares


def normalize_heads(
    launch: KernelLauncher, x: Tensor, squares: Tensor, rule: RecurrentLayerShape, dtype: torch.dtype
) -> Tensor:
    out, padded = torch.empty_like(x, dtype=dtype), triton.next_power_of_2
    launch(
        normalize_heads_kernel, (len(x), rule.heads), x, squares, out, rule.first_head, rule.num_square_sum_columns, rule.eps,
        VALUE=rule.value, TOGETHER=rule.together, TOGETHER_BLOCK=padded(max(rule.together, 1)),
        BLOCK=padded(rule.value), num_warps=1,
    )  # fmt: skip
    return out
