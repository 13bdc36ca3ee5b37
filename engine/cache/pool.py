"""The interface of the pools that a sequence draws on beside its full-attention pages.

These are the pages of sliding-window layers, recurrent states, and the saved queries of sparse attention.
`KVCacheManager` takes each of them through the same events in a sequence's life, without knowing which it is.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from shoal.engine.sequence import Sequence


class HybridSlots(NamedTuple):
    """Where one chunk writes in the hybrid cache, with a slot for each token, and the page table that it reads."""

    slots: Iterable[int]
    page_table: Iterable[int]


class CachePool:
    """Memory that is dealt out to sequences as they run. By default a pool needs nothing and does nothing."""

    def resumable_position(self, seq: Sequence, position: int) -> int:
        """Returns the last position, up to the given one, at which the sequence could go on from copied KV."""
        return position

    def resume_from_prefix(self, seq: Sequence, position: int) -> int:
        """Takes what it needs to skip a cached prefix that ends at `position`, and returns how far it can skip."""
        return self.resumable_position(seq, position)

    def may_need_pages(self, seq: Sequence, stop: int) -> bool:
        """Returns whether running up to `stop` may take more from this pool."""
        return False

    def can_allocate(self, seq: Sequence, stop: int, num_spare: int, without: Collection[Sequence]) -> bool:
        """Returns whether the sequence could run up to `stop`, if the sequences in `without` were freed."""
        return True

    def must_wait(self, seq: Sequence) -> bool:
        """Returns whether the sequence needs something that the step being scheduled has yet to write."""
        return False

    def allocate_slots(self, seq: Sequence, stop: int) -> HybridSlots | None:
        """Allocates for the tokens from `seq.num_computed_tokens` up to `stop`. A hybrid cache returns their slots."""
        return None

    def try_allocate_draft_token(self, draft_seq: Sequence) -> bool:
        """Allocates what one more draft token needs at once, and returns whether there was room."""
        return True

    def allocate_draft_slots(self, seq: Sequence, slots: HybridSlots, num_spare: int) -> HybridSlots:
        """Returns a chunk's `slots` with those of its draft tokens added.

        It lowers `seq.kv.num_draft_tokens` as far as it must to leave `num_spare` pages free.
        """
        return slots

    def commit_draft_tokens(self, seq: Sequence) -> None:
        """Drops what was for rejected draft tokens, once `seq.num_computed_tokens` has passed the accepted ones."""

    def cache_full_pages(self, seq: Sequence) -> None:
        """Adds the sequence's pages to the prefix cache, as far as their keys are known."""

    def free_passed_pages(self, seqs: Iterable[Sequence]) -> None:
        """Frees what the sequences of a step that has just been built will not need again."""

    def rewind(self, seq: Sequence) -> None:
        """Follows `seq.num_computed_tokens` back by one token. It may have to move the sequence back further."""

    def mark_unshareable(self, seq: Sequence) -> None:
        """Protects what the sequence has computed, because that can no longer be computed again."""

    def retain_for_session(self, seq: Sequence) -> None:
        """Marks what a finished sequence leaves as worth keeping for its session's next turn."""

    def free(self, seq: Sequence) -> None:
        """Takes back all that the sequence holds."""
