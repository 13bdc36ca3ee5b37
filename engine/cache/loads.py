"""Pages that come from outside the engine, for a sequence that has just been given room. Others bring them.

They are written into the sequence's own pages while other sequences step, and are then put in the index. To the
sequence they are an ordinary cache hit, so whatever did not come is computed.
"""

from collections.abc import Callable
from dataclasses import dataclass

from shoal.engine.cache.manager import KVCacheManager
from shoal.engine.sequence import ExternalMatch, Sequence

_TELLING_ROWS = 64  # in a step whose time says what a prompt's row takes


@dataclass(frozen=True, eq=False)
class KVLoadRequest:
    external_match: ExternalMatch
    keys: list[bytes]  # from the sequence's start
    pages: list[int]  # for the last of those. There may be none, if it lacks only the annex
    needs_lookup: bool  # the sequence was preempted or is a part, so nobody has looked for these pages
    waiting_seqs: list[Sequence]  # the one whose pages they are, and those that will share them

    @property
    def first_page_index(self) -> int:
        return len(self.keys) - len(self.pages)


class KVLoadTracker:
    def __init__(self, cache: KVCacheManager, when_safe: Callable[[Callable[[], None]], None]) -> None:
        """`when_safe` is as `Engine.after_launched`."""
        self.start_load: Callable[[KVLoadRequest], None] = lambda load: self.finish_load(
            load, 0
        )  # it must lead to `finish`
        self.in_flight: list[KVLoadRequest] = []
        self.compute_seconds_per_page: float | None = None  # that computing one takes; any thread may read it
        self._cache, self._when_safe = cache, when_safe

    def join_pending_load(self, seq: Sequence) -> bool:
        """For one that has no room yet: whether it is to wait for another's load, and take none meanwhile."""
        for load in self.in_flight:
            first = min(load.first_page_index, len(load.keys) - 1)
            if (
                first < self._cache.useful_page_range(seq).stop
                and self._cache.page_key_at(seq, first) == load.keys[first]
            ):
                seq.is_loading_kv = True
                load.waiting_seqs.append(seq)
                return True
        return False

    def start_loads(self, seq: Sequence) -> bool:
        """For one that has just been given room: whether it is to wait for that to be filled."""
        loads = [self._load(own) for own in (seq, *seq.document_sequences)]
        return any(loads)

    def record_step(self, rows: int, seconds: float) -> None:
        if rows >= _TELLING_ROWS:
            fresh = seconds / rows * self._cache.page_size
            self.compute_seconds_per_page = 0.75 * (self.compute_seconds_per_page or fresh) + 0.25 * fresh

    def finish_load(self, load: KVLoadRequest, count: int) -> None:
        """That many of its pages have been filled, and no rank will write to any of them again."""
        self.in_flight.remove(load)
        self._cache.unpin(load.pages, zip(load.keys[load.first_page_index :], load.pages[:count], strict=False))
        if count < len(load.pages):
            load.external_match.num_pages = min(load.external_match.num_pages, load.first_page_index + count)
        for seq in load.waiting_seqs:
            seq.is_loading_kv = False

    def _load(self, seq: Sequence) -> bool:
        if not (claim := seq.external_match):
            return False
        resumes = claim.offloads and seq.num_tokens_to_look_up > 0
        spared = self._cache.useful_page_range(seq)
        count = min(seq.num_tokens_to_look_up // self._cache.page_size if resumes else claim.num_pages, spared.stop)
        if count <= spared.start:
            return False
        keys = [self._cache.page_key_at(seq, index) for index in range(count)]
        self._cache.pin_for_transfer(pages := list(seq.pages[seq.num_shared_pages : count]))
        self.in_flight.append(load := KVLoadRequest(claim, keys, pages, resumes, [seq]))
        seq.is_loading_kv = True
        self._when_safe(lambda: self.start_load(load))
        return True
