"""The policies of `--sparse-attention`. Each is a `PageSelector` for a given head size, and a budget.

They differ from the published methods where those lost needles on SmolLM2-360M: summaries are finer, every token
selects, and no layer takes another's selection. `hash` has no dense layers, and `double` keeps whole pages. The first
token of each page always selects for itself.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from shoal.kernels.interface.page_selector import (
    MAX_QUERY_WINDOW,
    NUM_RECENT_PAGES,
    NUM_SINK_PAGES,
    SIGN_BITS,
    PageSelector,
)

_MIN_PAGES = NUM_SINK_PAGES + NUM_RECENT_PAGES + 1


class SparseBudget(NamedTuple):
    """How many keys a token attends to: a fraction of its context, clamped to a range of tokens."""

    fraction: float
    min_tokens: int = 0
    max_tokens: float = math.inf

    def num_selected_pages(self, num_pages: int, page_size: int) -> int:
        """Returns how many pages a token selects if its context has `num_pages`."""
        tokens = min(max(self.fraction * num_pages * page_size, self.min_tokens), self.max_tokens)
        return min(num_pages, max(_MIN_PAGES, int(tokens // page_size)))


class SparsePolicy(NamedTuple):
    """A way to score pages, and its default budget."""

    new_selector: Callable[[int], PageSelector]  # takes the head size
    budget: SparseBudget


SPARSE_POLICIES = {
    # Summarizes each four keys by their mean, and scores the best product with the KV head's mean query.
    "esa": SparsePolicy(lambda head_size: PageSelector("all", "best", 4, head_size), SparseBudget(0.3)),
    # Scores the best product for any query head, in that head's standard deviations. The previous token selects,
    # so offload can prefetch.
    "gsa": SparsePolicy(
        lambda head_size: PageSelector("all", "standard", 4, head_size, lag=1), SparseBudget(0.3, 512, 16384)
    ),
    # Keeps 128 sign bits of each key, under fixed rotations.
    "hash": SparsePolicy(
        lambda head_size: PageSelector("signs", "best", 1, SIGN_BITS), SparseBudget(0.3, max_tokens=8192)
    ),
    # Keeps each pair of keys' largest quarter of channels, and scores softmax mass for the last eight queries.
    "kvstar": SparsePolicy(
        lambda head_size: PageSelector("loudest", "mass", 2, max(1, head_size // 4), query_window=MAX_QUERY_WINDOW),
        SparseBudget(0.25),
    ),
    # Keeps 32 calibrated channels, or half of a narrower head.
    "double": SparsePolicy(
        lambda head_size: PageSelector("calibrated", "best", 1, min(32, head_size // 2)), SparseBudget(0.3)
    ),
}
