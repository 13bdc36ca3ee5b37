"""Computes what each row of logits reports: its token's logprob, the most likely tokens, and the ids that were named.

A token's value has the same bits in all three places, whatever this row or any other asks for.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.engine.request import Logprob
from shoal.kernels.backend import Backend

LOGPROB_FLOOR = -9999.0  # reported in place of any lower logprob, since JSON has no infinity
# The kernels list the most likely tokens one at a time. For more than this many, sorting is faster.
_MAX_KERNEL_TOP_LOGPROBS = 512
_MAX_SORTED_LOGITS = 1 << 22  # sorted in one go, which bounds the temporary memory


class LogprobQuery(NamedTuple):
    """What to report for one row, besides its own token."""

    num_top: int = 0
    token_ids: tuple[int, ...] = ()
    as_logits: bool = False  # report the logits themselves, without normalizing them


def compute_logprobs(
    backend: Backend, logits: Tensor, tokens: Tensor, queries: list[LogprobQuery]
) -> Callable[[], list[Logprob]]:
    """Queues the work for each row's token and query, and returns a function that waits for the results."""
    vocab_size = logits.shape[1]
    num_listed = max((query.num_top for query in queries if query.num_top <= _MAX_KERNEL_TOP_LOGPROBS), default=0)
    values, ids = backend.compute_logprobs(logits, tokens, min(num_listed, vocab_size))
    fetch_values = backend.download_array(_floored(values))
    fetch_ids = backend.download_array(ids)
    gathered = _gather_other_values(backend, logits, tokens, ids[:, 1:], queries)

    def wait() -> list[Logprob]:
        all_values = fetch_values()
        all_ids = fetch_ids()
        # Column 0 is about the row's own token: its logprob, and in place of an id, its rank.
        ranks = all_ids[:, 0].tolist()
        results = [Logprob(value, rank, []) for value, rank in zip(all_values[:, 0].tolist(), ranks, strict=True)]
        for row, query in enumerate(queries):
            if query.num_top and not _needs_gathering(query):
                top = slice(1, 1 + query.num_top)
                results[row].top_logprobs = _pairs(all_ids[row, top], all_values[row, top])
        for group in gathered:
            top = slice(1, 1 + group.num_top)
            named = slice(top.stop, None)
            for row, row_ids, row_values in zip(group.rows, group.fetch_ids(), group.fetch_values(), strict=True):
                results[row].logprob = float(row_values[0])
                results[row].top_logprobs = _pairs(row_ids[top], row_values[top])
                results[row].token_id_logprobs = _pairs(row_ids[named], row_values[named])
        return results

    return wait


def top_token_ids(logits: Tensor, count: int) -> Tensor:
    """Returns each row's `count` most likely tokens as int64, best first. The lower id wins a tie."""
    bits = (logits + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers in the order of the floats
    # With the id in its low half no two keys are equal, so the result does not depend on how torch selects.
    keys = (ordered.long() << 32) - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(count).indices


class _GatheredRows(NamedTuple):
    """Rows whose queries have one shape. The columns are the row's own token, the top ones, and the named ones."""

    rows: list[int]
    num_top: int
    fetch_ids: Callable[[], np.ndarray]
    fetch_values: Callable[[], np.ndarray]


def _needs_gathering(query: LogprobQuery) -> bool:
    """Returns whether a query asks for more than `Backend.compute_logprobs` is used for."""
    return query.num_top > _MAX_KERNEL_TOP_LOGPROBS or bool(query.token_ids) or query.as_logits


def _gather_other_values(
    backend: Backend, logits: Tensor, tokens: Tensor, listed_ids: Tensor, queries: list[LogprobQuery]
) -> list[_GatheredRows]:
    """Queues the queries that need gathering. `listed_ids` has the top tokens that the kernel found for each row."""
    vocab_size = logits.shape[1]
    rows_by_shape: defaultdict[tuple[int, int, bool], list[int]] = defaultdict(list)
    for row, query in enumerate(queries):
        if _needs_gathering(query):
            rows_by_shape[min(query.num_top, vocab_size), len(query.token_ids), query.as_logits].append(row)
    groups = []
    for (num_top, num_named, as_logits), rows in rows_by_shape.items():
        indices = backend.upload(np.array(rows, np.int64))
        group_logits = logits if len(rows) == len(logits) else logits[indices]
        if num_top <= listed_ids.shape[1]:
            top_ids = listed_ids[indices, :num_top].long()
        else:
            parts = group_logits.split(max(1, _MAX_SORTED_LOGITS // vocab_size))
            top_ids = torch.cat([top_token_ids(part, num_top) for part in parts])
        columns = [tokens[indices, None].long(), top_ids]
        if num_named:
            columns.append(backend.upload(np.array([queries[row].token_ids for row in rows], np.int64)))
        ids = torch.cat(columns, 1)
        values = group_logits.gather(1, ids)
        if not as_logits:
            values -= backend.log_normalizers(group_logits)[:, None]
        fetch_ids = backend.download_array(ids.int())
        groups.append(_GatheredRows(rows, num_top, fetch_ids, backend.download_array(_floored(values))))
    return groups


def _floored(values: Tensor) -> Tensor:
    # The comparison is false for NaN, so NaN also becomes the floor.
    return torch.where(values > LOGPROB_FLOOR, values, LOGPROB_FLOOR)


def _pairs(ids: np.ndarray, values: np.ndarray) -> list[tuple[int, float]]:
    return list(zip(ids.tolist(), values.tolist(), strict=True))
