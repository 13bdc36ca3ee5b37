"""Allocates the slots in which sparse attention saves a token's query for the later tokens of its page."""

from collections.abc import Collection, Iterable

from shoal.engine.cache.pool import CachePool
from shoal.engine.sequence import Sequence


class QuerySlots(CachePool):
    """The pool of query slots. A sequence holds one for each page in which it is computing sparse tokens.

    Slots are never shared or sent to another engine: a sequence that resumes runs its page's sparse tokens again.
    """

    def __init__(self, num_slots: int, page_size: int, needs_saved_queries: bool) -> None:
        self._free_slots = list(reversed(range(num_slots)))
        self._page_size = page_size
        self._needs_saved_queries = needs_saved_queries

    def resumable_position(self, seq: Sequence, position: int) -> int:
        if not self._needs_saved_queries:
            return position
        page_start = position - position % self._page_size
        return min(position, max(page_start, seq.inputs.sparse_start))

    def may_need_pages(self, seq: Sequence, stop: int) -> bool:
        return stop > seq.inputs.sparse_start

    def can_allocate(self, seq: Sequence, stop: int, num_spare: int, without: Collection[Sequence]) -> bool:
        num_missing = len(self._pages_without_slot(seq, stop))
        if not num_missing:
            return True
        return num_missing <= len(self._free_slots) + sum(len(other.kv.query_slots) for other in without)

    def allocate_slots(self, seq: Sequence, stop: int) -> None:
        if stop > seq.inputs.sparse_start:
            for index in self._pages_without_slot(seq, stop):
                seq.kv.query_slots[index] = self._free_slots.pop()

    def try_allocate_draft_token(self, draft_seq: Sequence) -> bool:
        if not self.can_allocate(draft_seq, draft_seq.num_tokens, 0, ()):
            return False
        self.allocate_slots(draft_seq, draft_seq.num_tokens)
        return True

    def free_passed_pages(self, seqs: Iterable[Sequence]) -> None:
        """Frees the slots before the page of each sequence's last token, which may have to run again."""
        for seq in seqs:
            if slots := seq.kv.query_slots:
                last_page = (seq.num_computed_tokens - 1) // self._page_size
                for index in [index for index in slots if index < last_page]:
                    self._free_slots.append(slots.pop(index))

    def free(self, seq: Sequence) -> None:
        self._free_slots += seq.kv.query_slots.values()
        seq.kv.query_slots.clear()

    def _pages_without_slot(self, seq: Sequence, stop: int) -> list[int]:
        """Returns the indices of the pages that have sparse tokens to run before `stop`, and no slot yet."""
        start = max(seq.num_computed_tokens, seq.inputs.sparse_start)
        if stop <= start:
            return []
        indices = range(start // self._page_size, (stop - 1) // self._page_size + 1)
        return [index for index in indices if index not in seq.kv.query_slots]
