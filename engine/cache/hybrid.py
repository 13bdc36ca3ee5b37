"""The second KV pool, for layers that need only the recent past: sliding windows' pages, or recurrent states.

Each page of a prefix may have a counterpart here. A sequence can resume after a page if the last `num_resume_pages` up
to it are here: a window's worth, or one state. So what a sequence holds does not grow with its length. Between steps,
that is its window and up to two more pages, or up to three float32 states.

What a sequence leaves behind is kept at its *checkpoints*, where another is likely to resume: the end of its prompt,
its own end, where it left the cached prefix, and at regular intervals. Checkpoints are rounded down to a page.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Iterable

from shoal.engine.cache.allocator import KVEvents, PageAllocator
from shoal.engine.cache.pool import CachePool, HybridSlots
from shoal.engine.sequence import Sequence

CHECKPOINT_INTERVAL_TOKENS = 2048  # between regular checkpoints
# A sequence keeps what it has passed for this many steps, since a gateway that migrates it lags behind it.
RETAINED_STEPS = 4

_KEY_BYTES = 32


def hybrid_key(key: bytes) -> bytes:
    """Returns the key of a full-attention page's counterpart in the hybrid cache."""
    return key + b"+"


def is_hybrid_key(key: bytes) -> bool:
    return len(key) > _KEY_BYTES


def longest_resumable_prefix(
    is_present: Callable[[int], object], num_pages: int, num_resume_pages: int, after: int = 0
) -> int:
    """Returns the longest prefix, of at most `num_pages`, whose last `num_resume_pages` are all present.

    Returns 0 if there is none longer than `after` pages.
    """
    index = num_pages
    while num_pages > after:
        if index == max(0, num_pages - num_resume_pages):
            return num_pages
        index -= 1
        if not is_present(index):
            num_pages = index
    return 0


class HybridCache(PageAllocator, CachePool, ABC):
    """What the two kinds of hybrid cache share: checkpoints, and resuming from a cached prefix.

    `KVState.hybrid_pages` holds a sequence's pages in order, by the position where each ends.
    """

    def __init__(
        self, num_pages: int, page_size: int, num_resume_pages: int, kv_events: KVEvents | None = None
    ) -> None:
        super().__init__(num_pages, kv_events)
        self.page_size = page_size
        self.num_resume_pages = num_resume_pages
        self._checkpoint_pages: set[int] = set()

    @abstractmethod
    def num_pages_needed(self, seq: Sequence, stop: int) -> int:
        """Returns the number of further pages that the sequence needs to run up to `stop`."""

    @abstractmethod
    def allocate_slots(self, seq: Sequence, stop: int) -> HybridSlots:
        """Allocates pages for the tokens from `seq.num_computed_tokens` up to `stop`, and returns their slots."""

    @abstractmethod
    def snapshot(self, seq: Sequence) -> tuple[int, list[int]]:
        """Returns a position near the sequence's end, and the pages to resume from there, which are final up to it."""

    @abstractmethod
    def restore(self, seq: Sequence, pages: list[int]) -> None:
        """Gives the sequence the pages from which it resumes at `seq.num_computed_tokens`."""

    def may_need_pages(self, seq: Sequence, stop: int) -> bool:
        return True

    def can_allocate(self, seq: Sequence, stop: int, num_spare: int, without: Collection[Sequence]) -> bool:
        num_needed = self.num_pages_needed(seq, stop)
        if not num_needed:
            return True
        return self.has_room(num_needed + num_spare, [other.kv.hybrid_pages.values() for other in without])

    def num_resumable_pages(self, keys: list[bytes], count: int, after: int = 0) -> int:
        """Returns how many of the first `count` pages can be skipped, or 0 if no more than `after`. It is
        thread-safe.
        """
        return longest_resumable_prefix(
            lambda index: hybrid_key(keys[index]) in self._page_of, count, self.num_resume_pages, after
        )

    def resume_keys(self, keys: list[bytes], count: int) -> list[bytes]:
        """Returns the hybrid keys of the pages that it takes to resume after the first `count` of `keys`."""
        return [hybrid_key(key) for key in keys[max(0, count - self.num_resume_pages) : count]]

    def resume_from_prefix(self, seq: Sequence, position: int) -> int:
        """Moves the sequence to the last place up to `position` whose pages are cached, and returns where it is."""
        size = self.page_size
        num_shared_pages = position // size
        num_computed_pages = seq.num_computed_tokens // size
        if num_shared_pages <= num_computed_pages:
            return seq.num_computed_tokens
        seq.kv.fork_position = num_shared_pages * size
        num_pages = self.num_resumable_pages(seq.kv.page_keys, num_shared_pages, num_computed_pages)
        if num_pages:
            pages = self.pin_prefix(self.resume_keys(seq.kv.page_keys, num_pages))
            self._release(seq, list(seq.kv.hybrid_pages))
            seq.num_computed_tokens = num_pages * size
            seq.kv.hybrid_cached_until = num_pages * size
            self.restore(seq, pages)
            for page in pages:
                self._mark_checkpoint(page)
        return seq.num_computed_tokens

    def cache_full_pages(self, seq: Sequence) -> None:
        size = self.page_size
        kv = seq.kv
        end = kv.hybrid_cached_until + size
        while end <= seq.num_computed_tokens and end <= kv.num_shared_pages * size:
            if end in kv.hybrid_pages:
                key = hybrid_key(kv.page_keys[end // size - 1])
                if key not in self._page_of:
                    self._add_key(key, kv.hybrid_pages[end])
                if self._checkpoints(seq, end - 1, end + (self.num_resume_pages - 1) * size):
                    self._mark_checkpoint(self._page_of[key])
            kv.hybrid_cached_until = end
            end += size

    def free_passed_pages(self, seqs: Iterable[Sequence]) -> None:
        """Frees the pages that the sequences have left behind. That is safe, since the device runs steps in order."""
        for seq in seqs:
            # With no page free it keeps less, since its next step may need one.
            tokens_per_step = 1 + seq.kv.num_draft_tokens if self.num_free_pages else 1
            oldest_position = seq.num_computed_tokens - RETAINED_STEPS * tokens_per_step
            first_kept_end = (oldest_position // self.page_size - self.num_resume_pages + 1) * self.page_size
            if next(iter(seq.kv.hybrid_pages)) < first_kept_end:
                self._release(seq, [end for end in seq.kv.hybrid_pages if end < first_kept_end])

    def retain_for_session(self, seq: Sequence) -> None:
        self._retain(seq.request.session, self._last_cached_pages(seq))

    def free(self, seq: Sequence) -> None:
        for page in self._last_cached_pages(seq):
            self._mark_checkpoint(page)
        self._release(seq, list(seq.kv.hybrid_pages))
        seq.kv.fork_position = seq.kv.hybrid_cached_until = seq.kv.frozen_position = 0

    def clear_index(self) -> None:
        super().clear_index()
        self._checkpoint_pages.clear()

    def _checkpoints(self, seq: Sequence, start: int, stop: int) -> set[int]:
        """Returns the sequence's checkpoints above `start` and up to `stop`."""
        # A prompt's last token must run again for its logits, so the prompt's checkpoint comes before that token.
        prompt_end = (len(seq.request.prompt) - 1) // self.page_size * self.page_size
        interval = CHECKPOINT_INTERVAL_TOKENS
        regular = range(start // interval * interval + interval, stop + 1, interval)
        candidates = (prompt_end, seq.kv.fork_position, *regular)
        return {position for position in candidates if start < position <= stop and not position % self.page_size}

    def _last_cached_pages(self, seq: Sequence) -> list[int]:
        """Returns the indexed pages that it takes to resume at the end of what the sequence has cached."""
        first = seq.kv.hybrid_cached_until - self.num_resume_pages * self.page_size
        return [page for end, page in seq.kv.hybrid_pages.items() if end > first and page in self._key_of]

    def _release(self, seq: Sequence, ends: list[int]) -> None:
        """Drops the sequence's pages that end at those positions."""
        for end in ends:
            self._drop(seq.kv.hybrid_pages.pop(end))

    def _num_transferable(self, count: int) -> int:
        """Returns `count` or 0, since a part of a window is of no use."""
        return count if count < self.num_free_pages else 0

    def _allocate(self) -> int:
        page = super()._allocate()
        self._checkpoint_pages.discard(page)
        return page

    def _index(self, key: bytes, page: int) -> None:
        self._add_key(key, page)
        self._mark_checkpoint(page)

    def _add_key(self, key: bytes, page: int) -> None:
        """Indexes a page without making it a checkpoint."""
        super()._index(key, page)

    def _mark_checkpoint(self, page: int) -> None:
        self._checkpoint_pages.add(page)


class SlidingWindowCache(HybridCache):
    """The KV pages of sliding-window layers.

    Pages that are at no checkpoint are cached and written to KV stores too, but are the first to be evicted.
    """

    def num_pages_needed(self, seq: Sequence, stop: int) -> int:
        return len(self._new_page_ends(seq, stop))

    def allocate_slots(self, seq: Sequence, stop: int) -> HybridSlots:
        size = self.page_size
        page_by_end = seq.kv.hybrid_pages
        page_by_end.update((end, self._allocate()) for end in self._new_page_ends(seq, stop))
        slots = [
            page_by_end[position - position % size + size] * size + position % size
            for position in range(seq.num_computed_tokens, stop)
        ]
        # No query sees the keys of the pages that are gone. In their place is one that is full, so that a kernel which
        # reads them and gives them no weight meets no NaN.
        first_end = next(iter(page_by_end))
        pages = array("i", page_by_end.values())
        return HybridSlots(slots, (pages[:1] * (first_end // size - 1) + pages)[: -(-stop // size)])

    def allocate_draft_slots(self, seq: Sequence, slots: HybridSlots, num_spare: int) -> HybridSlots:
        kv = seq.kv
        start = seq.num_computed_tokens
        num_available = max(0, self.num_free_pages - num_spare)
        while kv.num_draft_tokens and self.num_pages_needed(seq, start + kv.num_draft_tokens) > num_available:
            kv.num_draft_tokens -= 1
        draft_slots, page_table = self.allocate_slots(seq, start + kv.num_draft_tokens)
        return HybridSlots([*slots.slots, *draft_slots], page_table)

    def snapshot(self, seq: Sequence) -> tuple[int, list[int]]:
        position = seq.num_computed_tokens
        return position, [page for end, page in seq.kv.hybrid_pages.items() if end < position + self.page_size]

    def restore(self, seq: Sequence, pages: list[int]) -> None:
        size = self.page_size
        count = -(-seq.num_computed_tokens // self.page_size)
        seq.kv.hybrid_pages = {index * size: page for index, page in enumerate(pages, count - len(pages) + 1)}

    def _new_page_ends(self, seq: Sequence, stop: int) -> range:
        """Returns the end positions of the pages that the sequence lacks to run up to `stop`."""
        return range(next(reversed(seq.kv.hybrid_pages), 0) + self.page_size, stop + self.page_size, self.page_size)

    def _drop(self, page: int) -> None:
        super()._drop(page)
        if page in self._evictable and page not in self._checkpoint_pages:
            self._evictable.move_to_end(page, last=False)


class RecurrentStateCache(HybridCache):
    """The states of recurrent layers. A page here is the state after some token.

    The state after a sequence's last token is updated in place, unless that token ends a page of tokens. Then the state
    stays, for others to resume from and for the sequence to go back to. Only states at checkpoints stay cached once the
    sequence has moved on, or reach a KV store.
    """

    def __init__(self, num_pages: int, page_size: int, kv_events: KVEvents | None = None) -> None:
        super().__init__(num_pages, page_size, 1, kv_events)
        self._unwritten: set[int] = set()  # states that the step being scheduled will write

    def num_pages_needed(self, seq: Sequence, stop: int) -> int:
        return len(self._state_positions(seq, stop)) - self._is_mutable(seq, seq.num_computed_tokens)

    def allocate_slots(self, seq: Sequence, stop: int) -> HybridSlots:
        states = seq.kv.hybrid_pages
        start = seq.num_computed_tokens
        slots = [-1] * (stop - start)
        source = states.get(start, 0)  # at position 0 no state is read
        reused = states.pop(start) if self._is_mutable(seq, start) else None
        for end in self._state_positions(seq, stop):
            page = self._allocate() if reused is None or end < stop else reused
            states[end] = page
            slots[end - start - 1] = page
            self._unwritten.add(page)
        return HybridSlots(slots, [source])

    def allocate_draft_slots(self, seq: Sequence, slots: HybridSlots, num_spare: int) -> HybridSlots:
        """Allocates a state for each draft token, since any of them may turn out to be the last that is accepted.

        Only a chunk's last token may overwrite the state that the chunk starts from. So there are no draft tokens if
        the prefix cache already counts on that write.
        """
        kv = seq.kv
        states = kv.hybrid_pages
        position = seq.num_computed_tokens
        (slot,), (source,) = slots
        in_place = slot == source and position - 1 not in states
        num_available = 0 if in_place and source in self._key_of else self.num_free_pages - num_spare - in_place
        kv.num_draft_tokens = max(0, min(kv.num_draft_tokens, num_available))
        if not kv.num_draft_tokens:
            return slots
        ends = range(position, position + kv.num_draft_tokens + 1)
        if in_place:
            states[position - 1] = states.pop(position)
        states.update((end, self._allocate()) for end in ends if end not in states)
        return HybridSlots([states[end] for end in ends], [source])

    def commit_draft_tokens(self, seq: Sequence) -> None:
        passed = (end for end in seq.kv.hybrid_pages if end < seq.num_computed_tokens and self._is_mutable(seq, end))
        rejected = (end for end in seq.kv.hybrid_pages if end > seq.num_computed_tokens)
        self._release(seq, [*passed, *rejected])

    def snapshot(self, seq: Sequence) -> tuple[int, list[int]]:
        states = seq.kv.hybrid_pages
        final_ends = [end for end in states if end <= seq.num_computed_tokens and not self._is_mutable(seq, end)]
        position = max(final_ends, default=0)
        return position, [states[position]] if position else []

    def restore(self, seq: Sequence, pages: list[int]) -> None:
        seq.kv.hybrid_pages = {seq.num_computed_tokens: pages[0]}
        seq.kv.frozen_position = seq.num_computed_tokens

    def must_wait(self, seq: Sequence) -> bool:
        return seq.kv.hybrid_pages.get(seq.num_computed_tokens) in self._unwritten

    def mark_unshareable(self, seq: Sequence) -> None:
        self._release(seq, [end for end in seq.kv.hybrid_pages if end < seq.num_computed_tokens])
        seq.kv.frozen_position = seq.num_computed_tokens

    def rewind(self, seq: Sequence) -> None:
        self._release(seq, [end for end in seq.kv.hybrid_pages if end > seq.num_computed_tokens])
        seq.num_computed_tokens = max(seq.kv.hybrid_pages, default=0)

    def free_passed_pages(self, seqs: Iterable[Sequence]) -> None:
        super().free_passed_pages(seqs)
        self._unwritten.clear()

    def _state_positions(self, seq: Sequence, stop: int) -> list[int]:
        """Returns the positions at which a chunk that ends at `stop` leaves a state."""
        start = seq.num_computed_tokens
        last_page_start = (stop - 1) // self.page_size * self.page_size
        return (
            [stop]
            if last_page_start <= start
            else sorted({last_page_start, stop, *self._checkpoints(seq, start, stop)})
        )

    def _is_mutable(self, seq: Sequence, end: int) -> bool:
        """Returns whether the sequence's state at position `end` may be updated in place."""
        return end % self.page_size > 0 and end != seq.kv.frozen_position

    def _add_key(self, key: bytes, page: int) -> None:
        """Indexes a state without an event, which comes only if the state becomes a checkpoint."""
        self._page_of[key] = page
        self._key_of[page] = key

    def _mark_checkpoint(self, page: int) -> None:
        if page not in self._checkpoint_pages:
            self._kv_events.append((self._key_of[page], True))
        super()._mark_checkpoint(page)

    def _drop(self, page: int) -> None:
        if self._ref_counts[page] == 1 and page in self._key_of and page not in self._checkpoint_pages:
            del self._page_of[self._key_of.pop(page)]
        super()._drop(page)
