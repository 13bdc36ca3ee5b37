"""Tracks the page numbers of one pool: how many references each has, its key, and which is evicted next.

The tensors themselves belong to the model runner.
"""

import hashlib
import itertools
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

KVEvents: TypeAlias = deque[tuple[bytes, bool]]  # each key as it enters an index (True) or leaves it

SESSION_TTL_SECONDS = 600  # how long an unused session's pages are kept in preference to others


def hash_parts(*parts: bytes) -> bytes:
    """Returns the SHA-256 of length-delimited parts, so that no two lists of parts give the same input."""
    return hashlib.sha256(b"".join([len(part).to_bytes(8, "little") + part for part in parts])).digest()


class PageVersion(NamedTuple):
    """A page's number, with the count of its allocations, which changes whenever the page is reused."""

    page: int
    generation: int


class PageAllocator:
    """A pool of reference-counted pages, with an index of the full ones by key.

    A page with no references stays in the index until its room is needed. The least recently used is evicted first, and
    those of open sessions last.
    """

    def __init__(self, num_pages: int, kv_events: KVEvents | None) -> None:
        self.num_pages = num_pages
        self._kv_events: KVEvents = deque(maxlen=0) if kv_events is None else kv_events
        self._ref_counts = [0] * num_pages
        self._generations = [0] * num_pages  # how often each page has been allocated
        # The free pages that have no key. It is a stack, so that pages are reused before untouched memory is faulted
        # in.
        self._blank = list(reversed(range(num_pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # indexed, unreferenced, in eviction order
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._in_transfer: set[int] = set()  # pages that a transfer is writing to; `clear_index` empties it
        self._externally_written: set[int] = set()
        # Each session's time of last use and its pages, with the least recently used session first.
        self._sessions: dict[str, tuple[float, Sequence[int]]] = {}
        self._session_counts: dict[int, int] = {}  # the number of sessions that retain each page
        self._retained: set[int] = set()  # unreferenced pages that a session retains

    @property
    def num_free_pages(self) -> int:
        """The number of pages that could be allocated, counting cached ones that would be evicted."""
        return len(self._blank) + len(self._evictable) + len(self._retained)

    def has_room(self, count: int, released: Iterable[Iterable[int]]) -> bool:
        """Returns whether `count` pages could be allocated, if the references in `released` were dropped."""
        shortfall = count - self.num_free_pages
        if shortfall <= 0:
            return True
        released_counts = Counter(itertools.chain.from_iterable(released))
        return sum(self._ref_counts[page] == times for page, times in released_counts.items()) >= shortfall

    def clear_index(self) -> None:
        """Forgets every key. Pages that are referenced stay with their holders."""
        for session in list(self._sessions):
            self.release_session(session)
        self._kv_events.extend((key, False) for key in self._page_of)
        self._blank += self._evictable
        self._evictable = OrderedDict()
        self._page_of = {}
        self._key_of = {}
        self._in_transfer.clear()

    # The next methods are for pages that travel between engines. A page that they return is held until `unpin`.

    def pin_prefix(self, keys: list[bytes]) -> list[int]:
        """Pins and returns the pages of as many leading keys as the index has."""
        pages = []
        for key in keys:
            page = self._page_of.get(key)
            if page is None:
                break
            self._hold(page)
            pages.append(page)
        return pages

    def pin_pages(self, pages: list[int]) -> None:
        """Adds a reference to each page."""
        for page in pages:
            self._hold(page)

    def allocate_for_transfer(self, count: int) -> list[int]:
        """Allocates up to `count` pages for a transfer to write to."""
        pages = [self._allocate() for _ in range(self._num_transferable(count))]
        self._begin_transfer(pages)
        return pages

    def pin_for_transfer(self, pages: list[int]) -> None:
        """Pins pages that a sequence holds and has not filled, for a transfer to write to."""
        self.pin_pages(pages)
        self._begin_transfer(pages)

    def mark_externally_written(self, pages: Iterable[int]) -> None:
        """Records that the pages get their content from something other than this engine's forward pass."""
        self._externally_written.update(pages)

    def pop_externally_written(self) -> set[int]:
        """Returns the pages given to a transfer to write to, or marked as externally written, since the last call."""
        pages = self._externally_written
        self._externally_written = set()
        return pages

    def unpin(self, pages: list[int], filled: Iterable[tuple[bytes, int]] = ()) -> None:
        """Drops a reference to each page, and indexes the (key, page) pairs that a transfer has `filled`."""
        for key, page in filled:
            if key not in self._page_of and page in self._in_transfer:
                self._index(key, page)
        self._in_transfer.difference_update(pages)
        for page in reversed(pages):
            self._drop(page)

    def adopt_transferred(self, pages: list[int]) -> bool:
        """Ends the pages' transfer but keeps them held. Returns False if the index was cleared since it began."""
        is_current = self._in_transfer.issuperset(pages)
        self._in_transfer.difference_update(pages)
        return is_current

    # The next two methods are for saving pages to a store. They pin nothing, so a slow store cannot keep pages from a
    # sequence.

    def lookup(self, key: bytes) -> PageVersion | None:
        """Returns the page that has this key, if any. Any thread may call it.

        A caller that gets the same answer before and after it reads the page has read that key's content.
        """
        page = self._page_of.get(key)
        return None if page is None else PageVersion(page, self._generations[page])

    def next_keys_to_evict(self, share: float) -> list[bytes]:
        """Returns the keys that would be evicted first, if that share of the pool were needed."""
        count = max(0, int(share * self.num_pages) - len(self._blank))
        return [self._key_of[page] for page in itertools.islice(self._evictable, count)]

    def _num_transferable(self, count: int) -> int:
        """Returns how many of `count` pages a transfer may take. Running sequences keep half of the free ones."""
        return min(count, self.num_free_pages // 2)

    def _retain(self, session: str, pages: Sequence[int]) -> None:
        """Keeps the indexed pages among `pages` for `session`, and releases the sessions that are too old or too many.

        An empty `session` means that the request has none. All sessions together may retain half of the pool.
        """
        if session:
            self.release_session(session)
            pages = [page for page in pages if page in self._key_of][: self.num_pages // 2]
            self._sessions[session] = time.monotonic(), pages
            self._session_counts.update((page, self._session_counts.get(page, 0) + 1) for page in pages)
        while self._sessions:
            oldest, (last_used, _) = next(iter(self._sessions.items()))
            if len(self._session_counts) <= self.num_pages // 2 and time.monotonic() - last_used < SESSION_TTL_SECONDS:
                break
            self.release_session(oldest)

    def release_session(self, session: str) -> None:
        """Stops retaining a session's pages. They stay cached like any others."""
        if session not in self._sessions:
            return
        _, pages = self._sessions.pop(session)
        for page in reversed(pages):
            num_other_sessions = self._session_counts.pop(page) - 1
            if num_other_sessions:
                self._session_counts[page] = num_other_sessions
            elif page in self._retained:
                self._retained.remove(page)
                self._evictable[page] = None

    def _begin_transfer(self, pages: list[int]) -> None:
        self._in_transfer.update(pages)
        self.mark_externally_written(pages)

    def _allocate(self) -> int:
        """Returns a page with one reference: a blank one if there is any, or else an evicted one."""
        if self._blank:
            page = self._blank.pop()
        else:
            while not self._evictable:
                self.release_session(next(iter(self._sessions)))
            page, _ = self._evictable.popitem(last=False)
            key = self._key_of.pop(page)
            del self._page_of[key]
            self._kv_events.append((key, False))
        self._ref_counts[page] = 1
        self._generations[page] += 1
        return page

    def _index(self, key: bytes, page: int) -> None:
        self._page_of[key] = page
        self._key_of[page] = key
        self._kv_events.append((key, True))

    def _hold(self, page: int) -> None:
        """Adds a reference to a page."""
        self._ref_counts[page] += 1
        self._evictable.pop(page, None)
        self._retained.discard(page)

    def _drop(self, page: int) -> None:
        """Drops a reference to a page."""
        self._ref_counts[page] -= 1
        if self._ref_counts[page] == 0:
            if page in self._session_counts:
                self._retained.add(page)
            elif page in self._key_of:
                self._evictable[page] = None
            else:
                self._blank.append(page)
