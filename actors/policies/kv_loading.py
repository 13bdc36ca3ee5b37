"""Decides whether stored KV pages are fetched or recomputed, and how long a request waits for them.

Each replica times both fetching and computing. Throughout, `compute_seconds` is the time to compute one page, or None
if the replica has not timed a step yet.
"""

import itertools
from collections.abc import Sequence

# A fetch may take this much longer than computing would, since it leaves the device to other requests.
MARGIN_SECONDS = 0.1
STALL_SECONDS = 1.0  # a load is abandoned once it is this far behind what computing would have done
MAX_LOOKUP_SECONDS = 5.0


def num_pages_to_load(fetch_seconds: Sequence[float], compute_seconds: float | None) -> int:
    """Returns the length of the longest prefix whose fetch saves within `MARGIN_SECONDS` of the most time possible.

    `fetch_seconds` has the time to fetch each page, in order.
    """
    if compute_seconds is None:
        return len(fetch_seconds)
    savings = [0.0, *itertools.accumulate(compute_seconds - seconds for seconds in fetch_seconds)]
    acceptable_saving = max(savings) - MARGIN_SECONDS
    return max(count for count, saving in enumerate(savings) if saving >= acceptable_saving)


def lookup_timeout_seconds(pages: int, compute_seconds: float | None) -> float:
    """Returns how long to wait for a store or a peer to say which pages it has: about as long as computing them."""
    return min(MAX_LOOKUP_SECONDS, MARGIN_SECONDS + pages * (compute_seconds or MAX_LOOKUP_SECONDS))


def load_timeout_seconds(pages: int, compute_seconds: float | None) -> float:
    """Returns how long to wait for that many pages to arrive. A replica that has timed no step waits longer."""
    if compute_seconds:
        return STALL_SECONDS + pages * compute_seconds
    return MAX_LOOKUP_SECONDS + pages * MARGIN_SECONDS
