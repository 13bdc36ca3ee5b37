"""What the scheduler hands the runner, as chunks and as flat arrays, and what comes back."""

import bisect
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.engine.cache.hybrid import HybridSlots
from shoal.engine.request import Logprob
from shoal.engine.sequence import Sequence
from shoal.kernels.batch import IMAGE_PLACEHOLDER_TOKEN, BlendSources, HostBatch, ImageBatch, empty_batch


@dataclass(slots=True)  # not frozen, since that is slow to make and a step makes one for each sequence
class Chunk:
    """The rows of one sequence in one step."""

    seq: Sequence
    positions: range | list[int]  # a list where Blend leaves some out
    num_shared_tokens: int  # positions below this already have their KV in a shared page
    prompt_logprob_positions: range  # the positions whose logits score a prompt token
    samples_token: bool  # the last row yields the next token
    hybrid_slots: HybridSlots | None = None
    draft_seqs: tuple[Sequence, ...] = ()  # each has one of the last rows, and samples too


class BlendProbe(NamedTuple):
    """Makes a step Blend's pass, in place of the forward pass."""

    sources: BlendSources
    on_result: Callable[[list[float]], None]  # takes its result


@dataclass(frozen=True, slots=True)
class Step:
    """The logits of `batch.outputs` are one row for each of `sampling`, then the rows of `scoring`."""

    batch: HostBatch
    sampling_seqs: list[Sequence]
    prompt_logprob_chunks: list[Chunk]
    images: ImageBatch | None = None  # unless no sequence has images
    blend_probe: BlendProbe | None = None


@dataclass(frozen=True, slots=True)
class StepResult:
    sampled: list[tuple[int, Logprob | None]]  # for each of the step's `sampling`
    prompt_logprobs: list[list[Logprob]]  # for each of its `scoring`
    pooled: list[bytes] = field(default_factory=list)  # for each of its `sampling`, from a model that makes them
    blend_deviations: list[float] = field(default_factory=list)


def build_step(chunks: list[Chunk], page_size: int) -> Step:
    """Lays the chunks out as a batch, and says which sequence each row of its logits is for."""
    batch = empty_batch()
    step = Step(batch, [], [])
    # In page order, sequences with a common prefix are neighbours, and attention reads it once.
    chunks = sorted(chunks, key=attrgetter("seq.pages"))
    positions: list[int] = []
    query_ends = []
    page_ends = []
    outputs: list[int] = []
    scored_rows: list[int] = []
    for chunk in chunks:
        seq = chunk.seq
        first = chunk.positions[0]
        last = chunk.positions[-1]
        if chunk.prompt_logprob_positions:
            step.prompt_logprob_chunks.append(chunk)
            scored_rows.extend(len(positions) + p - first for p in chunk.prompt_logprob_positions)
        tokens = (chunk.draft_seqs[-1] if chunk.draft_seqs else seq).token_slice(first, last + 1)
        if len(tokens) != len(chunk.positions):
            tokens = array("i", [tokens[p - first] for p in chunk.positions])
        batch.tokens += tokens
        batch.pages += seq.pages[: last // page_size + 1]
        positions += chunk.positions
        query_ends.append(len(positions))
        page_ends.append(len(batch.pages))
        if chunk.samples_token:
            step.sampling_seqs.append(seq)
            outputs.append(len(positions) - 1 - len(chunk.draft_seqs))
            for guess in chunk.draft_seqs:
                step.sampling_seqs.append(guess)
                outputs.append(outputs[-1] + 1)
    batch.positions.fromlist(positions)
    batch.query_starts.fromlist(query_ends)
    batch.page_starts.fromlist(page_ends)
    batch.outputs.fromlist(outputs + scored_rows)
    batch.real[:] = array("i", [len(batch.tokens), len(batch.outputs)])
    _describe_rows(chunks, batch, page_size)
    _add_annex(chunks, batch)
    return replace(step, images=_sights(chunks, batch)) if any(chunk.seq.images for chunk in chunks) else step


def _describe_rows(chunks: list[Chunk], batch: HostBatch, page_size: int) -> None:
    """Fills in the fields that follow from each row's position and chunk, for all the rows at once."""
    positions = np.array(batch.positions)
    counts = np.diff(batch.query_starts)

    def by_row(by_chunk: Iterable[int | None]) -> NDArray[np.int32]:
        return np.fromiter(by_chunk, np.int32, len(chunks)).repeat(counts)

    seqs = [chunk.seq for chunk in chunks]
    numbers, offsets = np.divmod(positions, page_size)
    slots = np.array(batch.pages)[by_row(batch.page_starts) + numbers] * page_size + offsets
    slots[positions < by_row([chunk.num_shared_tokens for chunk in chunks])] = -1
    adapters = by_row([seq.lora_slot for seq in seqs])  # none is None by now
    segments = positions >= by_row([seq.second_segment_start for seq in seqs])
    batch.slots.frombytes(slots.tobytes())
    batch.adapters.frombytes(adapters.tobytes())
    batch.output_adapters.frombytes(adapters[batch.outputs].tobytes())
    batch.segments.frombytes(segments.astype(np.int32).tobytes())

    batch.notes = array("i", [-1]) * len(positions)
    for row in np.flatnonzero(positions >= by_row([seq.sparse_start for seq in seqs])).tolist():
        seq = seqs[bisect.bisect_right(batch.query_starts, row) - 1]
        number, offset = divmod(batch.positions[row], page_size)
        batch.notes[row] = seq.query_slots[number] * page_size + min(offset, batch.positions[row] - seq.sparse_start)


def _add_annex(chunks: list[Chunk], batch: HostBatch) -> None:
    batch.annex_starts[0] = len(batch.pages)
    for places in [chunk.hybrid_slots for chunk in chunks if chunk.hybrid_slots]:
        batch.annex_slots.extend(places.slots)
        batch.pages.extend(places.page_table)
        batch.annex_starts.append(len(batch.pages))


def _sights(chunks: list[Chunk], batch: HostBatch) -> ImageBatch:
    places, rows, features = array("i"), array("i"), list[bytes]()
    for chunk, first in zip(chunks, batch.query_starts, strict=False):
        sight, positions = chunk.seq.images, range(chunk.positions[0], chunk.positions[-1] + 1)
        places.extend(sight.mrope_positions(positions) if sight else (p for p in chunk.positions for _ in range(3)))
        for own, values in sight.features(positions) if sight else ():
            rows.extend(first + p - positions.start for p in own)
            features.append(values.tobytes())
    for row in rows:
        batch.tokens[row] = IMAGE_PLACEHOLDER_TOKEN
    return ImageBatch(places, rows, b"".join(features))
