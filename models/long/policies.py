"""The policies of `--sparse-attention`: each is a sieve for a size of head, and a budget."""

import math
from collections.abc import Callable
from typing import NamedTuple

from shoal.kernels.sieve import FIRST_PAGES, LATEST_PAGES, MAX_WINDOW, SIGN_BITS, Sieve

_LEAST_PAGES = FIRST_PAGES + LATEST_PAGES + 1


class Budget(NamedTuple):
    """A share of a row's keys, held within a range of tokens."""

    share: float
    least: int = 0
    most: float = math.inf

    def pages(self, count: int, page_size: int) -> int:
        """Of a row that has that many."""
        tokens = min(max(self.share * count * page_size, self.least), self.most)
        return min(count, max(_LEAST_PAGES, int(tokens // page_size)))


class Policy(NamedTuple):
    sieve: Callable[[int], Sieve]
    budget: Budget


POLICIES = {
    "esa": Policy(lambda size: Sieve("all", "best", 4, size), Budget(0.3)),
    "gsa": Policy(lambda size: Sieve("all", "standard", 4, size, lag=1), Budget(0.3, 512, 16384)),
    "hash": Policy(lambda size: Sieve("signs", "best", 1, SIGN_BITS), Budget(0.3, most=8192)),
    "kvstar": Policy(lambda size: Sieve("loudest", "mass", 2, max(1, size // 4), window=MAX_WINDOW), Budget(0.25)),
    "double": Policy(lambda size: Sieve("calibrated", "best", 1, min(32, size // 2)), Budget(0.3)),
}
