"""Gives KV pages to sequences, and finds the prefixes that are cached already.

A full page is known by a hash that chains over all the tokens up to its end, so the dictionary of keys is a radix tree
with one page per edge. A sequence's pages are released from its last to its first, and pages are evicted in the order
of their release, so a page is evicted before the pages that precede it. A sequence's *shared* pages are its leading
pages that are in the prefix cache.

The manager is itself the allocator of the full-attention layers' pages, whose keys define the prefix. Whatever else a
model keeps for a sequence is in a `CachePool`.
"""

from array import array
from collections.abc import Collection
from typing import NamedTuple

from shoal.engine.cache.allocator import KVEvents, PageAllocator
from shoal.engine.cache.hybrid import HybridCache
from shoal.engine.cache.keys import page_key, root_key
from shoal.engine.cache.pool import CachePool, HybridSlots
from shoal.engine.cache.routed_experts import RoutedExpertCache
from shoal.engine.sequence import Sequence


class KVSnapshot(NamedTuple):
    """The pages of a sequence whose KV no other engine could recompute, because the weights changed while it ran."""

    num_computed_tokens: int
    pages: list[int]
    hybrid_pages: list[int]


class KVCacheManager(PageAllocator):
    """An engine's prefix cache, and the allocator of all the memory that its sequences hold. It has no tensors."""

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        model_hash: bytes,
        kv_events: KVEvents | None = None,
        hybrid: HybridCache | None = None,
        query_slots: CachePool | None = None,
    ) -> None:
        super().__init__(num_pages, kv_events)
        self.page_size = page_size
        self.hybrid = hybrid
        self.allocators: list[PageAllocator] = [self, hybrid] if hybrid else [self]  # the pools whose pages have keys
        # The hybrid cache must be last. In `match_prefix` each pool may lower the position to resume from, and the
        # hybrid cache takes its pages for the position that it is given, so no pool may lower that afterwards.
        self._pools: list[CachePool] = [pool for pool in (query_slots, hybrid) if pool]
        self._model_hash = model_hash
        self.routed_experts = RoutedExpertCache(page_size, self._parent_key)

    def page_key_at(self, seq: Sequence, index: int) -> bytes:
        """Returns the key of the sequence's `index`-th page, which must be full. Keys are computed only once."""
        keys = seq.kv.page_keys
        while len(keys) <= index:
            parent = self._parent_key(seq, len(keys))
            keys.append(page_key(parent, seq.tokens, len(keys) * self.page_size, self.page_size, seq.request))
        return keys[index]

    def _parent_key(self, seq: Sequence, index: int) -> bytes:
        return self.page_key_at(seq, index - 1) if index else root_key(self._model_hash, seq.request)

    def forget_keys(self, seq: Sequence) -> None:
        """Discards the sequence's page keys, which depend on the weights."""
        seq.kv.page_keys = []

    def match_prefix(self, seq: Sequence) -> None:
        """Gives the sequence the cached pages of its prefix, and moves it past the tokens that need not run."""
        if seq.prompt_logprobs.position < seq.prompt_logprobs.scored_start:
            self.routed_experts.fill(seq)
        self._share_full_pages(seq)
        num_shared_tokens = seq.kv.num_shared_pages * self.page_size
        if num_shared_tokens > seq.num_computed_tokens and seq.kv.is_reproducible:
            position = min(num_shared_tokens, seq.first_logits_position)
            for pool in self._pools:
                position = pool.resume_from_prefix(seq, position)
            seq.num_computed_tokens = max(seq.num_computed_tokens, position)

    def useful_page_range(self, seq: Sequence) -> range:
        """Returns the indices of the pages that would save the sequence some computing if they were cached."""
        size = self.page_size
        if self.hybrid:  # with a hybrid cache, a sequence can resume only at the end of a page
            return range(seq.num_computed_tokens // size, seq.first_logits_position // size)
        stop = min(len(seq.tokens) // size, self._num_pages_for(seq.first_logits_position))
        return range(seq.kv.num_shared_pages, stop)

    def num_resumable_pages(self, keys: list[bytes], num_cached_pages: int) -> int:
        """Returns how many of a prefix's cached pages a sequence could skip. Any thread may call it."""
        return self.hybrid.num_resumable_pages(keys, num_cached_pages) if self.hybrid else num_cached_pages

    def may_need_pages(self, seq: Sequence, stop: int) -> bool:
        """Returns whether running up to `stop` may take more than the sequence holds. Most decode steps do not."""
        if seq.num_tokens > len(seq.kv.pages) * self.page_size or seq.prefill_plan:
            return True
        for pool in self._pools:  # noqa: SIM110  (a generator would slow every decode step)
            if pool.may_need_pages(seq, stop):
                return True
        return False

    def can_allocate(self, seq: Sequence, stop: int, num_spare: int, without: Collection[Sequence] = ()) -> bool:
        """Returns whether the sequence could run up to `stop`, if the sequences in `without` were freed.

        Each pool that the sequence takes pages from must have `num_spare` free pages left afterwards.
        """
        num_missing = sum(map(self._num_missing_pages, seq.page_holders))
        released = (holder.kv.pages for other in without for holder in other.page_holders)
        if num_missing and not self.has_room(num_missing + num_spare, released):
            return False
        return all(pool.can_allocate(seq, stop, num_spare, without) for pool in self._pools)

    def allocate(self, seq: Sequence) -> None:
        """Allocates full-attention pages for all the sequence's tokens. The other pools allocate chunk by chunk."""
        for holder in seq.page_holders:
            holder.kv.pages.extend(self._allocate() for _ in range(self._num_missing_pages(holder)))

    def must_wait(self, seq: Sequence) -> bool:
        """Returns whether the sequence needs something that the step being scheduled has yet to write."""
        for pool in self._pools:  # noqa: SIM110  (a generator would slow every decode step)
            if pool.must_wait(seq):
                return True
        return False

    def advance(self, seq: Sequence, stop: int) -> HybridSlots | None:
        """Records that the tokens before `stop` are in the step, and returns its chunk's hybrid cache slots."""
        slots = None
        for pool in self._pools:
            slots = pool.allocate_slots(seq, seq.stop_at_span_end(stop)) or slots
        seq.advance(stop)
        self._share_full_pages(seq)
        return slots

    def allocate_draft_page(self, draft_seq: Sequence, num_spare: int) -> bool:
        """Allocates the pages that a draft sequence's last token needs, if any, and returns whether it could.

        It takes a full-attention page only if `num_spare` pages then remain free.
        """
        if self._num_missing_pages(draft_seq) and self.num_free_pages <= num_spare:
            return False
        for pool in self._pools:
            if not pool.try_allocate_draft_token(draft_seq):
                return False
        self.allocate(draft_seq)
        return True

    def allocate_draft_slots(
        self, seq: Sequence, slots: HybridSlots | None, num_draft_tokens: int, num_spare: int
    ) -> HybridSlots | None:
        """Adds up to `num_draft_tokens` to the chunk that has `slots`, and sets `seq.kv.num_draft_tokens` to match."""
        seq.kv.num_draft_tokens = num_draft_tokens
        if slots:
            for pool in self._pools:
                slots = pool.allocate_draft_slots(seq, slots, num_spare)
        return slots

    def commit_draft_tokens(self, seq: Sequence) -> None:
        """Counts the accepted draft tokens as computed.

        Call it once the sequence has accepted all the tokens that it will get from a step.
        """
        if not seq.kv.num_draft_tokens:
            return
        seq.num_computed_tokens = min(seq.num_computed_tokens + seq.kv.num_draft_tokens, seq.num_tokens - 1)
        seq.kv.num_draft_tokens = 0
        for pool in self._pools:
            pool.commit_draft_tokens(seq)
        self._share_full_pages(seq)

    def finish_scheduling(self, seqs: list[Sequence]) -> None:
        """Frees what the sequences of a step that has just been built will not need again."""
        for pool in self._pools:
            pool.free_passed_pages(seqs)

    def rewind(self, seq: Sequence) -> None:
        """Moves the sequence back so that its last token runs again, after its sample was discarded."""
        seq.rewind()
        seq.kv.num_draft_tokens = 0
        for pool in self._pools:
            pool.rewind(seq)

    def mark_unshareable(self, seq: Sequence) -> None:
        """Lets the sequence keep its KV across a change of weights. No other sequence may share it afterwards."""
        seq.kv.is_reproducible = False
        seq.kv.was_unshareable = True
        for pool in self._pools:
            pool.mark_unshareable(seq)

    def free(self, seq: Sequence) -> None:
        """Takes back all that the sequence holds. Its shared pages stay cached until their room is needed."""
        for pool in self._pools:
            pool.free(seq)
        kv = seq.kv
        for page in reversed(kv.pages):
            self._drop(page)
        kv.pages = array("i")
        kv.num_shared_pages = 0
        kv.num_draft_tokens = 0
        kv.is_reproducible = True
        seq.num_computed_tokens = 0

    def on_finished(self, seq: Sequence) -> None:
        """Marks a finished sequence's cached prefix as worth keeping for its session's next turn."""
        num_pages = seq.kv.num_shared_pages if seq.kv.is_reproducible else 0
        self._retain(seq.request.session, seq.kv.pages[:num_pages])
        for pool in self._pools:
            pool.retain_for_session(seq)

    def close_session(self, session: str) -> None:
        """Stops protecting a session's pages from eviction."""
        for allocator in self.allocators:
            allocator.release_session(session)

    def flush(self, model_hash: bytes) -> None:
        """Empties the prefix cache, and derives later keys from `model_hash`."""
        self._model_hash = model_hash
        self.routed_experts.clear()
        for allocator in self.allocators:
            allocator.clear_index()

    def pin_snapshot(self, seq: Sequence) -> KVSnapshot:
        """Pins and returns the pages from which another engine could go on with the sequence."""
        position, hybrid_pages = self.hybrid.snapshot(seq) if self.hybrid else (seq.num_computed_tokens, [])
        snapshot = KVSnapshot(position, list(seq.kv.pages[: self._num_pages_for(position)]), hybrid_pages)
        for allocator, pages in self._pages_by_allocator(snapshot):
            allocator.pin_pages(pages)
        return snapshot

    def unpin_snapshot(self, snapshot: KVSnapshot) -> None:
        """Releases the pages of a snapshot that was sent, or was received and not used."""
        for allocator, pages in self._pages_by_allocator(snapshot):
            allocator.unpin(pages)

    def restore_snapshot(self, snapshot: KVSnapshot, seq: Sequence) -> bool:
        """Gives a received snapshot's pages to a new sequence, and returns whether it could use them.

        It cannot if the cache was flushed after they were allocated. The pages are then released.
        """
        adopted = [allocator.adopt_transferred(pages) for allocator, pages in self._pages_by_allocator(snapshot)]
        position = min(snapshot.num_computed_tokens, seq.first_logits_position)
        for pool in self._pools:
            position = pool.resumable_position(seq, position)
        # A snapshot's hybrid pages hold the state at its own position, so they are useless for an earlier position.
        if not position or not all(adopted) or (self.hybrid and position < snapshot.num_computed_tokens):
            self.unpin_snapshot(snapshot)
            return False
        num_pages = self._num_pages_for(position)
        self.unpin(snapshot.pages[num_pages:])
        seq.kv.pages = array("i", snapshot.pages[:num_pages])
        seq.kv.is_reproducible = False
        seq.kv.was_unshareable = True
        seq.num_computed_tokens = position
        if self.hybrid:
            self.hybrid.restore(seq, snapshot.hybrid_pages)
        return True

    def _pages_by_allocator(self, snapshot: KVSnapshot) -> list[tuple[PageAllocator, list[int]]]:
        return list(zip(self.allocators, (snapshot.pages, snapshot.hybrid_pages), strict=False))

    def _num_pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def _num_missing_pages(self, seq: Sequence) -> int:
        return max(0, -(-seq.num_tokens // self.page_size) - len(seq.kv.pages))

    def _share_full_pages(self, seq: Sequence) -> None:
        """Extends the sequence's shared pages: takes those that are cached, and caches those that it has computed.

        A page is cached as soon as its tokens are scheduled. Each layer stores its KV before it attends, so another
        sequence can read the page in that same step, and a common prefix is computed once.
        """
        kv = seq.kv
        if not kv.is_reproducible:
            return
        while (kv.num_shared_pages + 1) * self.page_size <= len(seq.tokens) and not seq.needs_single_chunk:
            index = kv.num_shared_pages
            key = self.page_key_at(seq, index)
            cached_page = self._page_of.get(key)
            if cached_page is not None:
                self._hold(cached_page)
                if index < len(kv.pages):
                    self._drop(kv.pages[index])
                    kv.pages[index] = cached_page
                else:
                    kv.pages.append(cached_page)
            elif (index + 1) * self.page_size <= seq.num_computed_tokens:
                self._index(key, kv.pages[index])
            else:
                break
            kv.num_shared_pages += 1
        for pool in self._pools:
            pool.cache_full_pages(seq)
