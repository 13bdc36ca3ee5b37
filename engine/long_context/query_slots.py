"""Where sparse rows keep their queries for the later rows of their page. See `Batch.notes`."""

from collections.abc import Collection, Iterable

from shoal.engine.sequence import Sequence


class QuerySlots:
    """`Sequence.notes` has a sequence's, by the number of the page. They are never shared or sent: a sequence that
    resumes runs its page's sparse rows again."""

    def __init__(self, count: int, page_size: int, remembers: bool) -> None:
        self._free, self._page_size, self._remembers = list(reversed(range(count))), page_size, remembers

    def resumable_position(self, seq: Sequence, position: int) -> int:
        """The last up to there from which it can go on with no note."""
        start = max(position - position % self._page_size, seq.sparse_start)
        return min(position, start) if self._remembers else position

    def can_allocate(self, seq: Sequence, stop: int, without: Collection[Sequence] = ()) -> bool:
        missing = len(self._missing(seq, stop))
        return not missing or missing <= len(self._free) + sum(len(other.query_slots) for other in without)

    def allocate(self, seq: Sequence, stop: int) -> None:
        for number in self._missing(seq, stop):
            seq.query_slots[number] = self._free.pop()

    def free_passed_slots(self, seqs: Iterable[Sequence]) -> None:
        """Once their step has been built. The last row may have to run again."""
        for seq in seqs:
            for number in [
                number for number in seq.query_slots if number < (seq.num_computed_tokens - 1) // self._page_size
            ]:
                self._free.append(seq.query_slots.pop(number))

    def free(self, seq: Sequence) -> None:
        self._free += seq.query_slots.values()
        seq.query_slots.clear()

    def _missing(self, seq: Sequence, stop: int) -> list[int]:
        if stop <= (start := max(seq.num_computed_tokens, seq.sparse_start)):
            return []
        return [
            n for n in range(start // self._page_size, (stop - 1) // self._page_size + 1) if n not in seq.query_slots
        ]
