"""Describes how sparse attention summarizes and scores a KV page. Importing this module does not load torch."""

from dataclasses import dataclass
from typing import Literal, get_args

# These five constants are repeated in cpu/csrc/attention/summary.h.
NUM_SINK_PAGES = 1  # the first pages of a sequence, which are always kept
NUM_RECENT_PAGES = 4  # the latest pages, which are always kept; they include the token's page
SIGN_BITS = 128
SUMMARY_HEADER_BYTES = 16  # a summary's header, which begins with its float32 scale
MAX_QUERY_WINDOW = 8

SummaryKind = Literal["all", "loudest", "calibrated", "signs"]
ScoringRule = Literal["best", "standard", "mass"]


@dataclass(frozen=True)
class PageSelector:
    """A method of choosing the pages that a token attends to.

    A full page has a summary for each KV head. Each run of `keys_per_unit` keys is averaged into a *unit*. The summary
    keeps `num_channels` channels of each unit, as int8 [channels, units] with one scale. `summary_kind` says which:

    - all: every channel.
    - loudest: the channels with the largest mean magnitude in that page. Their indices come first, one byte each, in
      ascending order.
    - calibrated: the channels that the layer's `summary_params` lists, as int32 [KV heads, channels].
    - signs: for each key, the signs of its product with `summary_params`, float32 [SIGN_BITS, head size], low bit
      first.

    A unit's score is its dot product with a query, or the number of signs that they share. `scoring_rule` says how
    those give the page's score:

    - best: the best unit's score, for the mean query of the KV head's group.
    - standard: the best unit's score for any one query head, in standard deviations above that head's mean.
    - mass: the units' share of a softmax, summed over the mean queries of the last `query_window` tokens.

    Means and softmaxes are over the pages that are not always kept.

    The token at `index` in its query slot (see `Batch.notes`) selects with the queries up to `last_query_index(index)`.
    So a selection never depends on a token of an earlier page, and a sequence that resumes after any page selects the
    same pages as before.
    """

    summary_kind: SummaryKind
    scoring_rule: ScoringRule
    keys_per_unit: int
    num_channels: int
    refresh_interval: int = 1  # tokens between new selections
    lag: int = 0  # tokens by which a selection is made ahead of its use
    query_window: int = 1

    @property
    def needs_saved_queries(self) -> bool:
        """Returns whether a selection reads earlier tokens' queries, which must then be saved."""
        return (self.refresh_interval, self.lag, self.query_window) != (1, 0, 1)

    @property
    def kernel_ids(self) -> tuple[int, int]:
        """Returns the numbers by which kernels know `summary_kind` and `scoring_rule`."""
        return get_args(SummaryKind).index(self.summary_kind), get_args(ScoringRule).index(self.scoring_rule)

    @property
    def codes_offset(self) -> int:
        """Returns the offset in bytes of a summary's values, which follow its header and any channel indices."""
        if self.summary_kind == "loudest":
            return SUMMARY_HEADER_BYTES + _aligned(self.num_channels)
        return SUMMARY_HEADER_BYTES

    def last_query_index(self, index: int) -> int:
        """Returns the index of the latest query that the token at `index` of a query slot selects its pages with."""
        return max(0, index - index % self.refresh_interval - self.lag)

    def summary_bytes(self, page_size: int) -> int:
        """Returns the size of one KV head's summary of one page."""
        bytes_per_unit = SIGN_BITS // 8 if self.summary_kind == "signs" else self.num_channels
        return self.codes_offset + _aligned(page_size // self.keys_per_unit * bytes_per_unit)


def _aligned(size: int) -> int:
    """Rounds `size` up to a multiple of the header's size."""
    return size + -size % SUMMARY_HEADER_BYTES
