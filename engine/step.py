"""What the scheduler hands the runner, as chunks and as flat arrays, and what comes back."""

import bisect
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shoal.engine.annex import Places
from shoal.engine.request import Score
from shoal.engine.sequence import Sequence
from shoal.kernels.batch import NO_TOKEN, HostBatch, Sights, Sources, empty_batch


@dataclass(frozen=True, slots=True)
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
    batch = empty_batch()
    step, scored_rows = Step(batch, [], []), array("i")
    # In page order, sequences with a common prefix are neighbours, and attention reads it once.
    chunks = sorted(chunks, key=lambda chunk: chunk.seq.pages)
    for chunk in chunks:
        seq, positions, pages = chunk.seq, chunk.positions, chunk.seq.pages
        if chunk.scored:
            step.scoring.append(chunk)
            scored_rows.extend(len(batch.tokens) + p - positions[0] for p in chunk.scored)
        tokens = (chunk.guesses[-1] if chunk.guesses else seq).span(positions[0], positions[-1] + 1)
        batch.tokens.extend(tokens if len(tokens) == len(positions) else (tokens[p - positions[0]] for p in positions))
        batch.positions.extend(positions)
        assert seq.adapter_slot is not None
        batch.adapters.extend([seq.adapter_slot] * len(positions))
        firsts = bisect.bisect_left(positions, seq.second)
        batch.segments.extend([0] * firsts + [1] * (len(positions) - firsts))
        batch.notes.extend([-1] * (dense := bisect.bisect_left(positions, seq.listed_from)))
        for p in positions[dense:]:
            batch.notes.append(seq.notes[p // page_size] * page_size + min(p % page_size, p - seq.listed_from))
        for p in positions:
            batch.slots.append(pages[p // page_size] * page_size + p % page_size if p >= chunk.stored else -1)
        batch.pages.extend(pages[: positions[-1] // page_size + 1])
        batch.query_starts.append(len(batch.tokens))
        batch.page_starts.append(len(batch.pages))
        if chunk.samples:
            step.sampling.extend((seq, *chunk.guesses))
            batch.outputs.extend(range(len(batch.tokens) - 1 - len(chunk.guesses), len(batch.tokens)))
    batch.annex_starts[0] = len(batch.pages)
    for places in (chunk.annex for chunk in chunks if chunk.annex):
        batch.annex_slots.extend(places.slots)
        batch.pages.extend(places.table)
        batch.annex_starts.append(len(batch.pages))
    batch.outputs.extend(scored_rows)
    batch.output_adapters.extend(batch.adapters[row] for row in batch.outputs)
    batch.real[:] = array("i", [len(batch.tokens), len(batch.outputs)])
    return replace(step, sights=_sights(chunks, batch)) if any(chunk.seq.sight for chunk in chunks) else step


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
