"""What the scheduler hands the runner, as chunks and as flat arrays, and what comes back."""

import bisect
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.engine.annex import Places
from shoal.engine.request import Score
from shoal.engine.sequence import Sequence
from shoal.kernels.batch import NO_TOKEN, HostBatch, Sights, Sources, empty_batch


@dataclass(slots=True)  # not frozen, since that is slow to make and a step makes one for each sequence
class Chunk:
    """The rows of one sequence in one step."""

    seq: Sequence
    positions: range | list[int]  # a list where Blend leaves some out
    stored: int  # positions below this already have their KV in a shared page
    scored: range  # the positions whose logits score a prompt token
    samples: bool  # the last row yields the next token
    annex: Places | None = None
    guesses: tuple[Sequence, ...] = ()  # each has one of the last rows, and samples too


class Probe(NamedTuple):
    """Makes a step Blend's pass, in place of the forward pass."""

    sources: Sources
    note: Callable[[list[float]], None]  # takes its result


@dataclass(frozen=True, slots=True)
class Step:
    """The logits of `batch.outputs` are one row for each of `sampling`, then the rows of `scoring`."""

    batch: HostBatch
    sampling: list[Sequence]
    scoring: list[Chunk]
    sights: Sights | None = None  # unless no sequence has images
    probe: Probe | None = None


@dataclass(frozen=True, slots=True)
class Result:
    sampled: list[tuple[int, Score | None]]  # for each of the step's `sampling`
    prompt_scores: list[list[Score]]  # for each of its `scoring`
    vectors: list[bytes] = field(default_factory=list)  # for each of its `sampling`, from a model that makes them
    probed: list[float] = field(default_factory=list)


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
        if chunk.scored:
            step.scoring.append(chunk)
            scored_rows.extend(len(positions) + p - first for p in chunk.scored)
        tokens = (chunk.guesses[-1] if chunk.guesses else seq).span(first, last + 1)
        if len(tokens) != len(chunk.positions):
            tokens = array("i", [tokens[p - first] for p in chunk.positions])
        batch.tokens += tokens
        batch.pages += seq.pages[: last // page_size + 1]
        positions += chunk.positions
        query_ends.append(len(positions))
        page_ends.append(len(batch.pages))
        if chunk.samples:
            step.sampling.append(seq)
            outputs.append(len(positions) - 1 - len(chunk.guesses))
            for guess in chunk.guesses:
                step.sampling.append(guess)
                outputs.append(outputs[-1] + 1)
    batch.positions.fromlist(positions)
    batch.query_starts.fromlist(query_ends)
    batch.page_starts.fromlist(page_ends)
    batch.outputs.fromlist(outputs + scored_rows)
    batch.real[:] = array("i", [len(batch.tokens), len(batch.outputs)])
    _describe_rows(chunks, batch, page_size)
    _add_annex(chunks, batch)
    return replace(step, sights=_sights(chunks, batch)) if any(chunk.seq.sight for chunk in chunks) else step


def _describe_rows(chunks: list[Chunk], batch: HostBatch, page_size: int) -> None:
    """Fills in the fields that follow from each row's position and chunk, for all the rows at once."""
    positions = np.array(batch.positions)
    counts = np.diff(batch.query_starts)

    def by_row(by_chunk: Iterable[int | None]) -> NDArray[np.int32]:
        return np.fromiter(by_chunk, np.int32, len(chunks)).repeat(counts)

    seqs = [chunk.seq for chunk in chunks]
    numbers, offsets = np.divmod(positions, page_size)
    slots = np.array(batch.pages)[by_row(batch.page_starts) + numbers] * page_size + offsets
    slots[positions < by_row([chunk.stored for chunk in chunks])] = -1
    adapters = by_row([seq.adapter_slot for seq in seqs])  # none is None by now
    segments = positions >= by_row([seq.second for seq in seqs])
    batch.slots.frombytes(slots.tobytes())
    batch.adapters.frombytes(adapters.tobytes())
    batch.output_adapters.frombytes(adapters[batch.outputs].tobytes())
    batch.segments.frombytes(segments.astype(np.int32).tobytes())

    batch.notes = array("i", [-1]) * len(positions)
    for row in np.flatnonzero(positions >= by_row([seq.listed_from for seq in seqs])).tolist():
        seq = seqs[bisect.bisect_right(batch.query_starts, row) - 1]
        number, offset = divmod(batch.positions[row], page_size)
        batch.notes[row] = seq.notes[number] * page_size + min(offset, batch.positions[row] - seq.listed_from)


def _add_annex(chunks: list[Chunk], batch: HostBatch) -> None:
    batch.annex_starts[0] = len(batch.pages)
    for places in [chunk.annex for chunk in chunks if chunk.annex]:
        batch.annex_slots.extend(places.slots)
        batch.pages.extend(places.table)
        batch.annex_starts.append(len(batch.pages))


def _sights(chunks: list[Chunk], batch: HostBatch) -> Sights:
    places, rows, features = array("i"), array("i"), list[bytes]()
    for chunk, first in zip(chunks, batch.query_starts, strict=False):
        sight, positions = chunk.seq.sight, range(chunk.positions[0], chunk.positions[-1] + 1)
        places.extend(sight.places(positions) if sight else (p for p in chunk.positions for _ in range(3)))
        for own, values in sight.features(positions) if sight else ():
            rows.extend(first + p - positions.start for p in own)
            features.append(values.tobytes())
    for row in rows:
        batch.tokens[row] = NO_TOKEN
    return Sights(places, rows, b"".join(features))
