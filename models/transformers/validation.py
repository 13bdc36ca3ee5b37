"""Checks at start-up that a transformers-backend model gives transformers' own logits, alone and in a batch.

The check runs 24 tokens, and then expects the same bits in other chunks beside another sequence. It cannot see a model
that counts tokens instead of reading positions, if that matters only late in a text.
"""

import math
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.kernels.backend import Backend
from shoal.kernels.batch import HostBatch, empty_batch

NUM_VALIDATION_TOKENS = 24

_TOLERANCE = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}  # of the logits' spread
_QUANTIZED_TOLERANCE = 0.25  # quantized kernels may round their inputs to 8 bits, which the plain run does not


def validation_tokens(vocab_size: int, max_model_len: int) -> list[int]:
    """Returns the fixed tokens that the check runs."""
    return [(7919 * position + 13) % vocab_size for position in range(min(NUM_VALIDATION_TOKENS, max_model_len))]


def validation_batch(page_size: int, chunks: list[tuple[list[int], int, bool]]) -> HostBatch:
    """Returns a batch with a sequence for each chunk: its tokens, their first position, and whether it stores KV. Only
    a chunk that stores has outputs and pages of its own. The others read page 0.
    """
    batch = empty_batch()
    for tokens, first, stores in chunks:
        positions = range(first, first + len(tokens))
        if stores:
            batch.outputs.extend(range(len(batch.tokens), len(batch.tokens) + len(tokens)))
        batch.tokens.extend(tokens)
        batch.positions.extend(positions)
        batch.slots.extend(positions if stores else [-1] * len(tokens))
        batch.pages.extend(page if stores else 0 for page in range(math.ceil(positions.stop / page_size)))
        batch.query_starts.append(len(batch.tokens))
        batch.page_starts.append(len(batch.pages))
    batch.annex_slots = batch.slots
    batch.annex_starts = batch.page_starts
    batch.real = array("i", [len(batch.tokens), len(batch.outputs)])
    return batch


def validate_logits(
    backend: Backend,
    run: Callable[[HostBatch], Tensor],
    tokens: list[int],
    expected: Tensor,
    max_tokens: int,
    max_model_len: int,
    is_quantized: bool,
) -> None:
    """Raises StartupError unless `run` gives the `expected` logits.

    It runs once in as few steps as possible, and once in small steps behind a token at the end of the context.
    """

    def in_chunks(size: int, others: list[tuple[list[int], int, bool]]) -> Tensor:
        chunks = ([*others, (tokens[first : first + size], first, True)] for first in range(0, len(tokens), size))
        return torch.cat([run(validation_batch(backend.page_size, step_chunks)).cpu() for step_chunks in chunks])

    def is_close(actual: Tensor, wanted: Tensor, is_rounded: bool = False) -> bool:
        """Compares the worst token in float32, and otherwise the median, since rounding may change a few experts."""
        wanted, actual = (logits.clamp(min=-1e4) for logits in (wanted, actual))
        distances = (actual - wanted).std(1) / wanted.std(1)
        if is_rounded:
            return bool(distances.median() <= _QUANTIZED_TOLERANCE)
        return bool(distances.quantile(1 if backend.dtype == torch.float32 else 0.5) <= _TOLERANCE[backend.dtype])

    alone = in_chunks(max_tokens, [])
    if not is_close(alone, expected, is_rounded=is_quantized):
        raise StartupError("its logits differ from transformers' when its attention and positions are ours")
    batched = in_chunks(
        min(max(max_tokens - 1, 1), 5), [(tokens[-1:], max_model_len - 1, False)] if max_tokens > 1 else []
    )
    if not is_close(batched, alone):
        raise StartupError(
            "its rows affect each other outside attention, as in a convolution, a recurrence, or a RoPE that changes "
            "within this --max-model-len"
        )
    if backend.invariant and not torch.equal(batched, alone):
        raise StartupError("a row's bits depend on the others in its batch")
