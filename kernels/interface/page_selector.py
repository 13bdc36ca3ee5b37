"""How sparse attention sums up a page, and scores it. Importing it does not load torch."""

from dataclasses import dataclass
from typing import Literal, get_args

NUM_SINK_PAGES, NUM_RECENT_PAGES = 1, 4  # that are always kept. A row's own page is among the latest
SIGN_BITS = 128
SUMMARY_HEADER_BYTES = 16  # bytes of a summary, which begin with its float32 scale
MAX_QUERY_WINDOW = 8  # these five are also in cpu/csrc/summary.h

SummaryKind = Literal["all", "loudest", "calibrated", "signs"]
ScoringRule = Literal["best", "standard", "mass"]


@dataclass(frozen=True)
class PageSelector:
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

    summary_kind: SummaryKind
    scoring_rule: ScoringRule
    keys_per_unit: int
    num_channels: int
    refresh_interval: int = 1  # rows between fresh choices
    lag: int = 0  # rows by which a choice is made ahead of its use
    query_window: int = 1

    @property
    def needs_saved_queries(self) -> bool:
        return (self.refresh_interval, self.lag, self.query_window) != (1, 0, 1)

    @property
    def kernel_ids(self) -> tuple[int, int]:
        """Of `picks` and `vote`, as the kernels take them."""
        return get_args(SummaryKind).index(self.summary_kind), get_args(ScoringRule).index(self.scoring_rule)

    @property
    def codes_offset(self) -> int:
        return SUMMARY_HEADER_BYTES + _aligned(self.num_channels) * (self.summary_kind == "loudest")

    def last_query_index(self, index: int) -> int:
        return max(0, index - index % self.refresh_interval - self.lag)

    def summary_bytes(self, page_size: int) -> int:
        each = SIGN_BITS // 8 if self.summary_kind == "signs" else self.num_channels
        return self.codes_offset + _aligned(page_size // self.keys_per_unit * each)


def _aligned(size: int) -> int:
    return size + -size % SUMMARY_HEADER_BYTES
