"""Drafts with a head that attends to the target's KV and keeps none, as Gemma 4's assistant does."""

from array import array

from shoal.engine.sequence import Sequence
from shoal.engine.speculation.learned import LearnedDrafter


class SharedKVDrafter(LearnedDrafter):
    """Runs only a sequence's last token. Every draft token attends to the same keys: those that the target has."""

    def _missing_positions(self, seq: Sequence) -> range:
        return range(seq.num_tokens - 2, seq.num_tokens - 1)

    def _attention_positions(self, seq: Sequence, positions: range) -> range:
        return self._missing_positions(seq.draft.parent or seq)

    def _hybrid_page_table(self, seq: Sequence, num_pages: int) -> "array[int]":
        """Returns the sequence's sliding-window pages, with the oldest in place of those that have been freed."""
        size = self.draft_model.backend.page_size
        page_by_end = seq.kv.hybrid_pages
        oldest = next(iter(page_by_end.values()), 0)
        return array("i", (page_by_end.get((index + 1) * size, oldest) for index in range(num_pages)))

    def _record_progress(self, seq: Sequence, positions: range) -> None:
        """Records nothing, since it has no KV to catch up with."""
