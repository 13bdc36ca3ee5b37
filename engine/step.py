"""What the scheduler hands the runner: one step's chunks, and the same as flat arrays."""

from array import array
from dataclasses import dataclass

from shoal.engine.sequence import Sequence
from shoal.kernels.batch import Batch


@dataclass(frozen=True, slots=True)
class Chunk:
    """The rows of one sequence in one step."""

    seq: Sequence
    positions: range
    stored: int  # positions below this already have their KV in a shared page
    scored: range  # the positions whose logits score a prompt token
    samples: bool  # the last row yields the next token


@dataclass(frozen=True, slots=True)
class Step:
    """The logits of `batch.outputs` are one row for each of `sampling`, then the rows of `scoring`."""

    batch: "Batch[array[int]]"
    sampling: list[Sequence]
    scoring: list[Chunk]


def build_step(chunks: list[Chunk], page_size: int) -> Step:
    batch = Batch(*(array("i", start) for start in ([], [], [], [0], [0], [], [])))
    step, scored_rows = Step(batch, [], []), array("i")
    # In page order, sequences with a common prefix are neighbours, and attention reads it once.
    for chunk in sorted(chunks, key=lambda chunk: chunk.seq.pages):
        seq, positions, pages = chunk.seq, chunk.positions, chunk.seq.pages
        if chunk.scored:
            step.scoring.append(chunk)
            scored_rows.extend(len(batch.tokens) + p - positions.start for p in chunk.scored)
        batch.tokens.extend(seq.tokens[positions.start : positions.stop])
        batch.positions.extend(positions)
        for p in positions:
            batch.slots.append(pages[p // page_size] * page_size + p % page_size if p >= chunk.stored else -1)
        batch.pages.extend(pages[: positions[-1] // page_size + 1])
        batch.query_starts.append(len(batch.tokens))
        batch.page_starts.append(len(batch.pages))
        if chunk.samples:
            step.sampling.append(seq)
            batch.outputs.append(len(batch.tokens) - 1)
    batch.outputs.extend(scored_rows)
    return step
