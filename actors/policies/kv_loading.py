"""Whether stored pages are fetched, or computed again."""

import itertools
from collections.abc import Sequence

# A fetch may take this much longer than computing would, since it leaves the device to other requests.
MARGIN_SECONDS = 0.1
STALL_SECONDS = 1.0  # by which a load may fall behind
MAX_LOOKUP_SECONDS = 5.0


def num_pages_to_load(fetch_seconds: Sequence[float], compute_seconds: float | None) -> int:
    """Of a prefix's pages, each with the time to fetch it. `compute_seconds` is for one page, if it is known."""
    if compute_seconds is None:
        return len(fetch_seconds)
    gains = [0.0, *itertools.accumulate(compute_seconds - seconds for seconds in fetch_seconds)]
    least = max(gains) - MARGIN_SECONDS
    return max(count for count, gain in enumerate(gains) if gain >= least)


def lookup_timeout_seconds(pages: int, compute_seconds: float | None) -> float:
    """For a store or a donor to say which of that many pages it has: no longer than computing them would take."""
    return min(MAX_LOOKUP_SECONDS, MARGIN_SECONDS + pages * (compute_seconds or MAX_LOOKUP_SECONDS))


def load_timeout_seconds(pages: int, compute_seconds: float | None) -> float:
    """For that many pages to come. A replica that has timed no step yet is patient."""
    return STALL_SECONDS + pages * compute_seconds if compute_seconds else MAX_LOOKUP_SECONDS + pages * MARGIN_SECONDS
