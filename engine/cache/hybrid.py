"""The second pool, for layers that need only the recent past: their windows' pages, or their recurrent states.

Each page of a prefix may have one here. A sequence can resume after a page if the last `reach` up to it are here: a
window's worth, or one state. So what a sequence holds is flat, however long it grows.

What it leaves behind is kept at its *marks*, where another is likely to resume: the end of its prompt, its own end,
where it left the cached tokens, and at intervals.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple

from shoal.engine.cache.allocator import KVEvents, PageAllocator
from shoal.engine.sequence import Sequence

CHECKPOINT_INTERVAL_TOKENS = 2048  # between marks
RETAINED_STEPS = (
    4  # steps for which a sequence holds on to what it has passed, since a gateway that moves it lags behind it
)

_KEY_BYTES = 32


class HybridSlots(NamedTuple):
    """A chunk's part of `Batch.annex_slots`, and its table."""

    slots: Iterable[int]
    page_table: Iterable[int]


def hybrid_key(key: bytes) -> bytes:
    return key + b"+"


def is_hybrid_key(key: bytes) -> bool:
    return len(key) > _KEY_BYTES


def longest_resumable_prefix(present: Callable[[int], object], count: int, reach: int, after: int = 0) -> int:
    """The most of `count` leading pages after which a sequence can resume; or 0, unless that is above `after`."""
    number = count
    while count > after:
        if number == max(0, count - reach):
            return count
        if not present(number := number - 1):
            count = number
    return 0


class HybridCache(PageAllocator, ABC):
    """`Sequence.annex` has a sequence's pages by the position where each ends, in order."""

    def __init__(self, size: int, page_size: int, reach: int, journal: KVEvents | None = None) -> None:
        super().__init__(size, journal)
        self.page_size, self.num_resume_pages = page_size, reach
        self._marked: set[int] = set()

    @abstractmethod
    def num_pages_needed(self, seq: Sequence, stop: int) -> int:
        """Pages that it needs to run up to there."""

    @abstractmethod
    def allocate_slots(self, seq: Sequence, stop: int) -> HybridSlots:
        """For the rows from `seq.computed`."""

    @abstractmethod
    def allocate_draft_slots(self, seq: Sequence, places: HybridSlots, spare: int) -> HybridSlots:
        """Adds the rows of its guesses to a chunk's. It lowers `seq.ahead` to what leaves that many pages."""

    @abstractmethod
    def snapshot(self, seq: Sequence) -> tuple[int, list[int]]:
        """A position near its end, and the pages to go on from there, whose content up to it will not change."""

    @abstractmethod
    def restore(self, seq: Sequence, pages: list[int]) -> None:
        """From `estate`, whose position is `seq.computed`."""

    def must_wait(self, seq: Sequence) -> bool:
        """Whether it must let the step that is being scheduled go first."""
        return False

    def freeze(self, seq: Sequence) -> None:
        """What it has computed cannot be computed again."""

    def rewind(self, seq: Sequence) -> None:
        """After `seq.computed` has gone back by a row. It may have to go further."""

    def commit_draft_tokens(self, seq: Sequence) -> None:
        """After `seq.computed` has gone past the guesses that were right."""

    def num_resumable_pages(self, keys: list[bytes], count: int, after: int = 0) -> int:
        """Any thread may ask."""
        return longest_resumable_prefix(
            lambda number: hybrid_key(keys[number]) in self._page_of, count, self.num_resume_pages, after
        )

    def resume_keys(self, keys: list[bytes], count: int) -> list[bytes]:
        """Those that it takes to resume after that many pages."""
        return [hybrid_key(key) for key in keys[max(0, count - self.num_resume_pages) : count]]

    def resume_from_prefix(self, seq: Sequence) -> None:
        """Moves it on, as far among its shared pages as can be."""
        size = self.page_size
        if (shared := min(seq.num_shared_pages, seq.first_logits_position // size)) <= seq.num_computed_tokens // size:
            return
        seq.fork_position = shared * size
        if count := self.num_resumable_pages(seq.page_keys, shared, seq.num_computed_tokens // size):
            pages = self.pin_prefix(self.resume_keys(seq.page_keys, count))
            self._let_go(seq, list(seq.hybrid_pages))
            seq.num_computed_tokens, seq.hybrid_cached_until = count * size, count * size
            self.restore(seq, pages)
            for page in pages:
                self._mark(page)

    def cache_full_pages(self, seq: Sequence) -> None:
        """Puts its pages in the index, as far as their keys are known."""
        size = self.page_size
        while (end := seq.hybrid_cached_until + size) <= seq.num_computed_tokens and end <= seq.num_shared_pages * size:
            if end in seq.hybrid_pages:
                if (key := hybrid_key(seq.page_keys[end // size - 1])) not in self._page_of:
                    self._list(key, seq.hybrid_pages[end])
                if self._marks(seq, end - 1, end + (self.num_resume_pages - 1) * size):
                    self._mark(self._page_of[key])
            seq.hybrid_cached_until = end

    def free_passed_pages(self, seqs: Iterable[Sequence]) -> None:
        """For those of a step, once it has been scheduled. The device runs steps in order."""
        for seq in seqs:
            stride = 1 + seq.num_draft_tokens if self.num_free_pages else 1  # its next step may need a page
            passed = (
                (seq.num_computed_tokens - RETAINED_STEPS * stride) // self.page_size - self.num_resume_pages + 1
            ) * self.page_size
            if next(iter(seq.hybrid_pages)) < passed:
                self._let_go(seq, [end for end in seq.hybrid_pages if end < passed])

    def retain_for_session(self, seq: Sequence) -> None:
        self._want(seq.request.session, self._last(seq))

    def free(self, seq: Sequence) -> None:
        for page in self._last(seq):
            self._mark(page)
        self._let_go(seq, list(seq.hybrid_pages))
        seq.fork_position = seq.hybrid_cached_until = seq.frozen_position = 0

    def clear_index(self) -> None:
        super().clear_index()
        self._marked.clear()

    def _marks(self, seq: Sequence, start: int, stop: int) -> set[int]:
        """Above `start`, and up to `stop`. A prompt's last row must run again, so its mark comes before that."""
        prompt = (len(seq.request.prompt) - 1) // self.page_size * self.page_size
        regular = range(
            start // CHECKPOINT_INTERVAL_TOKENS * CHECKPOINT_INTERVAL_TOKENS + CHECKPOINT_INTERVAL_TOKENS,
            stop + 1,
            CHECKPOINT_INTERVAL_TOKENS,
        )
        return {
            mark for mark in (prompt, seq.fork_position, *regular) if start < mark <= stop and not mark % self.page_size
        }

    def _last(self, seq: Sequence) -> list[int]:
        first = seq.hybrid_cached_until - self.num_resume_pages * self.page_size
        return [page for end, page in seq.hybrid_pages.items() if end > first and page in self._key_of]

    def _let_go(self, seq: Sequence, ends: list[int]) -> None:
        for end in ends:
            self._drop(seq.hybrid_pages.pop(end))

    def _lendable(self, count: int) -> int:
        """A part is of no use."""
        return count if count < self.num_free_pages else 0

    def _allocate(self) -> int:
        self._marked.discard(page := super()._allocate())
        return page

    def _index(self, key: bytes, page: int) -> None:
        self._list(key, page)
        self._mark(page)

    def _list(self, key: bytes, page: int) -> None:
        super()._index(key, page)

    def _mark(self, page: int) -> None:
        self._marked.add(page)


class SlidingWindowCache(HybridCache):
    """Pages that are not at a mark are cached and stored too, but are the first to be evicted."""

    def num_pages_needed(self, seq: Sequence, stop: int) -> int:
        return len(self._ahead(seq, stop))

    def allocate_slots(self, seq: Sequence, stop: int) -> HybridSlots:
        size, own = self.page_size, seq.hybrid_pages
        own.update((end, self._allocate()) for end in self._ahead(seq, stop))
        slots = [own[p - p % size + size] * size + p % size for p in range(seq.num_computed_tokens, stop)]
        # No query sees the keys of the pages that are gone. In their place is one that is full, so that a kernel which
        # reads them and gives them no weight meets no NaN.
        first, pages = next(iter(own)), array("i", own.values())
        return HybridSlots(slots, (pages[:1] * (first // size - 1) + pages)[: -(-stop // size)])

    def allocate_draft_slots(self, seq: Sequence, places: HybridSlots, spare: int) -> HybridSlots:
        while seq.num_draft_tokens and self.num_pages_needed(seq, seq.num_computed_tokens + seq.num_draft_tokens) > max(
            0, self.num_free_pages - spare
        ):
            seq.num_draft_tokens -= 1
        slots, table = self.allocate_slots(seq, seq.num_computed_tokens + seq.num_draft_tokens)
        return HybridSlots([*places.slots, *slots], table)

    def snapshot(self, seq: Sequence) -> tuple[int, list[int]]:
        return seq.num_computed_tokens, [
            page for end, page in seq.hybrid_pages.items() if end < seq.num_computed_tokens + self.page_size
        ]

    def restore(self, seq: Sequence, pages: list[int]) -> None:
        size, count = self.page_size, -(-seq.num_computed_tokens // self.page_size)
        seq.hybrid_pages = {number * size: page for number, page in enumerate(pages, count - len(pages) + 1)}

    def _ahead(self, seq: Sequence, stop: int) -> range:
        return range(next(reversed(seq.hybrid_pages), 0) + self.page_size, stop + self.page_size, self.page_size)

    def _drop(self, page: int) -> None:
        super()._drop(page)
        if page in self._idle and page not in self._marked:
            self._idle.move_to_end(page, last=False)


class RecurrentStateCache(HybridCache):
    """A page is the state after some row. That of a sequence's last row is changed in place, unless it ends a page of
    tokens: then it stays, for others to resume from and for the sequence to go back to. Only those at marks outlive
    that, or reach a store."""

    def __init__(self, size: int, page_size: int, journal: KVEvents | None = None) -> None:
        super().__init__(size, page_size, 1, journal)
        self._unwritten: set[int] = set()  # by the step that is being scheduled

    def num_pages_needed(self, seq: Sequence, stop: int) -> int:
        return len(self._ends(seq, stop)) - self._may_change(seq, seq.num_computed_tokens)

    def allocate_slots(self, seq: Sequence, stop: int) -> HybridSlots:
        start, slots = seq.num_computed_tokens, [-1] * (stop - seq.num_computed_tokens)
        source = seq.hybrid_pages.get(start, 0)  # at position 0 none is read
        reused = seq.hybrid_pages.pop(start) if self._may_change(seq, start) else None
        for end in self._ends(seq, stop):
            seq.hybrid_pages[end] = slots[end - start - 1] = (
                self._allocate() if reused is None or end < stop else reused
            )
            self._unwritten.add(seq.hybrid_pages[end])
        return HybridSlots(slots, [source])

    def allocate_draft_slots(self, seq: Sequence, places: HybridSlots, spare: int) -> HybridSlots:
        """Any of the rows may turn out to be its last, so each leaves a state. And only a chunk's last row may write
        over the state that it starts from: so there are no guesses once the index counts on that write."""
        (slot,), (source,) = places
        in_place = slot == source and seq.num_computed_tokens - 1 not in seq.hybrid_pages
        room = 0 if in_place and source in self._key_of else self.num_free_pages - spare - in_place
        seq.num_draft_tokens = max(0, min(seq.num_draft_tokens, room))
        if not seq.num_draft_tokens:
            return places
        ends = range(seq.num_computed_tokens, seq.num_computed_tokens + seq.num_draft_tokens + 1)
        if in_place:
            seq.hybrid_pages[seq.num_computed_tokens - 1] = seq.hybrid_pages.pop(seq.num_computed_tokens)
        seq.hybrid_pages.update((end, self._allocate()) for end in ends if end not in seq.hybrid_pages)
        return HybridSlots([seq.hybrid_pages[end] for end in ends], [source])

    def commit_draft_tokens(self, seq: Sequence) -> None:
        passed = (end for end in seq.hybrid_pages if end < seq.num_computed_tokens and self._may_change(seq, end))
        self._let_go(seq, [*passed, *(end for end in seq.hybrid_pages if end > seq.num_computed_tokens)])

    def snapshot(self, seq: Sequence) -> tuple[int, list[int]]:
        end = max(
            (end for end in seq.hybrid_pages if end <= seq.num_computed_tokens and not self._may_change(seq, end)),
            default=0,
        )
        return end, [seq.hybrid_pages[end]] if end else []

    def restore(self, seq: Sequence, pages: list[int]) -> None:
        seq.hybrid_pages, seq.frozen_position = {seq.num_computed_tokens: pages[0]}, seq.num_computed_tokens

    def must_wait(self, seq: Sequence) -> bool:
        return seq.hybrid_pages.get(seq.num_computed_tokens) in self._unwritten

    def freeze(self, seq: Sequence) -> None:
        self._let_go(seq, [end for end in seq.hybrid_pages if end < seq.num_computed_tokens])
        seq.frozen_position = seq.num_computed_tokens

    def rewind(self, seq: Sequence) -> None:
        self._let_go(seq, [end for end in seq.hybrid_pages if end > seq.num_computed_tokens])
        seq.num_computed_tokens = max(seq.hybrid_pages, default=0)

    def free_passed_pages(self, seqs: Iterable[Sequence]) -> None:
        super().free_passed_pages(seqs)
        self._unwritten.clear()

    def _ends(self, seq: Sequence, stop: int) -> list[int]:
        start, behind = seq.num_computed_tokens, (stop - 1) // self.page_size * self.page_size
        return [stop] if behind <= start else sorted({behind, stop, *self._marks(seq, start, stop)})

    def _may_change(self, seq: Sequence, end: int) -> bool:
        return end % self.page_size > 0 and end != seq.frozen_position

    def _list(self, key: bytes, page: int) -> None:
        self._page_of[key], self._key_of[page] = page, key

    def _mark(self, page: int) -> None:
        if page not in self._marked:
            self._journal.append((self._key_of[page], True))
        super()._mark(page)

    def _drop(self, page: int) -> None:
        if self._holders[page] == 1 and page in self._key_of and page not in self._marked:
            del self._page_of[self._key_of.pop(page)]
        super()._drop(page)
