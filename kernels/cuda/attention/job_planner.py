"""Divides a step's attention into jobs, on the host.

A job is three numbers: a sequence, an index and a count of rows. There are two kinds.

- A *tile job* takes some rows of one sequence, from the row at that index, through all their keys. Prompts have these.
- A *split job* takes one split of a decoding sequence's keys, and leaves a partial result. So one long context is
  spread over the GPU and cannot hold up a batch. The index counts from the first split that the sequence can see.
  With a count above one, the next sequences have those same keys, which are then read once for all.

The *plan* is one int32 array. It begins with the length and the offset of each list of jobs. From `HEADER` on it has,
for each sequence, the number of its first partial result, or -1. The lists follow.
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

KEYS_PER_SPLIT = 512  # keys
PLAN_HEADER_SIZE = 8  # a multiple of 4, so that what follows is aligned to 16 bytes

Ints = NDArray[np.int32]

_NO_JOBS = np.empty((0, 3), np.int32)


class AttentionJobList(enum.IntEnum):
    TILES = 0
    NARROW_SPLITS = 1  # for a small tile of queries
    WIDE_SPLITS = 2  # those that more sequences share than such a tile holds


class HostPageTables(NamedTuple):
    """A batch's page tables. `Batch` has the terms."""

    page_starts: Ints
    pages: Ints
    page_size: int


class AttentionPlanInputs(NamedTuple):
    """What planning reads of a batch."""

    query_starts: Ints
    positions: Ints
    tables: HostPageTables | None = None  # if every row reads its table, so that sequences can share splits
    listed: NDArray[np.bool_] | None = None  # for each row, whether it reads a list of pages instead


@dataclass(frozen=True)
class AttentionJobLimits:
    tile_rows: int  # the most rows in a job of each list
    narrow_rows: int
    wide_rows: int
    max_splits: int  # the most that a row can see
    max_partials: int  # the most partial results that there is memory for
    can_share_splits: bool  # sequences with a page in common may share its split


class AttentionJobPlan(NamedTuple):
    data: Ints
    job_counts: tuple[int, ...]  # of each `JobList`
    num_partials: int


def max_plan_size(rows: int, sequences: int, partials: int) -> int:
    return PLAN_HEADER_SIZE + sequences + 3 * (rows + partials)


def plan_jobs(batch: AttentionPlanInputs, limits: AttentionJobLimits) -> AttentionJobPlan:
    starts = batch.query_starts
    heights = starts[1:] - starts[:-1]
    decoding = (heights == 1).nonzero()[0]
    splits = np.minimum(batch.positions[starts[decoding]] // KEYS_PER_SPLIT + 1, limits.max_splits)
    ends = splits.cumsum()
    # Sequences for whose partial results there is no memory get a tile job. The GPU is full long before that.
    fitting = int(ends.searchsorted(limits.max_partials, "right"))
    tiled = [*(heights > 1).nonzero()[0].tolist(), *decoding[fitting:].tolist()]
    decoding = decoding[:fitting]
    splits = splits[:fitting]

    first_partials = np.full(len(heights), -1, np.int32)
    first_partials[decoding] = ends[:fitting] - splits
    owners = decoding.repeat(splits)
    jobs = np.ones((len(owners), 3), np.int32)
    jobs[:, 0] = owners
    jobs[:, 1] = np.arange(len(owners)) - first_partials[owners]
    lists = [_tile_jobs(batch, tiled, limits.tile_rows), jobs, _NO_JOBS]
    if limits.can_share_splits and limits.wide_rows > 1 and batch.tables and 1 < fitting < len(jobs):
        jobs = _share_splits(batch.tables, jobs, limits.wide_rows)
        wide = jobs[:, 2] > limits.narrow_rows
        lists[1:] = jobs[~wide], jobs[wide]

    header = [0] * PLAN_HEADER_SIZE
    offset = PLAN_HEADER_SIZE + len(heights)
    for number, own in enumerate(lists):
        header[2 * number : 2 * number + 2] = len(own), offset
        offset += own.size
    numbers = np.concatenate([header, first_partials, *(own.ravel() for own in lists)], dtype=np.int32)
    return AttentionJobPlan(numbers, tuple(map(len, lists)), len(owners))


def _tile_jobs(batch: AttentionPlanInputs, sequences: list[int], most_rows: int) -> Ints:
    """A listed row is a job by itself. A sequence's last job is its longest, so that one is put first."""
    jobs = []
    for sequence in sequences:
        start, stop = batch.query_starts[sequence : sequence + 2].tolist()
        height = stop - start
        dense = height if batch.listed is None else height - int(batch.listed[start:stop].sum())  # these come first
        own = [(sequence, row, min(most_rows, dense - row)) for row in range(0, dense, most_rows)]
        own += [(sequence, row, 1) for row in range(dense, height)]
        jobs += reversed(own)
    return np.array(jobs, np.int32) if jobs else _NO_JOBS


def _share_splits(tables: HostPageTables, jobs: Ints, most_rows: int) -> Ints:
    """Joins the jobs of neighbouring sequences that read the same keys, up to `most_rows` in each.

    In a prefix cache, sequences that have a split's last page in common have all the pages before it in common too. A
    step sorts such sequences side by side.
    """
    owners = jobs[:, 0]
    # A sequence's last split is never shared, since it may be unfinished. It gets a name that no other job has.
    whole = np.append(owners[1:] == owners[:-1], False)
    last_page = tables.page_starts[owners] + (jobs[:, 1] + 1) * (KEYS_PER_SPLIT // tables.page_size) - 1
    every = np.arange(len(jobs))
    names = np.where(whole, tables.pages[last_page * whole], -1 - every)

    order = jobs[:, 1].argsort(kind="stable")
    owners = owners[order]
    names = names[order]
    opens_run = np.append(True, (names[1:] != names[:-1]) | (owners[1:] != owners[:-1] + 1))
    place_in_run = every - np.maximum.accumulate(every * opens_run)
    leaders = (place_in_run % most_rows == 0).nonzero()[0]
    joined: Ints = jobs[order[leaders]]
    joined[:, 2] = np.append(leaders[1:], len(jobs)) - leaders
    return joined
