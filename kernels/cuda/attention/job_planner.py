"""Divides a step's attention into jobs, on the host.

A job is three numbers: a sequence, an index and a count of rows. There are two kinds.

- A *tile job* takes some query rows of one sequence, from the row at that index, through all their keys. Prompts have
  these. Draft tokens take one only in recurrent models.
- A *split job* takes one split of a decoding sequence's keys, and leaves a partial result. So one long context is
  spread over the GPU and cannot hold up a batch. The index counts from the first split that the sequence can see.
  With a count above one, the next sequences have those same keys, which are then read once for all.

Keys are split at multiples of 512. A shared split is read once for up to 64 query heads of a KV head, which is 16
sequences of Llama 8B. Sliding-window layers share none. When the memory for partial results is used up, each further
sequence takes one tile job.

The *plan* is one int32 array. It begins with the length and the offset of each list of jobs. From `PLAN_HEADER_SIZE`
on it has, for each sequence, the number of its first partial result, or -1. The lists follow.
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

KEYS_PER_SPLIT = 512
PLAN_HEADER_SIZE = 8  # a multiple of 4, so that what follows is aligned to 16 bytes

Ints = NDArray[np.int32]

_NO_JOBS = np.empty((0, 3), np.int32)


class AttentionJobList(enum.IntEnum):
    """The lists of jobs in a plan. Each has a launch of its own."""

    TILES = 0
    NARROW_SPLITS = 1  # split jobs whose queries fit a small tile
    WIDE_SPLITS = 2  # split jobs that more sequences share than a small tile holds


class HostPageTables(NamedTuple):
    """A batch's page tables on the host. `Batch` describes the fields."""

    page_starts: Ints
    pages: Ints
    page_size: int


class AttentionPlanInputs(NamedTuple):
    """The parts of a batch that planning reads."""

    query_starts: Ints
    positions: Ints
    tables: HostPageTables | None = None  # given if no token is sparse, so that sequences can share splits
    is_sparse: NDArray[np.bool_] | None = None  # [tokens] whether sparse attention selects the token's pages


@dataclass(frozen=True)
class AttentionJobLimits:
    """The bounds that the tiles, the layer and the memory set on a plan."""

    tile_rows: int  # the most query rows in a tile job
    narrow_rows: int  # the most sequences in a narrow split job
    wide_rows: int  # the most sequences in a wide split job
    max_splits: int  # the most splits that one token can see
    max_partials: int  # the most partial results that there is memory for
    can_share_splits: bool  # sequences with a page in common may share its split


class AttentionJobPlan(NamedTuple):
    """A step's plan, with the counts that size its launches."""

    data: Ints
    job_counts: tuple[int, ...]  # the length of each `AttentionJobList`
    num_partials: int


def max_plan_size(num_tokens: int, num_seqs: int, num_partials: int) -> int:
    """Returns the most int32 numbers that a plan for such a batch can hold."""
    return PLAN_HEADER_SIZE + num_seqs + 3 * (num_tokens + num_partials)


def plan_jobs(batch: AttentionPlanInputs, limits: AttentionJobLimits) -> AttentionJobPlan:
    """Returns the plan that gives split jobs to decoding sequences, and tile jobs to the others."""
    starts = batch.query_starts
    query_lens = starts[1:] - starts[:-1]
    decoding = (query_lens == 1).nonzero()[0]
    splits = np.minimum(batch.positions[starts[decoding]] // KEYS_PER_SPLIT + 1, limits.max_splits)
    ends = splits.cumsum()
    # Sequences for whose partial results there is no memory get a tile job. The GPU is full long before that.
    num_fitting = int(ends.searchsorted(limits.max_partials, "right"))
    tiled = [*(query_lens > 1).nonzero()[0].tolist(), *decoding[num_fitting:].tolist()]
    decoding = decoding[:num_fitting]
    splits = splits[:num_fitting]

    first_partials = np.full(len(query_lens), -1, np.int32)
    first_partials[decoding] = ends[:num_fitting] - splits
    job_seqs = decoding.repeat(splits)
    jobs = np.ones((len(job_seqs), 3), np.int32)
    jobs[:, 0] = job_seqs
    jobs[:, 1] = np.arange(len(job_seqs)) - first_partials[job_seqs]
    lists = [_tile_jobs(batch, tiled, limits.tile_rows), jobs, _NO_JOBS]
    if limits.can_share_splits and limits.wide_rows > 1 and batch.tables and 1 < num_fitting < len(jobs):
        jobs = _share_splits(batch.tables, jobs, limits.wide_rows)
        wide = jobs[:, 2] > limits.narrow_rows
        lists[1:] = jobs[~wide], jobs[wide]

    header = [0] * PLAN_HEADER_SIZE
    offset = PLAN_HEADER_SIZE + len(query_lens)
    for number, job_list in enumerate(lists):
        header[2 * number : 2 * number + 2] = len(job_list), offset
        offset += job_list.size
    data = np.concatenate([header, first_partials, *(job_list.ravel() for job_list in lists)], dtype=np.int32)
    return AttentionJobPlan(data, tuple(map(len, lists)), len(job_seqs))


def _tile_jobs(batch: AttentionPlanInputs, sequences: list[int], max_rows: int) -> Ints:
    """Returns the tile jobs [jobs, 3] of those sequences.

    A token under sparse attention is a job by itself. A sequence's last job is its longest, so that one is put first.
    """
    jobs = []
    for sequence in sequences:
        start, stop = batch.query_starts[sequence : sequence + 2].tolist()
        query_len = stop - start
        num_dense = (
            query_len if batch.is_sparse is None else query_len - int(batch.is_sparse[start:stop].sum())
        )  # dense rows come first
        seq_jobs = [(sequence, row, min(max_rows, num_dense - row)) for row in range(0, num_dense, max_rows)]
        seq_jobs += [(sequence, row, 1) for row in range(num_dense, query_len)]
        jobs += reversed(seq_jobs)
    return np.array(jobs, np.int32) if jobs else _NO_JOBS


def _share_splits(tables: HostPageTables, jobs: Ints, max_rows: int) -> Ints:
    """Joins the jobs of neighbouring sequences that read the same keys, up to `max_rows` in each.

    In a prefix cache, sequences that have a split's last page in common have all the pages before it in common too. A
    step sorts such sequences side by side.
    """
    job_seqs = jobs[:, 0]
    # A sequence's last split is never shared, since it may be unfinished. It gets an id that no other job has.
    is_complete = np.append(job_seqs[1:] == job_seqs[:-1], False)
    last_page = tables.page_starts[job_seqs] + (jobs[:, 1] + 1) * (KEYS_PER_SPLIT // tables.page_size) - 1
    indices = np.arange(len(jobs))
    split_ids = np.where(is_complete, tables.pages[last_page * is_complete], -1 - indices)

    order = jobs[:, 1].argsort(kind="stable")
    job_seqs = job_seqs[order]
    split_ids = split_ids[order]
    opens_run = np.append(True, (split_ids[1:] != split_ids[:-1]) | (job_seqs[1:] != job_seqs[:-1] + 1))
    place_in_run = indices - np.maximum.accumulate(indices * opens_run)
    leaders = (place_in_run % max_rows == 0).nonzero()[0]
    joined: Ints = jobs[order[leaders]]
    joined[:, 2] = np.append(leaders[1:], len(jobs)) - leaders
    return joined
