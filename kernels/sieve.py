"""How sparse attention sums up a page, and scores it. Importing it does not load torch."""

from dataclasses import dataclass
from typing import Literal, get_args

FIRST_PAGES, LATEST_PAGES = 1, 4  # that are always kept. A row's own page is among the latest
SIGN_BITS = 128
HEADER = 16  # bytes of a summary, which begin with its float32 scale
MAX_WINDOW = 8  # these five are also in cpu/csrc/summary.h

Picks = Literal["all", "loudest", "calibrated", "signs"]
Vote = Literal["best", "standard", "mass"]


@dataclass(frozen=True)
class Sieve:
    """A full page has a summary for each KV head. Runs of `merged` keys are averaged into *units*, of which it keeps
    `channels` numbers, as int8 [channels, units] under one scale. It `picks`:

    - all: every channel.
    - loudest: those with the largest mean magnitude in that page. Their numbers come first, a byte each, in order.
    - calibrated: those that the layer's terms list, as int32 [KV heads, channels].
    - signs: for each key, the signs of its product with the terms, float32 [SIGN_BITS, size], the low bit first.

    A unit's score is its product with a query, or the count of signs that they share. The `vote` makes a page's:

    - best: its best unit's, for the mean query of the KV head's group.
    - standard: its best unit's for any one query head, in standard deviations above that head's mean.
    - mass: its units' share of a softmax, summed over the mean queries of the last `window` rows.

    Means and softmaxes are over the pages that are not always kept.

    A row at `index` in its note (see `Batch.notes`) votes with the queries up to `anchor(index)`. So a choice never
    depends on a row of an earlier page, and a sequence that resumes after any page makes the same ones.
    """

    picks: Picks
    vote: Vote
    merged: int
    channels: int
    every: int = 1  # rows between fresh choices
    lag: int = 0  # rows by which a choice is made ahead of its use
    window: int = 1

    @property
    def remembers(self) -> bool:
        return (self.every, self.lag, self.window) != (1, 0, 1)

    @property
    def numbers(self) -> tuple[int, int]:
        """Of `picks` and `vote`, as the kernels take them."""
        return get_args(Picks).index(self.picks), get_args(Vote).index(self.vote)

    @property
    def codes_start(self) -> int:
        return HEADER + _aligned(self.channels) * (self.picks == "loudest")

    def anchor(self, index: int) -> int:
        return max(0, index - index % self.every - self.lag)

    def summary_bytes(self, page_size: int) -> int:
        each = SIGN_BITS // 8 if self.picks == "signs" else self.channels
        return self.codes_start + _aligned(page_size // self.merged * each)


def _aligned(size: int) -> int:
    return size + -size % HEADER
