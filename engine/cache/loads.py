"""Tracks the loads of KV pages from outside the engine, for sequences that have just been admitted.

Another thread writes the KV into pages that the sequence holds, while other sequences step, and the pages are then
indexed. To the sequence they are an ordinary cache hit, so whatever did not arrive is computed.
"""

from collections.abc import Callable
from dataclasses import dataclass

from shoal.engine.cache.manager import KVCacheManager
from shoal.engine.scheduler import AdmissionHooks
from shoal.engine.sequence import Sequence
from shoal.engine.sequence_parts import ExternalMatch

_MIN_TIMED_TOKENS = 64  # the time of a smaller step says little about what a prompt's token costs


@dataclass(frozen=True, eq=False)
class KVLoadRequest:
    """One load: the pages to fill, and the sequences that wait for them."""

    external_match: ExternalMatch
    keys: list[bytes]  # the keys of the sequence's pages, from its first page to the last one to load
    # The pages to fill, which match the last `len(pages)` keys. It is empty if only hybrid pages are missing.
    pages: list[int]
    # Whether the stores have yet to be asked for these keys, as for a preempted sequence or a Blend document.
    needs_lookup: bool
    waiting_seqs: list[Sequence]  # the owner of the pages, and the sequences that will share them

    @property
    def first_page_index(self) -> int:
        """The index in the sequence of the first page to fill."""
        return len(self.keys) - len(self.pages)


class KVLoadTracker(AdmissionHooks):
    """Starts a load when the scheduler admits a sequence, and releases the sequence when the load ends."""

    def __init__(self, cache: KVCacheManager, after_in_flight_steps: Callable[[Callable[[], None]], None]) -> None:
        """`after_in_flight_steps` defers a call until no launched step can still write to freed pages."""
        # The replica replaces this with a function that loads the pages. Every call must lead to `finish_load`.
        self.start_load: Callable[[KVLoadRequest], None] = lambda load: self.finish_load(load, 0)
        self.in_flight: list[KVLoadRequest] = []
        self.compute_seconds_per_page: float | None = None  # a moving average; any thread may read it
        self._cache = cache
        self._after_in_flight_steps = after_in_flight_steps

    def try_defer(self, seq: Sequence) -> bool:
        """Joins the sequence to a load in flight that fills pages of its prefix, and returns whether there is one.

        The sequence takes no pages while it waits.
        """
        for load in self.in_flight:
            first = min(load.first_page_index, len(load.keys) - 1)
            if (
                first < self._cache.useful_page_range(seq).stop
                and self._cache.page_key_at(seq, first) == load.keys[first]
            ):
                seq.load.is_pending = True
                load.waiting_seqs.append(seq)
                return True
        return False

    def try_start_filling(self, seq: Sequence) -> bool:
        """Starts the loads of a sequence and its helpers, and returns whether there are any to wait for."""
        started = [self._try_start_load(holder) for holder in seq.page_holders]
        return any(started)

    def record_step(self, num_tokens: int, seconds: float) -> None:
        """Updates the estimate of the time to compute a page, which decides whether loading a page is worthwhile."""
        if num_tokens >= _MIN_TIMED_TOKENS:
            seconds_per_page = seconds / num_tokens * self._cache.page_size
            self.compute_seconds_per_page = (
                0.75 * (self.compute_seconds_per_page or seconds_per_page) + 0.25 * seconds_per_page
            )

    def finish_load(self, load: KVLoadRequest, num_filled: int) -> None:
        """Ends a load whose first `num_filled` pages were filled. No rank may write to any of its pages again."""
        self.in_flight.remove(load)
        self._cache.unpin(load.pages, zip(load.keys[load.first_page_index :], load.pages[:num_filled], strict=False))
        if num_filled < len(load.pages):
            load.external_match.num_pages = min(load.external_match.num_pages, load.first_page_index + num_filled)
        for seq in load.waiting_seqs:
            seq.load.is_pending = False

    def _try_start_load(self, seq: Sequence) -> bool:
        match = seq.load.remote_prefix
        if not match:
            return False
        needs_lookup = match.offloads and seq.num_tokens_to_look_up > 0
        num_available = seq.num_tokens_to_look_up // self._cache.page_size if needs_lookup else match.num_pages
        useful = self._cache.useful_page_range(seq)
        num_pages = min(num_available, useful.stop)
        if num_pages <= useful.start:
            return False
        keys = [self._cache.page_key_at(seq, index) for index in range(num_pages)]
        pages = list(seq.kv.pages[seq.kv.num_shared_pages : num_pages])
        self._cache.pin_for_transfer(pages)
        load = KVLoadRequest(match, keys, pages, needs_lookup, [seq])
        self.in_flight.append(load)
        seq.load.is_pending = True
        self._after_in_flight_steps(lambda: self.start_load(load))
        return True
