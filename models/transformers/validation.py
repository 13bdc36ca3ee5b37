"""Before a hosted model serves, it must give the logits that it has under transformers alone, in any company."""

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


def validation_tokens(vocab_size: int, context: int) -> list[int]:
    return [(7919 * position + 13) % vocab_size for position in range(min(NUM_VALIDATION_TOKENS, context))]


def validation_batch(page_size: int, chunks: list[tuple[list[int], int, bool]]) -> HostBatch:
    """Each chunk is tokens, their first position, and whether it is the one that stores. All read the same pages."""
    batch = empty_batch()
    for tokens, first, stores in chunks:
        positions = range(first, first + len(tokens))
        batch.outputs.extend(range(len(batch.tokens), len(batch.tokens) + len(tokens) * stores))
        batch.tokens.extend(tokens)
        batch.positions.extend(positions)
        batch.slots.extend(positions if stores else [-1] * len(tokens))
        batch.pages.extend(page * stores for page in range(math.ceil(positions.stop / page_size)))
        batch.query_starts.append(len(batch.tokens))
        batch.page_starts.append(len(batch.pages))
    batch.annex_slots, batch.annex_starts = batch.slots, batch.page_starts
    batch.real = array("i", [len(batch.tokens), len(batch.outputs)])
    return batch


def validate_logits(
    ops: Backend, run: Callable[[HostBatch], Tensor], tokens: list[int], expected: Tensor, rows: int, context: int
) -> None:
    """Once in as few steps as can be, and once in small ones, behind a row at the end of the context."""

    def in_chunks(size: int, company: list[tuple[list[int], int, bool]]) -> Tensor:
        chunks = ([*company, (tokens[first : first + size], first, True)] for first in range(0, len(tokens), size))
        return torch.cat([run(validation_batch(ops.page_size, own)).cpu() for own in chunks])

    def is_close(actual: Tensor, wanted: Tensor) -> bool:
        """In 16 bits, rounding may send a few rows to other experts."""
        wanted, actual = (logits.clamp(min=-1e4) for logits in (wanted, actual))
        distances = (actual - wanted).std(1) / wanted.std(1)
        return bool(distances.quantile(1 if ops.dtype == torch.float32 else 0.5) <= _TOLERANCE[ops.dtype])

    if not is_close(alone := in_chunks(rows, []), expected):
        raise StartupError("its logits differ from transformers' when its attention and positions are ours")
    crowded = in_chunks(min(max(rows - 1, 1), 5), [(tokens[-1:], context - 1, False)] if rows > 1 else [])
    if not is_close(crowded, alone):
        raise StartupError(
            "its rows affect each other outside attention, as in a convolution, a recurrence, or a RoPE that changes "
            "within this --max-model-len"
        )
    if ops.invariant and not torch.equal(crowded, alone):
        raise StartupError("a row's bits depend on the others in its batch")
