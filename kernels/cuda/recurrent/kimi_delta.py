"""Kimi delta attention: the gated delta rule, with a decay for each key channel. It has not run on a GPU.

As in `scan.py`, a program takes one sequence's tokens in turn, so a token has the same bits in any chunk.
"""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.batch import Batch
from shoal.kernels.cuda.activations import times_sigmoid
from shoal.kernels.cuda.recurrent.scan import COLUMNS_PER_PROGRAM, convolve
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.recurrent import KimiDeltaInputs, RecurrentWeights
from shoal.kernels.interface.shapes import RecurrentLayerShape


@triton.jit
def kimi_delta_kernel(
    convolved, steps, strengths, rates, step_bias, states, out, positions, query_starts, slots, table_starts, tables,
    min_log_decay,
    PAGE: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Runs the recurrence over one sequence for BLOCK columns of one head's state, which stay in registers."""
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    first = tl.load(query_starts + sequence)
    stop = tl.load(query_starts + sequence + 1)
    if stop == first:  # a graph's padding
        return
    is_key = tl.arange(0, KEY_BLOCK) < KEY
    channel = head * KEY + tl.arange(0, KEY_BLOCK)
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    mask = is_key[:, None] & (column < VALUE)[None, :]
    state_offsets = channel[:, None] * VALUE + column[None, :]
    source = tl.load(tables + tl.load(table_starts + sequence)).to(tl.int64)
    state = tl.load(states + source * PAGE + state_offsets, mask & (tl.load(positions + first) > 0), 0.0)
    rate = tl.load(rates + head)
    bias = tl.load(step_bias + channel, is_key, 0.0)
    for token in range(first, stop):
        row = tl.cast(token, tl.int64)
        qkv = convolved + row * HEADS * (2 * KEY + VALUE)
        q = tl.load(qkv + channel, is_key, 0.0)
        k = tl.load(qkv + HEADS * KEY + channel, is_key, 0.0)
        v = tl.load(qkv + 2 * HEADS * KEY + head * VALUE + column, column < VALUE, 0.0)
        step = tl.load(steps + row * HEADS * KEY + channel, is_key, 0.0) + bias
        q = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY)
        k = k * tl.rsqrt(tl.sum(k * k) + 1e-6)
        state *= tl.exp(times_sigmoid(min_log_decay, step * rate))[:, None]
        change = times_sigmoid(v - tl.sum(state * k[:, None], 0), tl.load(strengths + row * HEADS + head))
        state += k[:, None] * change[None, :]
        tl.store(out + (row * HEADS + head) * VALUE + column, tl.sum(state * q[:, None], 0), column < VALUE)
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            tl.store(states + slot * PAGE + state_offsets, state, mask)


def kimi_delta_scan(
    launch: KernelLauncher,
    inputs: KimiDeltaInputs,
    weights: RecurrentWeights,
    rule: RecurrentLayerShape,
    states: Tensor,
    batch: Batch[Tensor],
) -> Tensor:
    """Returns the heads' outputs before their norm, float32 [tokens * heads, value size], and saves the states."""
    convolved = convolve(launch, inputs.qkv, weights, rule, states, batch)
    out = convolved.new_empty(len(convolved) * rule.heads, rule.value)
    launch(
        kimi_delta_kernel, (len(batch.query_starts) - 1, rule.heads, triton.cdiv(rule.value, COLUMNS_PER_PROGRAM)),
        convolved, inputs.steps, inputs.strengths, weights.rates, weights.step_bias, states, out,
        batch.positions, batch.query_starts, batch.slots, batch.page_starts, batch.pages, rule.min_log_decay,
        PAGE=rule.state_size, HEADS=rule.heads, KEY=rule.key, VALUE=rule.value,
        KEY_BLOCK=triton.next_power_of_2(rule.key), BLOCK=COLUMNS_PER_PROGRAM, num_warps=2,
    )  # fmt: skip
    return out
