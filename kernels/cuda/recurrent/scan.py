"""Triton kernels for recurrent layers: Mamba-2 and the gated delta rule.

A program takes one sequence's tokens in turn, so a token has the same bits in any chunk. A page of state is laid out as
in the reference backend.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cuda.activations import times_sigmoid
from shoal.kernels.cuda.recurrent import flash_linear_attention
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.recurrent import RecurrentWeights
from shoal.kernels.interface.shapes import RecurrentLayerShape

_CHANNELS = 128  # channels for each program of the convolution
COLUMNS_PER_PROGRAM = 32  # columns of a head's state for each program of the scan


@triton.jit
def convolve_kernel(
    product, taps, tap_bias, states, convolved, positions, query_starts, slots, table_starts, tables,
    COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, PAGE: tl.constexpr, TAPS: tl.constexpr,
    TAP_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Applies the causal convolution and SiLU to BLOCK channels of one sequence.

    The last TAPS - 1 inputs are kept at the end of a page of state, and are stored after each token that has a slot.
    """
    sequence = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(query_starts + sequence)
    tap = tl.arange(0, TAP_BLOCK)[:, None]
    if first == tl.load(query_starts + sequence + 1):  # a graph's padding
        return
    mask = (tap < TAPS) & (channel < CHANNELS)[None, :]
    tail = PAGE - (TAPS - 1) * CHANNELS + channel[None, :]
    weights = tl.load(taps + tap * CHANNELS + channel[None, :], mask=mask, other=0.0)
    bias = tl.load(tap_bias + channel, mask=channel < CHANNELS, other=0.0)
    source = states + tl.load(tables + tl.load(table_starts + sequence)).to(tl.int64) * PAGE + tail
    resumes = tl.load(positions + first) > 0
    for row in range(first, tl.load(query_starts + sequence + 1)):
        earlier = row - first + tap  # among the state's rows, and then the chunk's
        offsets = (first + earlier - (TAPS - 1)).to(tl.int64) * COLUMNS + channel[None, :]
        inputs = tl.load(product + offsets, mask=mask & (earlier >= TAPS - 1), other=0.0)
        inputs += tl.load(source + earlier * CHANNELS, mask=mask & (earlier < TAPS - 1) & resumes, other=0.0)
        total = tl.sum(inputs * weights, 0) + bias
        tl.store(
            convolved + tl.cast(row, tl.int64) * CHANNELS + channel, times_sigmoid(total, total), channel < CHANNELS
        )
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            tl.debug_barrier()  # it may be the page that was just read
            tl.store(states + slot * PAGE + tail + (tap - 1) * CHANNELS, inputs, mask=mask & (tap > 0))


@triton.jit
def _softplus(x):
    """Returns log(1 + exp(x)) by the series of atanh, which keeps the digits of a small result."""
    small = tl.exp(-tl.abs(x))
    s = small / (2 + small)
    total = s * 0
    for n in tl.static_range(8):
        total = total * s * s + 1 / (15 - 2 * n)
    return tl.where(x < 0, 0.0, x) + 2 * s * total


@triton.jit
def scan_kernel(
    product, convolved, rates, step_bias, skips, states, out, positions, query_starts, slots, table_starts, tables,
    min_step, max_step, token_limit,
    COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr, KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Runs the recurrence over one sequence for BLOCK columns of one head's state, which stay in registers.

    It skips a sequence with no tokens, or with `token_limit` or more.
    """
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    d = tl.arange(0, KEY_BLOCK)
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(query_starts + sequence)
    group = head // (HEADS // GROUPS)
    stop = tl.load(query_starts + sequence + 1)
    if (stop == first) | (stop - first >= token_limit):
        return
    mask = (d < KEY)[:, None] & (column < VALUE)[None, :]
    state_offsets = (head * KEY + d[:, None]) * VALUE + column[None, :]
    source = tl.load(tables + tl.load(table_starts + sequence)).to(tl.int64)
    state = tl.load(states + source * PAGE + state_offsets, mask=mask & (tl.load(positions + first) > 0), other=0.0)
    rate = tl.load(rates + head)
    bias = tl.load(step_bias + head)
    skip = tl.load(skips + head)
    for token in range(first, stop):
        row = tl.cast(token, tl.int64)
        qkv = convolved + row * CHANNELS
        steps = product + row * COLUMNS + CHANNELS + HEADS * VALUE + head
        q = tl.load(qkv + group * KEY + d, mask=d < KEY, other=0.0)
        k = tl.load(qkv + (GROUPS + group) * KEY + d, mask=d < KEY, other=0.0)
        v = tl.load(qkv + 2 * GROUPS * KEY + head * VALUE + column, mask=column < VALUE, other=0.0)
        step = _softplus(tl.load(steps) + bias)
        step = tl.where(step < min_step, min_step, tl.where(step > max_step, max_step, step))
        state *= tl.exp(-step * rate)
        if DELTA:
            q = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY)
            k = k * tl.rsqrt(tl.sum(k * k) + 1e-6)
            change = times_sigmoid(v - tl.sum(state * k[:, None], 0), tl.load(steps + HEADS))
        else:
            change = v * step
        state += k[:, None] * change[None, :]
        result = tl.sum(state * q[:, None], 0) + skip * v
        tl.store(out + (row * HEADS + head) * VALUE + column, result, mask=column < VALUE)
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            tl.store(states + slot * PAGE + state_offsets, state, mask=mask)


@triton.jit
def gate_heads_kernel(
    out, product, gains, squares, first_head, square_columns,
    COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, VALUE: tl.constexpr, GATE_FIRST: tl.constexpr, BLOCK: tl.constexpr,
    SIGMOID_GATE: tl.constexpr,
):  # fmt: skip
    """Gates one head of one token in place, and writes the sum of squares that its RMS norm needs."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    inside = tl.arange(0, BLOCK) < VALUE
    column = head * VALUE + tl.arange(0, BLOCK)
    pointers = out + row * tl.num_programs(1) * VALUE + column
    ungated = tl.load(pointers, inside, 0.0)
    gate = tl.load(product + row * COLUMNS + CHANNELS + column, inside, 0.0)
    gated = times_sigmoid(ungated, gate) if SIGMOID_GATE else ungated * times_sigmoid(gate, gate)
    tl.store(
        squares + row * square_columns + first_head + head, tl.sum(gated * gated if GATE_FIRST else ungated * ungated)
    )
    tl.store(pointers, gated * tl.load(gains + column, inside, 0.0), inside)


@triton.jit
def normalize_heads_kernel(
    x, squares, out, first_head, square_columns, eps,
    VALUE: tl.constexpr, TOGETHER: tl.constexpr, TOGETHER_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """RMS-normalizes one head of one token over its group of TOGETHER heads, or only copies it if that is 0."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    column = tl.arange(0, BLOCK)
    offsets = (row * tl.num_programs(1) + head) * VALUE + column
    result = tl.load(x + offsets, mask=column < VALUE, other=0.0)
    if TOGETHER > 0:
        other = tl.arange(0, TOGETHER_BLOCK)
        first = (first_head + head) // TOGETHER * TOGETHER
        total = tl.sum(tl.load(squares + row * square_columns + first + other, mask=other < TOGETHER, other=0.0))
        result *= tl.rsqrt(total / (TOGETHER * VALUE) + eps)
    tl.store(out + offsets, result.to(out.dtype.element_ty), mask=column < VALUE)


def convolve(
    launch: KernelLauncher,
    product: Tensor,
    weights: RecurrentWeights,
    rule: RecurrentLayerShape,
    states: Tensor,
    batch: Batch[Tensor],
) -> Tensor:
    """Returns the convolution and SiLU of the leading channels of `product`, and saves their last inputs."""
    convolved = product.new_empty(len(product), rule.conv_channels)
    launch(
        convolve_kernel, (len(batch.query_starts) - 1, triton.cdiv(rule.conv_channels, _CHANNELS)),
        product, weights.taps, weights.tap_bias, states, convolved,
        batch.positions, batch.query_starts, batch.slots, batch.page_starts, batch.pages,
        COLUMNS=product.shape[1], CHANNELS=rule.conv_channels, PAGE=rule.state_size,
        TAPS=rule.taps, TAP_BLOCK=triton.next_power_of_2(rule.taps), BLOCK=_CHANNELS, num_warps=1,
    )  # fmt: skip
    return convolved


def recurrent_scan(
    launch: KernelLauncher,
    product: Tensor,
    weights: RecurrentWeights,
    rule: RecurrentLayerShape,
    states: Tensor,
    batch: Batch[Tensor],
    chunked_scan: flash_linear_attention.FlaChunkedScan | None,
) -> tuple[Tensor, Tensor]:
    """Implements `Backend.recur`. With `chunked_scan`, long chunks go through flash-linear-attention."""
    num_tokens, columns = product.shape
    num_seqs = len(batch.query_starts) - 1
    padded = triton.next_power_of_2
    convolved = convolve(launch, product, weights, rule, states, batch)
    out = product.new_empty(num_tokens, rule.intermediate_size)
    layout = (batch.positions, batch.query_starts, batch.slots, batch.page_starts, batch.pages)
    shape = {"COLUMNS": columns, "CHANNELS": rule.conv_channels}
    launch(
        scan_kernel, (num_seqs, rule.heads, triton.cdiv(rule.value, COLUMNS_PER_PROGRAM)),
        product, convolved, weights.rates, weights.step_bias, weights.skips, states, out, *layout, *rule.step_limits,
        flash_linear_attention.MIN_CHUNK_TOKENS if chunked_scan else 2**30,
        PAGE=rule.state_size, HEADS=rule.heads, GROUPS=rule.groups, KEY=rule.key, VALUE=rule.value, DELTA=rule.delta,
        KEY_BLOCK=padded(rule.key), BLOCK=COLUMNS_PER_PROGRAM, num_warps=2, **shape,
    )  # fmt: skip
    if chunked_scan:
        chunked_scan.run(product, convolved, weights, rule, states, out)
    squares = product.new_zeros(num_tokens, rule.num_square_sum_columns)
    launch(
        gate_heads_kernel, (num_tokens, rule.heads), out, product, weights.gains, squares,
        rule.first_head, rule.num_square_sum_columns,
        VALUE=rule.value, GATE_FIRST=rule.gate_first, SIGMOID_GATE=rule.sigmoid_gate, BLOCK=padded(rule.value),
        num_warps=1, **shape,
    )  # fmt: skip
    return out, squares


def normalize_heads(
    launch: KernelLauncher, x: Tensor, squares: Tensor, rule: RecurrentLayerShape, dtype: torch.dtype
) -> Tensor:
    """Implements `Backend.normalize_heads`, with a result in `dtype`."""
    out = torch.empty_like(x, dtype=dtype)
    padded = triton.next_power_of_2
    launch(
        normalize_heads_kernel, (len(x), rule.heads),
        x, squares, out, rule.first_head, rule.num_square_sum_columns, rule.eps,
        VALUE=rule.value, TOGETHER=rule.together, TOGETHER_BLOCK=padded(max(rule.together, 1)),
        BLOCK=padded(rule.value), num_warps=1,
    )  # fmt: skip
    return out
