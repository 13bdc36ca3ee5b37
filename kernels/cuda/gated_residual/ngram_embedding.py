"""The n-gram embedding's Triton kernels.

A program takes a part of one token, and reads earlier tokens from the step or from its sequence's state. A later launch
saves the states, since one may be saved over the state that was read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.batch import IMAGE_PLACEHOLDER_TOKEN, Batch
from shoal.kernels.cuda.activations import times_sigmoid
from shoal.kernels.cuda.attention.kv_quantization import widen_codes
from shoal.kernels.cuda.number_formats import FP8
from shoal.kernels.cuda.rowwise import rms_norm_launch_options, rms_norm_row
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.ngram_embedding import NgramOps, NgramTable, NgramWeights
from shoal.kernels.interface.shapes import NgramShape

_IMAGE_PLACEHOLDER = tl.constexpr(IMAGE_PLACEHOLDER_TOKEN)
_COLUMNS = 512  # for each program of the convolution, and of the saving


@triton.jit
def _load_earlier(x, state, row, first_row, position, back, column, LENGTH: tl.constexpr, WIDTH: tl.constexpr):
    """Returns those columns of the row of `x` that lies `back` tokens before `row`, in float32.

    Its sequence's tokens in the step begin at `first_row`, and `state` has the LENGTH rows before them. Rows before
    position 0 are zeros.
    """
    in_step = row - back - first_row
    is_real = (column < WIDTH) & (back <= position)
    recent = tl.load(x + (row - back) * WIDTH + column, is_real & (in_step >= 0), 0).to(tl.float32)
    saved = tl.load(state + (LENGTH + in_step) * WIDTH + column, is_real & (in_step < 0), 0.0)
    return tl.where(in_step >= 0, recent, saved)


@triton.jit
def _locate_sequence(sequence, query_starts, table_starts, tables, states, state_size):
    """Returns a sequence's first row in the step, and a pointer to the state that it starts from."""
    page = tl.load(tables + tl.load(table_starts + sequence)).to(tl.int64)
    return tl.load(query_starts + sequence), states + page * state_size


@triton.jit
def lookup_ngrams_kernel(
    tokens, sequences, positions, query_starts, table_starts, tables, states, state_size,
    table, scales, first_row, num_rows, multipliers, head_sizes, head_offsets, eos_token, image_token, out,
    NGRAM: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Hashes one token's n-gram for one head, and copies that row of the table."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    first, state = _locate_sequence(tl.load(sequences + row), query_starts, table_starts, tables, states, state_size)
    position = tl.load(positions + row)
    longest_back = 1 + head // (tl.num_programs(1) // (NGRAM - 1))
    mixed = tl.zeros((), tl.int64)
    is_cut = position < 0
    for back in tl.static_range(NGRAM):
        token = _load_earlier(tokens, state, row, first, position, back, 0, NGRAM - 1, 1).to(tl.int64)
        if back > 0:
            is_cut |= (back > position) | (token == eos_token)
        token = tl.where(is_cut, eos_token, tl.where(token == _IMAGE_PLACEHOLDER, image_token, token))
        mixed ^= tl.where(back <= longest_back, token * tl.load(multipliers + back), 0)
    index = mixed % tl.load(head_sizes + head) + tl.load(head_offsets + head) - first_row
    is_held = (index >= 0) & (index < num_rows)
    d = tl.arange(0, BLOCK)
    stored = tl.load(table + index * SIZE + d, is_held & (d < SIZE), 0)
    if scales is None:
        values = stored.to(tl.float32)
    else:
        values = widen_codes(stored, FP8, False).to(tl.float32) * tl.load(scales + index, is_held, 0.0)
    tl.store(out + (row * tl.num_programs(1) + head) * SIZE + d, values, d < SIZE)


@triton.jit
def gate_ngram_values_kernel(
    streams, product, key_norm, query_norm, conv_norm, normed, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    """Adds the gated value to one stream of one token, and writes its norm for the convolution."""
    row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * SIZE
    channels = tl.num_programs(1) * SIZE
    d = tl.arange(0, BLOCK)
    keys = product + row * (channels + SIZE)
    offsets = row * channels + start + d
    key = rms_norm_row(keys + start + d, key_norm + start, SIZE, eps, BLOCK)
    query = rms_norm_row(streams + offsets, query_norm + start, SIZE, eps, BLOCK)
    score = tl.sum(key * query, 0) * SIZE**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    logit = tl.where(score == 0, 0.0, tl.where(score < 0, -root, root))
    gated = times_sigmoid(tl.load(keys + channels + d, d < SIZE, 0.0), logit)
    tl.store(streams + offsets, tl.load(streams + offsets, d < SIZE, 0.0) + gated, d < SIZE)
    scale = tl.rsqrt(tl.sum(gated * gated, 0) / SIZE + eps)
    tl.store(normed + offsets, gated * scale * tl.load(conv_norm + start + d, d < SIZE, 0.0), d < SIZE)


@triton.jit
def dilated_convolution_kernel(
    normed, sequences, positions, query_starts, table_starts, tables, states, state_size, taps, streams,
    TAPS: tl.constexpr, DILATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds SiLU of the convolution to BLOCK channels of one token's streams."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, state = _locate_sequence(tl.load(sequences + row), query_starts, table_starts, tables, states, state_size)
    position = tl.load(positions + row)
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        back = (TAPS - 1 - tap) * DILATION
        x = _load_earlier(normed, state, row, first, position, back, column, (TAPS - 1) * DILATION, WIDTH)
        total += x * tl.load(taps + tap * WIDTH + column, column < WIDTH, 0.0)
    pointers = streams + row * WIDTH + column
    tl.store(pointers, tl.load(pointers, column < WIDTH, 0.0) + times_sigmoid(total, total), column < WIDTH)


@triton.jit
def save_history_kernel(
    x, slots, positions, query_starts, table_starts, tables, states, state_size,
    LENGTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Saves BLOCK columns of the latest LENGTH rows of `x`, after each token of one sequence that has a slot."""
    sequence = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, state = _locate_sequence(sequence, query_starts, table_starts, tables, states, state_size)
    for token in range(first, tl.load(query_starts + sequence + 1)):
        row = tl.cast(token, tl.int64)
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            position = tl.load(positions + row)
            for index in range(LENGTH):  # the oldest is first, so a state can move up within its own page
                values = _load_earlier(x, state, row, first, position, LENGTH - 1 - index, column, LENGTH, WIDTH)
                tl.debug_barrier()
                tl.store(states + slot * state_size + index * WIDTH + column, values, column < WIDTH)


def _history_args(states: Tensor, batch: Batch[Tensor]) -> tuple[Tensor | int, ...]:
    """Returns the arguments by which a kernel finds a token's position and its sequence's state."""
    return batch.positions, batch.query_starts, batch.page_starts, batch.pages, states, states.stride(0)


def _sequence_indices(batch: Batch[Tensor]) -> Tensor:
    """Returns each token's sequence. A graph's padding gets the index after the last, which leads to page 0."""
    rows = torch.arange(len(batch.positions), dtype=torch.int32, device=batch.positions.device)
    return torch.searchsorted(batch.query_starts, rows, right=True) - 1


class TritonNgramOps(NgramOps):
    """Launches the kernels above. Activations have `dtype`."""

    def __init__(self, launch: KernelLauncher, dtype: torch.dtype) -> None:
        self._launch = launch
        self._dtype = dtype

    def lookup_ngrams(self, table: NgramTable, shape: NgramShape, states: Tensor, batch: Batch[Tensor]) -> Tensor:
        num_tokens = len(batch.tokens)
        num_heads = len(table.head_sizes)
        num_rows, size = table.rows.shape
        saved_tokens = states[:, shape.tokens_start :]
        out = states.new_empty(num_tokens, num_heads * size)
        if num_tokens:
            self._launch(
                lookup_ngrams_kernel, (num_tokens, num_heads),
                batch.tokens, _sequence_indices(batch), *_history_args(saved_tokens, batch),
                table.rows, table.scales, table.first_row, num_rows,
                table.multipliers, table.head_sizes, table.head_offsets, table.eos_token, table.image_token, out,
                NGRAM=shape.ngram_size, SIZE=size, BLOCK=triton.next_power_of_2(size), num_warps=1,
            )  # fmt: skip
            self._save_history(batch.tokens[:, None], shape.ngram_size - 1, saved_tokens, batch)
        return out

    def as_activation(self, x: Tensor) -> Tensor:
        return x.to(self._dtype)

    def add_ngram_values(
        self,
        streams: Tensor,
        product: Tensor,
        weights: NgramWeights,
        shape: NgramShape,
        states: Tensor,
        batch: Batch[Tensor],
    ) -> None:
        if not len(streams):
            return
        normed = torch.empty_like(streams)
        self._launch(
            gate_ngram_values_kernel, (len(streams), shape.num_streams),
            streams, product, weights.key_norm, weights.query_norm, weights.conv_norm, normed, weights.eps,
            SIZE=shape.hidden_size, **rms_norm_launch_options(shape.hidden_size),
        )  # fmt: skip
        self._launch(
            dilated_convolution_kernel, (len(streams), triton.cdiv(shape.channels, _COLUMNS)),
            normed, _sequence_indices(batch), *_history_args(states, batch), weights.taps, streams,
            TAPS=shape.taps, DILATION=shape.ngram_size, WIDTH=shape.channels, BLOCK=_COLUMNS,
        )  # fmt: skip
        self._save_history(normed, shape.history, states, batch)

    def _save_history(self, x: Tensor, length: int, states: Tensor, batch: Batch[Tensor]) -> None:
        """Saves the latest `length` rows of `x` at the start of each state that the batch names."""
        grid = (len(batch.query_starts) - 1, triton.cdiv(x.shape[1], _COLUMNS))
        self._launch(
            save_history_kernel, grid, x, batch.slots, *_history_args(states, batch),
            LENGTH=length, WIDTH=x.shape[1], BLOCK=_COLUMNS,
        )  # fmt: skip
