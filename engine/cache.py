"""Which KV pages hold what, and which are each sequence's.

A full page is known by a hash that chains over all the tokens up to its end, so the dictionary of
keys is a radix tree with one page per edge. Pages are released deepest first and evicted oldest
first, so a page never outlives its parent.

These pages are of the layers that attend to the whole past. Any others have theirs in the `annex`.
"""

from array import array
from collections.abc import Collection
from typing import NamedTuple

from shoal.engine.annex import Annex, Places
from shoal.engine.blend import Blends
from shoal.engine.index import Journal, PageIndex
from shoal.engine.keys import page_key, root_key
from shoal.engine.notes import Notes
from shoal.engine.sequence import Sequence


class Estate(NamedTuple):
    """The KV of a sequence that no other engine could compute."""

    computed: int
    pages: list[int]
    annex: list[int]


class PageCache(PageIndex):
    def __init__(
        self,
        size: int,
        page_size: int,
        model_hash: bytes,
        journal: Journal | None = None,
        annex: Annex | None = None,
        notes: Notes | None = None,
        lead: int = 0,
    ) -> None:
        """`lead` is the token that a document stands behind when it is cached by itself."""
        super().__init__(size, journal)
        self._notes = notes or Notes(0, page_size, False)
        self.blends = Blends(lead, page_size, self.share, self.release)
        self.page_size, self.annex, self._model_hash = page_size, annex, model_hash
        self.pools: list[PageIndex] = [self, annex] if annex else [self]

    def key(self, seq: Sequence, index: int) -> bytes:
        """Of one of its full pages."""
        while (known := len(seq.keys)) <= index:
            parent = seq.keys[-1] if known else root_key(self._model_hash, seq.request)
            seq.keys.append(page_key(parent, seq.tokens, known * self.page_size, self.page_size, seq.request))
        return seq.keys[index]

    def share(self, seq: Sequence) -> None:
        """Moves the sequence on past all that is cached of it."""
        self._extend(seq)
        end = seq.shared * self.page_size
        if end > seq.computed and seq.exact:
            if self.annex:
                self.annex.resume(seq)
            else:
                seq.computed = max(seq.computed, self._notes.resumable(seq, min(end, seq.first_needed)))
        if seq.request.documents:
            self.blends.tend(seq)

    def spared(self, seq: Sequence) -> range:
        """From the pages that it has no need of any more, to the last that would spare it a row if it were cached."""
        size = self.page_size
        if self.annex:
            return range(seq.computed // size, seq.first_needed // size)
        return range(seq.shared, min(len(seq.tokens) // size, -(-seq.first_needed // size)))

    def resumable(self, keys: list[bytes], count: int) -> int:
        """Of that many cached pages, those that a sequence need not compute. Any thread may ask."""
        return self.annex.resumable(keys, count) if self.annex else count

    def may_grow(self, seq: Sequence, stop: int) -> bool:
        """Whether running up to there may take room that it does not hold yet. Most rows of decode take none."""
        if seq.length > len(seq.pages) * self.page_size or stop > seq.listed_from:
            return True
        return self.annex is not None or seq.blend is not None

    def fits(self, seq: Sequence, stop: int, spare: int, without: Collection[Sequence] = ()) -> bool:
        """Whether it could run up to there, with those released. Each pool that it takes from has pages to `spare`."""
        held = (own.pages for other in without for own in (other, *other.parts))
        if (count := sum(map(self._missing, (seq, *seq.parts)))) and not self.has_room(count + spare, held):
            return False
        if not self._notes.fit(seq, stop, without):
            return False
        if self.annex and (count := self.annex.missing(seq, stop)):
            return self.annex.has_room(count + spare, [other.annex.values() for other in without])
        return True

    def reserve(self, seq: Sequence) -> None:
        """For all the tokens that it has. Its pages in the annex come with each chunk."""
        for own in (seq, *seq.parts):
            own.pages.extend(self._allocate() for _ in range(self._missing(own)))

    def awaits(self, seq: Sequence) -> bool:
        """For one that has its room: whether another is about to compute what it could share."""
        if seq.blend and self.blends.awaits(seq):
            return True
        return self.annex is not None and self.annex.awaits(seq)

    def advance(self, seq: Sequence, stop: int) -> Places | None:
        """Its rows up to there are in the step."""
        places = self.annex.take(seq, stop) if self.annex else None
        if stop > seq.listed_from:
            self._notes.take(seq, stop)
        seq.advance(stop)
        self._extend(seq)
        if seq.request.documents:
            self.blends.tend(seq)
        return places

    def reserve_ahead(self, guess: Sequence, spare: int) -> bool:
        """The page for a guess's row, if there are more than `spare`."""
        if (self._missing(guess) and self.available <= spare) or not self._notes.fit(guess, guess.length):
            return False
        self.reserve(guess)
        self._notes.take(guess, guess.length)
        return True

    def advance_ahead(self, seq: Sequence, places: Places | None, count: int, spare: int) -> Places | None:
        """Up to that many rows of guesses follow its chunk, which has those `places`. It sets `seq.ahead`."""
        seq.ahead = count
        return self.annex.take_ahead(seq, places, spare) if self.annex and places else None

    def settle(self, seq: Sequence) -> None:
        """Once it has accepted all that it will of a step. The rows of the guesses that were right are its own."""
        if seq.ahead:
            seq.computed, seq.ahead = min(seq.computed + seq.ahead, seq.length - 1), 0
            if self.annex:
                self.annex.settle(seq)
            self._extend(seq)

    def close_step(self, seqs: list[Sequence]) -> None:
        self._notes.trim([seq for seq in seqs if seq.notes])
        if self.annex:
            self.annex.trim(seqs)

    def rewind(self, seq: Sequence) -> None:
        seq.rewind()
        if self.annex:
            self.annex.rewind(seq)

    def seal(self, seq: Sequence) -> None:
        """It keeps its KV, though that no longer follows from its tokens."""
        seq.exact = False
        if self.annex:
            self.annex.seal(seq)

    def release(self, seq: Sequence) -> None:
        """Its shared pages stay cached until their room is needed."""
        if self.annex:
            self.annex.release(seq)
        self._notes.release(seq)
        self.blends.end(seq)
        for page in reversed(seq.pages):
            self._drop(page)
        seq.pages, seq.shared, seq.computed, seq.ahead, seq.exact = array("i"), 0, 0, 0, True

    def keep(self, seq: Sequence) -> None:
        """For one that ends. Its shared pages become its session's."""
        self._want(seq.request.session, seq.pages[: seq.shared * seq.exact])
        if self.annex:
            self.annex.keep(seq)

    def forget(self, session: str) -> None:
        for pool in self.pools:
            pool.unwant(session)

    def flush(self, model_hash: bytes) -> None:
        """Empties the index, and makes later keys for that model."""
        self._model_hash = model_hash
        for pool in self.pools:
            pool.empty()

    def pin_estate(self, seq: Sequence) -> Estate:
        computed, annex = self.annex.estate(seq) if self.annex else (seq.computed, [])
        estate = Estate(computed, list(seq.pages[: -(-computed // self.page_size)]), annex)
        for pool, pages in zip(self.pools, estate[1:], strict=False):
            pool.pin_pages(pages)
        return estate

    def give_back_estate(self, estate: Estate) -> None:
        for pool, pages in zip(self.pools, estate[1:], strict=False):
            pool.give_back(pages)

    def bequeath(self, estate: Estate, seq: Sequence) -> bool:
        """Makes borrowed pages a new sequence's own. Not after a flush."""
        current = [pool.call_in(pages) for pool, pages in zip(self.pools, estate[1:], strict=False)]
        computed = self._notes.resumable(seq, min(estate.computed, seq.first_needed))
        if not (computed and all(current)) or (self.annex and computed < estate.computed):
            self.give_back_estate(estate)
            return False
        needed = -(-computed // self.page_size)
        self.give_back(estate.pages[needed:])
        seq.pages, seq.computed, seq.exact = array("i", estate.pages[:needed]), computed, False
        if self.annex:
            self.annex.inherit(seq, estate.annex)
        return True

    def _missing(self, seq: Sequence) -> int:
        return max(0, -(-seq.length // self.page_size) - len(seq.pages))

    def _extend(self, seq: Sequence) -> None:
        """Its shared pages: takes those that the index has, and adds its own.

        A page is added as soon as its rows are scheduled. Each layer stores before it attends, so
        another sequence can read the page in that same step, and a common prefix is computed once.
        """
        while (seq.shared + 1) * self.page_size <= len(seq.tokens) and seq.exact and not seq.whole:
            key = self.key(seq, seq.shared)
            page = self._page_of.get(key)
            if page is not None:
                self._hold(page)
                for own in seq.pages[seq.shared : seq.shared + 1]:
                    self._drop(own)
                seq.pages[seq.shared : seq.shared + 1] = array("i", [page])
            elif (seq.shared + 1) * self.page_size <= seq.computed:
                self._index(key, seq.pages[seq.shared])
            else:
                break
            seq.shared += 1
        if self.annex and seq.exact:
            self.annex.offer(seq)
