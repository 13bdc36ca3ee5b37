"""One step of the model: the chunks that the scheduler chose, their layout as a batch, and the result."""

import bisect
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.engine.cache.pool import HybridSlots
from shoal.engine.request import Logprob
from shoal.engine.sequence import Sequence
from shoal.kernels.batch import IMAGE_PLACEHOLDER_TOKEN, BlendSources, HostBatch, ImageBatch, empty_batch


@dataclass(slots=True)  # not frozen, since that is slow to make and a step makes one for each sequence
class Chunk:
    """The tokens of one sequence in one step."""

    seq: Sequence
    positions: range | list[int]  # a list where Blend leaves some out
    num_shared_tokens: int  # positions below this already have their KV in a shared page
    prompt_logprob_positions: range  # the positions whose logits score a prompt token
    samples_token: bool  # the next token is sampled from the last position's logits
    hybrid_slots: HybridSlots | None = None
    draft_seqs: tuple[Sequence, ...] = ()  # one for each draft token at the end of the chunk; each samples too


class BlendProbe(NamedTuple):
    """Turns a step into a Blend probe, which runs in place of the forward pass."""

    sources: BlendSources
    on_result: Callable[[list[float]], None]  # receives the deviation of each token's key


@dataclass(frozen=True, slots=True)
class Step:
    """A batch, with the sequences that its logits are for.

    The logits have one row for each of `sampling_seqs`, followed by the rows of `prompt_logprob_chunks`.
    """

    batch: HostBatch
    sampling_seqs: list[Sequence]
    prompt_logprob_chunks: list[Chunk]
    images: ImageBatch | None = None  # None if no sequence has images
    blend_probe: BlendProbe | None = None


@dataclass(frozen=True, slots=True)
class StepResult:
    """What a step produced, on the host."""

    sampled: list[tuple[int, Logprob | None]]  # for each of the step's `sampling_seqs`
    prompt_logprobs: list[list[Logprob]]  # for each of the step's `prompt_logprob_chunks`
    pooled: list[bytes] = field(default_factory=list)  # from a pooling model, one for each of `sampling_seqs`
    blend_deviations: list[float] = field(default_factory=list)


def build_step(chunks: list[Chunk], page_size: int) -> Step:
    """Lays the chunks out as a batch, and says which sequence each row of its logits is for."""
    batch = empty_batch()
    step = Step(batch, [], [])
    # In page order, sequences with a common prefix are neighbours, and attention reads it once.
    chunks = sorted(chunks, key=lambda chunk: chunk.seq.kv.pages)
    positions: list[int] = []
    query_ends = []
    page_ends = []
    outputs: list[int] = []
    prompt_logprob_rows: list[int] = []
    for chunk in chunks:
        seq = chunk.seq
        first = chunk.positions[0]
        last = chunk.positions[-1]
        if chunk.prompt_logprob_positions:
            step.prompt_logprob_chunks.append(chunk)
            prompt_logprob_rows.extend(len(positions) + p - first for p in chunk.prompt_logprob_positions)
        tokens = (chunk.draft_seqs[-1] if chunk.draft_seqs else seq).token_slice(first, last + 1)
        if len(tokens) != len(chunk.positions):
            tokens = array("i", [tokens[p - first] for p in chunk.positions])
        batch.tokens += tokens
        batch.pages += seq.kv.pages[: last // page_size + 1]
        positions += chunk.positions
        query_ends.append(len(positions))
        page_ends.append(len(batch.pages))
        if chunk.samples_token:
            step.sampling_seqs.append(seq)
            outputs.append(len(positions) - 1 - len(chunk.draft_seqs))
            for draft_seq in chunk.draft_seqs:
                step.sampling_seqs.append(draft_seq)
                outputs.append(outputs[-1] + 1)
    batch.positions.fromlist(positions)
    batch.query_starts.fromlist(query_ends)
    batch.page_starts.fromlist(page_ends)
    batch.outputs.fromlist(outputs + prompt_logprob_rows)
    # `real` holds the numbers of tokens and of outputs, before any padding is added.
    batch.real[:] = array("i", [len(batch.tokens), len(batch.outputs)])
    _add_token_metadata(chunks, batch, page_size)
    _add_hybrid_slots(chunks, batch)
    if any(chunk.seq.inputs.images for chunk in chunks):
        return replace(step, images=_build_image_batch(chunks, batch))
    return step


def _add_token_metadata(chunks: list[Chunk], batch: HostBatch, page_size: int) -> None:
    """Fills in the fields that follow from each token's position and chunk, for all the tokens at once."""
    positions = np.array(batch.positions)
    counts = np.diff(batch.query_starts)

    def per_token(per_chunk: Iterable[int | None]) -> NDArray[np.int32]:
        return np.fromiter(per_chunk, np.int32, len(chunks)).repeat(counts)

    seqs = [chunk.seq for chunk in chunks]
    page_indices, offsets = np.divmod(positions, page_size)
    slots = np.array(batch.pages)[per_token(batch.page_starts) + page_indices] * page_size + offsets
    # A token in a shared page has its KV already, and the slot -1 keeps it from being stored again.
    slots[positions < per_token([chunk.num_shared_tokens for chunk in chunks])] = -1
    # A sequence is scheduled only once it has its adapter's slot, so no `lora_slot` is None here.
    lora_slots = per_token([seq.inputs.lora_slot for seq in seqs])
    segments = positions >= per_token([seq.inputs.second_segment_start for seq in seqs])
    batch.slots.frombytes(slots.tobytes())
    batch.adapters.frombytes(lora_slots.tobytes())
    batch.output_adapters.frombytes(lora_slots[batch.outputs].tobytes())
    batch.segments.frombytes(segments.astype(np.int32).tobytes())

    # `notes` says where sparse attention saves each token's query. It is -1 for a token that attends densely.
    batch.notes = array("i", [-1]) * len(positions)
    for row in np.flatnonzero(positions >= per_token([seq.inputs.sparse_start for seq in seqs])).tolist():
        seq = seqs[bisect.bisect_right(batch.query_starts, row) - 1]
        page_index, offset = divmod(batch.positions[row], page_size)
        batch.notes[row] = seq.kv.query_slots[page_index] * page_size + min(
            offset, batch.positions[row] - seq.inputs.sparse_start
        )


def _add_hybrid_slots(chunks: list[Chunk], batch: HostBatch) -> None:
    """Appends the chunks' slots and page tables in the hybrid cache, which the batch calls the "annex"."""
    batch.annex_starts[0] = len(batch.pages)
    for hybrid in [chunk.hybrid_slots for chunk in chunks if chunk.hybrid_slots]:
        batch.annex_slots.extend(hybrid.slots)
        batch.pages.extend(hybrid.page_table)
        batch.annex_starts.append(len(batch.pages))


def _build_image_batch(chunks: list[Chunk], batch: HostBatch) -> ImageBatch:
    """Gathers the features and M-RoPE positions of the step, and puts placeholders in for its image tokens."""
    mrope_positions = array("i")
    rows = array("i")
    num_later_tokens = array("i")
    features: list[bytes] = []
    for chunk, first_row in zip(chunks, batch.query_starts, strict=False):
        images = chunk.seq.inputs.images
        if not images:
            mrope_positions.extend(position for position in chunk.positions for _ in range(3))
            continue
        positions = range(chunk.positions[0], chunk.positions[-1] + 1)
        mrope_positions.extend(images.mrope_positions(positions))
        for image_positions, values in images.features(positions):
            rows.extend(first_row + position - positions.start for position in image_positions)
            num_later_tokens.extend(reversed(range(len(image_positions))))
            features.append(values.tobytes())
    for row in rows:
        batch.tokens[row] = IMAGE_PLACEHOLDER_TOKEN
    return ImageBatch(mrope_positions, rows, num_later_tokens, b"".join(features))
