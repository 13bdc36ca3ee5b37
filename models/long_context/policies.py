"""The policies of `--sparse-attention`: each is a sieve for a size of head, and a budget."""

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

_LEAST_PAGES = NUM_SINK_PAGES + NUM_RECENT_PAGES + 1


class SparseBudget(NamedTuple):
    """A share of a row's keys, held within a range of tokens."""

    fraction: float
    min_tokens: int = 0
    max_tokens: float = math.inf

    def num_selected_pages(self, count: int, page_size: int) -> int:
        """Of a row that has that many."""
        tokens = min(max(self.fraction * count * page_size, self.min_tokens), self.max_tokens)
        return min(count, max(_LEAST_PAGES, int(tokens // page_size)))


class SparsePolicy(NamedTuple):
    new_selector: Callable[[int], PageSelector]
    budget: SparseBudget


SPARSE_POLICIES = {
    "esa": SparsePolicy(lambda size: PageSelector("all", "best", 4, size), SparseBudget(0.3)),
    "gsa": SparsePolicy(lambda size: PageSelector("all", "standard", 4, size, lag=1), SparseBudget(0.3, 512, 16384)),
    "hash": SparsePolicy(lambda size: PageSelector("signs", "best", 1, SIGN_BITS), SparseBudget(0.3, max_tokens=8192)),
    "kvstar": SparsePolicy(
        lambda size: PageSelector("loudest", "mass", 2, max(1, size // 4), query_window=MAX_QUERY_WINDOW),
        SparseBudget(0.25),
    ),
    "double": SparsePolicy(lambda size: PageSelector("calibrated", "best", 1, min(32, size // 2)), SparseBudget(0.3)),
}
