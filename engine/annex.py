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

from shoal.engine.index import Journal, PageIndex
from shoal.engine.sequence import Sequence

MARK_TOKENS = 2048  # between marks
SLACK = 4  # steps for which a sequence holds on to what it has passed, since a gateway that moves it lags behind it

_KEY_BYTES = 32


class Places(NamedTuple):
    """A chunk's part of `Batch.annex_slots`, and its table."""

    slots: Iterable[int]
    table: Iterable[int]


def annex_key(key: bytes) -> bytes:
    return key + b"+"


def in_annex(key: bytes) -> bool:
    return len(key) > _KEY_BYTES


def last_resumable(present: Callable[[int], object], count: int, reach: int, after: int = 0) -> int:
    """The most of `count` leading pages after which a sequence can resume; or 0, unless that is above `after`."""
    number = count
    while count > after:
        if number == max(0, count - reach):
            return count
        if not present(number := number - 1):
            count = number
    return 0


class Annex(PageIndex, ABC):
    """`Sequence.annex` has a sequence's pages by the position where each ends, in order."""

    def __init__(self, size: int, page_size: int, reach: int, journal: Journal | None = None) -> None:
        super().__init__(size, journal)
        self.page_size, self.reach = page_size, reach
        self._marked: set[int] = set()

    @abstractmethod
    def missing(self, seq: Sequence, stop: int) -> int:
        """Pages that it needs to run up to there."""

    @abstractmethod
    def take(self, seq: Sequence, stop: int) -> Places:
        """For the rows from `seq.computed`."""

    @abstractmethod
    def take_ahead(self, seq: Sequence, places: Places, spare: int) -> Places:
        """Adds the rows of its guesses to a chunk's. It lowers `seq.ahead` to what leaves that many pages."""

    @abstractmethod
    def estate(self, seq: Sequence) -> tuple[int, list[int]]:
        """A position near its end, and the pages to go on from there, whose content up to it will not change."""

    @abstractmethod
    def inherit(self, seq: Sequence, pages: list[int]) -> None:
        """From `estate`, whose position is `seq.computed`."""

    def awaits(self, seq: Sequence) -> bool:
        """Whether it must let the step that is being scheduled go first."""
        return False

    def seal(self, seq: Sequence) -> None:
        """What it has computed cannot be computed again."""

    def rewind(self, seq: Sequence) -> None:
        """After `seq.computed` has gone back by a row. It may have to go further."""

    def settle(self, seq: Sequence) -> None:
        """After `seq.computed` has gone past the guesses that were right."""

    def resumable(self, keys: list[bytes], count: int, after: int = 0) -> int:
        """Any thread may ask."""
        return last_resumable(lambda number: annex_key(keys[number]) in self._page_of, count, self.reach, after)

    def keys_at(self, keys: list[bytes], count: int) -> list[bytes]:
        """Those that it takes to resume after that many pages."""
        return [annex_key(key) for key in keys[max(0, count - self.reach) : count]]

    def resume(self, seq: Sequence) -> None:
        """Moves it on, as far among its shared pages as can be."""
        size = self.page_size
        if (shared := min(seq.shared, seq.first_needed // size)) <= seq.computed // size:
            return
        seq.fork = shared * size
        if count := self.resumable(seq.keys, shared, seq.computed // size):
            pages = self.pin(self.keys_at(seq.keys, count))
            self._let_go(seq, list(seq.annex))
            seq.computed, seq.offered = count * size, count * size
            self.inherit(seq, pages)
            for page in pages:
                self._mark(page)

    def offer(self, seq: Sequence) -> None:
        """Puts its pages in the index, as far as their keys are known."""
        size = self.page_size
        while (end := seq.offered + size) <= seq.computed and end <= seq.shared * size:
            if end in seq.annex:
                if (key := annex_key(seq.keys[end // size - 1])) not in self._page_of:
                    self._list(key, seq.annex[end])
                if self._marks(seq, end - 1, end + (self.reach - 1) * size):
                    self._mark(self._page_of[key])
            seq.offered = end

    def trim(self, seqs: Iterable[Sequence]) -> None:
        """For those of a step, once it has been scheduled. The device runs steps in order."""
        for seq in seqs:
            stride = 1 + seq.ahead if self.available else 1  # its next step may need a page
            passed = ((seq.computed - SLACK * stride) // self.page_size - self.reach + 1) * self.page_size
            if next(iter(seq.annex)) < passed:
                self._let_go(seq, [end for end in seq.annex if end < passed])

    def keep(self, seq: Sequence) -> None:
        self._want(seq.request.session, self._last(seq))

    def release(self, seq: Sequence) -> None:
        for page in self._last(seq):
            self._mark(page)
        self._let_go(seq, list(seq.annex))
        seq.fork = seq.offered = seq.sealed = 0

    def empty(self) -> None:
        super().empty()
        self._marked.clear()

    def _marks(self, seq: Sequence, start: int, stop: int) -> set[int]:
        """Above `start`, and up to `stop`. A prompt's last row must run again, so its mark comes before that."""
        prompt = (len(seq.request.prompt) - 1) // self.page_size * self.page_size
        regular = range(start // MARK_TOKENS * MARK_TOKENS + MARK_TOKENS, stop + 1, MARK_TOKENS)
        return {mark for mark in (prompt, seq.fork, *regular) if start < mark <= stop and not mark % self.page_size}

    def _last(self, seq: Sequence) -> list[int]:
        first = seq.offered - self.reach * self.page_size
        return [page for end, page in seq.annex.items() if end > first and page in self._key_of]

    def _let_go(self, seq: Sequence, ends: list[int]) -> None:
        for end in ends:
            self._drop(seq.annex.pop(end))

    def _lendable(self, count: int) -> int:
        """A part is of no use."""
        return count if count < self.available else 0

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


class Windows(Annex):
    """Pages that are not at a mark are cached and stored too, but are the first to be evicted."""

    def missing(self, seq: Sequence, stop: int) -> int:
        return len(self._ahead(seq, stop))

    def take(self, seq: Sequence, stop: int) -> Places:
        size, own = self.page_size, seq.annex
        own.update((end, self._allocate()) for end in self._ahead(seq, stop))
        slots = [own[p - p % size + size] * size + p % size for p in range(seq.computed, stop)]
        # No query sees the keys of the pages that are gone. In their place is one that is full, so that a kernel which
        # reads them and gives them no weight meets no NaN.
        first, pages = next(iter(own)), array("i", own.values())
        return Places(slots, (pages[:1] * (first // size - 1) + pages)[: -(-stop // size)])

    def take_ahead(self, seq: Sequence, places: Places, spare: int) -> Places:
        while seq.ahead and self.missing(seq, seq.computed + seq.ahead) > max(0, self.available - spare):
            seq.ahead -= 1
        slots, table = self.take(seq, seq.computed + seq.ahead)
        return Places([*places.slots, *slots], table)

    def estate(self, seq: Sequence) -> tuple[int, list[int]]:
        return seq.computed, [page for end, page in seq.annex.items() if end < seq.computed + self.page_size]

    def inherit(self, seq: Sequence, pages: list[int]) -> None:
        size, count = self.page_size, -(-seq.computed // self.page_size)
        seq.annex = {number * size: page for number, page in enumerate(pages, count - len(pages) + 1)}

    def _ahead(self, seq: Sequence, stop: int) -> range:
        return range(next(reversed(seq.annex), 0) + self.page_size, stop + self.page_size, self.page_size)

    def _drop(self, page: int) -> None:
        super()._drop(page)
        if page in self._idle and page not in self._marked:
            self._idle.move_to_end(page, last=False)


class States(Annex):
    """A page is the state after some row. That of a sequence's last row is changed in place, unless it ends a page of
    tokens: then it stays, for others to resume from and for the sequence to go back to. Only those at marks outlive
    that, or reach a store."""

    def __init__(self, size: int, page_size: int, journal: Journal | None = None) -> None:
        super().__init__(size, page_size, 1, journal)
        self._unwritten: set[int] = set()  # by the step that is being scheduled

    def missing(self, seq: Sequence, stop: int) -> int:
        return len(self._ends(seq, stop)) - self._may_change(seq, seq.computed)

    def take(self, seq: Sequence, stop: int) -> Places:
        start, slots = seq.computed, [-1] * (stop - seq.computed)
        source = seq.annex.get(start, 0)  # at position 0 none is read
        reused = seq.annex.pop(start) if self._may_change(seq, start) else None
        for end in self._ends(seq, stop):
            seq.annex[end] = slots[end - start - 1] = self._allocate() if reused is None or end < stop else reused
            self._unwritten.add(seq.annex[end])
        return Places(slots, [source])

    def take_ahead(self, seq: Sequence, places: Places, spare: int) -> Places:
        """Any of the rows may turn out to be its last, so each leaves a state. And only a chunk's last row may write
        over the state that it starts from: so there are no guesses once the index counts on that write."""
        (slot,), (source,) = places
        in_place = slot == source and seq.computed - 1 not in seq.annex
        room = 0 if in_place and source in self._key_of else self.available - spare - in_place
        seq.ahead = max(0, min(seq.ahead, room))
        if not seq.ahead:
            return places
        ends = range(seq.computed, seq.computed + seq.ahead + 1)
        if in_place:
            seq.annex[seq.computed - 1] = seq.annex.pop(seq.computed)
        seq.annex.update((end, self._allocate()) for end in ends if end not in seq.annex)
        return Places([seq.annex[end] for end in ends], [source])

    def settle(self, seq: Sequence) -> None:
        passed = (end for end in seq.annex if end < seq.computed and self._may_change(seq, end))
        self._let_go(seq, [*passed, *(end for end in seq.annex if end > seq.computed)])

    def estate(self, seq: Sequence) -> tuple[int, list[int]]:
        end = max((end for end in seq.annex if end <= seq.computed and not self._may_change(seq, end)), default=0)
        return end, [seq.annex[end]] if end else []

    def inherit(self, seq: Sequence, pages: list[int]) -> None:
        seq.annex, seq.sealed = {seq.computed: pages[0]}, seq.computed

    def awaits(self, seq: Sequence) -> bool:
        return seq.annex.get(seq.computed) in self._unwritten

    def seal(self, seq: Sequence) -> None:
        self._let_go(seq, [end for end in seq.annex if end < seq.computed])
        seq.sealed = seq.computed

    def rewind(self, seq: Sequence) -> None:
        self._let_go(seq, [end for end in seq.annex if end > seq.computed])
        seq.computed = max(seq.annex, default=0)

    def trim(self, seqs: Iterable[Sequence]) -> None:
        super().trim(seqs)
        self._unwritten.clear()

    def _ends(self, seq: Sequence, stop: int) -> list[int]:
        start, behind = seq.computed, (stop - 1) // self.page_size * self.page_size
        return [stop] if behind <= start else sorted({behind, stop, *self._marks(seq, start, stop)})

    def _may_change(self, seq: Sequence, end: int) -> bool:
        return end % self.page_size > 0 and end != seq.sealed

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
