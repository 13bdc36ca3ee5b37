"""One pool's page numbers: who holds each, its key, and which is evicted next. The tensors are the runner's."""

import hashlib
import itertools
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

KVEvents: TypeAlias = deque[tuple[bytes, bool]]  # each key as it enters an index (True) or leaves it

SESSION_TTL_SECONDS = 600  # that an unused session's pages go before others


def hash_parts(*parts: bytes) -> bytes:
    """A hash of length-delimited parts: no two lists of parts give the same input."""
    return hashlib.sha256(b"".join([len(part).to_bytes(8, "little") + part for part in parts])).digest()


class PageVersion(NamedTuple):
    page: int
    generation: int


class PageAllocator:
    """A page that nobody holds stays under its key until its room is needed. The oldest goes first, and those of
    open sessions last."""

    def __init__(self, size: int, journal: KVEvents | None) -> None:
        self.num_pages = size
        self._journal: KVEvents = deque(maxlen=0) if journal is None else journal
        self._holders = [0] * size
        self._lives = [0] * size  # how often each has been allocated
        self._blank = list(reversed(range(size)))  # a stack: reuse spares touching fresh memory
        self._idle: OrderedDict[int, None] = OrderedDict()  # indexed and unheld, next to be evicted first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._borrowed: set[int] = set()  # since the index was last emptied
        self._foreign: set[int] = set()
        self._sessions: dict[str, tuple[float, Sequence[int]]] = {}  # when each was last used, the earliest first
        self._wanted: dict[int, int] = {}  # by how many sessions
        self._warm: set[int] = set()  # wanted and unheld

    @property
    def num_free_pages(self) -> int:
        return len(self._blank) + len(self._idle) + len(self._warm)

    def has_room(self, count: int, released: Iterable[Iterable[int]]) -> bool:
        """For that many pages, if those were let go."""
        if (short := count - self.num_free_pages) <= 0:
            return True
        holds = Counter(itertools.chain.from_iterable(released))
        return sum(self._holders[page] == times for page, times in holds.items()) >= short

    def clear_index(self) -> None:
        """Pages that are held stay with their holders."""
        for session in list(self._sessions):
            self.release_session(session)
        self._journal.extend((key, False) for key in self._page_of)
        self._blank += self._idle
        self._idle, self._page_of, self._key_of = OrderedDict(), {}, {}
        self._borrowed.clear()

    # For pages that travel between engines. What is pinned or borrowed is held until `give_back`.

    def pin_prefix(self, keys: list[bytes]) -> list[int]:
        """The pages of as many leading keys as the index has."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            self._hold(page)
            pages.append(page)
        return pages

    def pin_pages(self, pages: list[int]) -> None:
        for page in pages:
            self._hold(page)

    def allocate_for_transfer(self, count: int) -> list[int]:
        """Pages to write to, or fewer than that."""
        pages = [self._allocate() for _ in range(self._lendable(count))]
        self._open_to_others(pages)
        return pages

    def pin_for_transfer(self, pages: list[int]) -> None:
        """Makes a sequence's blank pages borrowed too."""
        self.pin_pages(pages)
        self._open_to_others(pages)

    def mark_externally_written(self, pages: Iterable[int]) -> None:
        self._foreign.update(pages)

    def pop_externally_written(self) -> set[int]:
        """The pages that were borrowed or marked since the last call, whose content no forward pass here makes."""
        pages, self._foreign = self._foreign, set()
        return pages

    def unpin(self, pages: list[int], filled: Iterable[tuple[bytes, int]] = ()) -> None:
        """`filled` are borrowed pages that now hold what their keys say."""
        for key, page in filled:
            if key not in self._page_of and page in self._borrowed:
                self._index(key, page)
        self._borrowed.difference_update(pages)
        for page in reversed(pages):
            self._drop(page)

    def adopt_transferred(self, pages: list[int]) -> bool:
        """Borrowed pages stay held, as a sequence's own. False if the index has been emptied since they were lent."""
        current = self._borrowed.issuperset(pages)
        self._borrowed.difference_update(pages)
        return current

    # For pages that are saved. They are not held, so that no store can keep a sequence from its room.

    def lookup(self, key: bytes) -> PageVersion | None:
        """Any thread may ask. If it finds the same before and after it reads the page, it has read that key's."""
        page = self._page_of.get(key)
        return None if page is None else PageVersion(page, self._lives[page])

    def next_keys_to_evict(self, share: float) -> list[bytes]:
        """The keys that would be evicted first, if that share of the pool were needed."""
        count = max(0, int(share * self.num_pages) - len(self._blank))
        return [self._key_of[page] for page in itertools.islice(self._idle, count)]

    def _lendable(self, count: int) -> int:
        """Half of what is available is left, for the running sequences to grow into."""
        return min(count, self.num_free_pages // 2)

    def _want(self, session: str, pages: Sequence[int]) -> None:
        """Those that are indexed become that session's, if there is one. All sessions get half of the pool."""
        if session:
            self.release_session(session)
            pages = [page for page in pages if page in self._key_of][: self.num_pages // 2]
            self._sessions[session] = time.monotonic(), pages
            self._wanted.update((page, self._wanted.get(page, 0) + 1) for page in pages)
        while self._sessions:
            oldest, (used, _) = next(iter(self._sessions.items()))
            if len(self._wanted) <= self.num_pages // 2 and time.monotonic() - used < SESSION_TTL_SECONDS:
                break
            self.release_session(oldest)

    def release_session(self, session: str) -> None:
        """Its pages stay cached as any others."""
        for page in reversed(self._sessions.pop(session)[1]) if session in self._sessions else ():
            if others := self._wanted.pop(page) - 1:
                self._wanted[page] = others
            elif page in self._warm:
                self._warm.remove(page)
                self._idle[page] = None

    def _open_to_others(self, pages: list[int]) -> None:
        self._borrowed.update(pages)
        self.mark_externally_written(pages)

    def _allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            while not self._idle:
                self.release_session(next(iter(self._sessions)))
            page, _ = self._idle.popitem(last=False)
            del self._page_of[key := self._key_of.pop(page)]
            self._journal.append((key, False))
        self._holders[page] = 1
        self._lives[page] += 1
        return page

    def _index(self, key: bytes, page: int) -> None:
        self._page_of[key], self._key_of[page] = page, key
        self._journal.append((key, True))

    def _hold(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)
        self._warm.discard(page)

    def _drop(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            if page in self._wanted:
                self._warm.add(page)
            elif page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
