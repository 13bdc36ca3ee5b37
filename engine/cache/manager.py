"""Which KV pages hold what, and which are each sequence's.

A full page is known by a hash that chains over all the tokens up to its end, so the dictionary of
keys is a radix tree with one page per edge. Pages are released deepest first and evicted oldest
first, so a page never outlives its parent.

These pages are of the layers that attend to the whole past. Any others have theirs in the `annex`.
"""

from array import array
from collections.abc import Collection
from typing import NamedTuple

from shoal.engine.cache.allocator import KVEvents, PageAllocator
from shoal.engine.cache.hybrid import HybridCache, HybridSlots
from shoal.engine.cache.keys import page_key, root_key
from shoal.engine.long_context.blend import BlendManager
from shoal.engine.long_context.query_slots import QuerySlots
from shoal.engine.sequence import Sequence


class KVSnapshot(NamedTuple):
    """The KV of a sequence that no other engine could compute."""

    num_computed_tokens: int
    pages: list[int]
    hybrid_pages: list[int]


class KVCacheManager(PageAllocator):
    def __init__(
        self,
        size: int,
        page_size: int,
        model_hash: bytes,
        journal: KVEvents | None = None,
        annex: HybridCache | None = None,
        notes: QuerySlots | None = None,
        lead: int = 0,
    ) -> None:
        """`lead` is the token that a document stands behind when it is cached by itself."""
        super().__init__(size, journal)
        self._query_slots = notes or QuerySlots(0, page_size, False)
        self.blend_manager = BlendManager(lead, page_size, self.match_prefix, self.free)
        self.page_size, self.hybrid, self._model_hash = page_size, annex, model_hash
        self.allocators: list[PageAllocator] = [self, annex] if annex else [self]

    def page_key_at(self, seq: Sequence, index: int) -> bytes:
        """Of one of its full pages."""
        while (known := len(seq.page_keys)) <= index:
            parent = seq.page_keys[-1] if known else root_key(self._model_hash, seq.request)
            seq.page_keys.append(page_key(parent, seq.tokens, known * self.page_size, self.page_size, seq.request))
        return seq.page_keys[index]

    def match_prefix(self, seq: Sequence) -> None:
        """Moves the sequence on past all that is cached of it."""
        self._extend(seq)
        end = seq.num_shared_pages * self.page_size
        if end > seq.num_computed_tokens and seq.is_kv_reproducible:
            if self.hybrid:
                self.hybrid.resume_from_prefix(seq)
            else:
                seq.num_computed_tokens = max(
                    seq.num_computed_tokens,
                    self._query_slots.resumable_position(seq, min(end, seq.first_logits_position)),
                )
        if seq.request.documents:
            self.blend_manager.update(seq)

    def useful_page_range(self, seq: Sequence) -> range:
        """From the pages that it has no need of any more, to the last that would spare it a row if it were cached."""
        size = self.page_size
        if self.hybrid:
            return range(seq.num_computed_tokens // size, seq.first_logits_position // size)
        return range(seq.num_shared_pages, min(len(seq.tokens) // size, -(-seq.first_logits_position // size)))

    def num_resumable_pages(self, keys: list[bytes], count: int) -> int:
        """Of that many cached pages, those that a sequence need not compute. Any thread may ask."""
        return self.hybrid.num_resumable_pages(keys, count) if self.hybrid else count

    def may_need_pages(self, seq: Sequence, stop: int) -> bool:
        """Whether running up to there may take room that it does not hold yet. Most rows of decode take none."""
        if seq.num_tokens > len(seq.pages) * self.page_size or stop > seq.sparse_start:
            return True
        return self.hybrid is not None or seq.blend is not None

    def can_allocate(self, seq: Sequence, stop: int, spare: int, without: Collection[Sequence] = ()) -> bool:
        """Whether it could run up to there, with those released. Each pool that it takes from has pages to `spare`."""
        held = (own.pages for other in without for own in (other, *other.document_sequences))
        if (count := sum(map(self._missing, (seq, *seq.document_sequences)))) and not self.has_room(
            count + spare, held
        ):
            return False
        if not self._query_slots.can_allocate(seq, stop, without):
            return False
        if self.hybrid and (count := self.hybrid.num_pages_needed(seq, stop)):
            return self.hybrid.has_room(count + spare, [other.hybrid_pages.values() for other in without])
        return True

    def allocate(self, seq: Sequence) -> None:
        """For all the tokens that it has. Its pages in the annex come with each chunk."""
        for own in (seq, *seq.document_sequences):
            own.pages.extend(self._allocate() for _ in range(self._missing(own)))

    def must_wait(self, seq: Sequence) -> bool:
        """For one that has its room: whether another is about to compute what it could share."""
        if seq.blend and self.blend_manager.must_wait(seq):
            return True
        return self.hybrid is not None and self.hybrid.must_wait(seq)

    def advance(self, seq: Sequence, stop: int) -> HybridSlots | None:
        """Its rows up to there are in the step."""
        places = self.hybrid.allocate_slots(seq, stop) if self.hybrid else None
        if stop > seq.sparse_start:
            self._query_slots.allocate(seq, stop)
        seq.advance(stop)
        self._extend(seq)
        if seq.request.documents:
            self.blend_manager.update(seq)
        return places

    def allocate_draft_page(self, guess: Sequence, spare: int) -> bool:
        """The page for a guess's row, if there are more than `spare`."""
        if (self._missing(guess) and self.num_free_pages <= spare) or not self._query_slots.can_allocate(
            guess, guess.num_tokens
        ):
            return False
        self.allocate(guess)
        self._query_slots.allocate(guess, guess.num_tokens)
        return True

    def allocate_draft_slots(
        self, seq: Sequence, places: HybridSlots | None, count: int, spare: int
    ) -> HybridSlots | None:
        """Up to that many rows of guesses follow its chunk, which has those `places`. It sets `seq.ahead`."""
        seq.num_draft_tokens = count
        return self.hybrid.allocate_draft_slots(seq, places, spare) if self.hybrid and places else None

    def commit_draft_tokens(self, seq: Sequence) -> None:
        """Once it has accepted all that it will of a step. The rows of the guesses that were right are its own."""
        if seq.num_draft_tokens:
            seq.num_computed_tokens, seq.num_draft_tokens = (
                min(seq.num_computed_tokens + seq.num_draft_tokens, seq.num_tokens - 1),
                0,
            )
            if self.hybrid:
                self.hybrid.commit_draft_tokens(seq)
            self._extend(seq)

    def finish_scheduling(self, seqs: list[Sequence]) -> None:
        self._query_slots.free_passed_slots([seq for seq in seqs if seq.query_slots])
        if self.hybrid:
            self.hybrid.free_passed_pages(seqs)

    def rewind(self, seq: Sequence) -> None:
        seq.rewind()
        if self.hybrid:
            self.hybrid.rewind(seq)

    def freeze(self, seq: Sequence) -> None:
        """It keeps its KV, though that no longer follows from its tokens."""
        seq.is_kv_reproducible = False
        if self.hybrid:
            self.hybrid.freeze(seq)

    def free(self, seq: Sequence) -> None:
        """Its shared pages stay cached until their room is needed."""
        if self.hybrid:
            self.hybrid.free(seq)
        self._query_slots.free(seq)
        self.blend_manager.free(seq)
        for page in reversed(seq.pages):
            self._drop(page)
        seq.pages, seq.num_shared_pages, seq.num_computed_tokens, seq.num_draft_tokens, seq.is_kv_reproducible = (
            array("i"),
            0,
            0,
            0,
            True,
        )

    def retain_for_session(self, seq: Sequence) -> None:
        """For one that ends. Its shared pages become its session's."""
        self._want(seq.request.session, seq.pages[: seq.num_shared_pages * seq.is_kv_reproducible])
        if self.hybrid:
            self.hybrid.retain_for_session(seq)

    def close_session(self, session: str) -> None:
        for pool in self.allocators:
            pool.release_session(session)

    def flush(self, model_hash: bytes) -> None:
        """Empties the index, and makes later keys for that model."""
        self._model_hash = model_hash
        for pool in self.allocators:
            pool.clear_index()

    def pin_snapshot(self, seq: Sequence) -> KVSnapshot:
        computed, annex = self.hybrid.snapshot(seq) if self.hybrid else (seq.num_computed_tokens, [])
        estate = KVSnapshot(computed, list(seq.pages[: -(-computed // self.page_size)]), annex)
        for pool, pages in zip(self.allocators, estate[1:], strict=False):
            pool.pin_pages(pages)
        return estate

    def unpin_snapshot(self, estate: KVSnapshot) -> None:
        for pool, pages in zip(self.allocators, estate[1:], strict=False):
            pool.unpin(pages)

    def restore_snapshot(self, estate: KVSnapshot, seq: Sequence) -> bool:
        """Makes borrowed pages a new sequence's own. Not after a flush."""
        current = [pool.adopt_transferred(pages) for pool, pages in zip(self.allocators, estate[1:], strict=False)]
        computed = self._query_slots.resumable_position(seq, min(estate.num_computed_tokens, seq.first_logits_position))
        if not (computed and all(current)) or (self.hybrid and computed < estate.num_computed_tokens):
            self.unpin_snapshot(estate)
            return False
        needed = -(-computed // self.page_size)
        self.unpin(estate.pages[needed:])
        seq.pages, seq.num_computed_tokens, seq.is_kv_reproducible = array("i", estate.pages[:needed]), computed, False
        if self.hybrid:
            self.hybrid.restore(seq, estate.hybrid_pages)
        return True

    def _missing(self, seq: Sequence) -> int:
        return max(0, -(-seq.num_tokens // self.page_size) - len(seq.pages))

    def _extend(self, seq: Sequence) -> None:
        """Its shared pages: takes those that the index has, and adds its own.

        A page is added as soon as its rows are scheduled. Each layer stores before it attends, so
        another sequence can read the page in that same step, and a common prefix is computed once.
        """
        while (
            (seq.num_shared_pages + 1) * self.page_size <= len(seq.tokens)
            and seq.is_kv_reproducible
            and not seq.needs_single_chunk
        ):
            key = self.page_key_at(seq, seq.num_shared_pages)
            page = self._page_of.get(key)
            if page is not None:
                self._hold(page)
                for own in seq.pages[seq.num_shared_pages : seq.num_shared_pages + 1]:
                    self._drop(own)
                seq.pages[seq.num_shared_pages : seq.num_shared_pages + 1] = array("i", [page])
            elif (seq.num_shared_pages + 1) * self.page_size <= seq.num_computed_tokens:
                self._index(key, seq.pages[seq.num_shared_pages])
            else:
                break
            seq.num_shared_pages += 1
        if self.hybrid and seq.is_kv_reproducible:
            self.hybrid.cache_full_pages(seq)
