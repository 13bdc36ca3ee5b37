"""Pages that come from outside the engine, for a sequence that has just been given room. Others bring them.

They are written into the sequence's own pages while other sequences step, and are then put in the index. To the
sequence they are an ordinary cache hit, so whatever did not come is computed.
"""

from collections.abc import Callable
from dataclasses import dataclass

from shoal.engine.cache import PageCache
from shoal.engine.sequence import Claim, Sequence

_TELLING_ROWS = 64  # in a step whose time says what a prompt's row takes


@dataclass(frozen=True, eq=False)
class Load:
    claim: Claim
    keys: list[bytes]  # from the sequence's start
    pages: list[int]  # for the last of those. There may be none, if it lacks only the annex
    resumes: bool  # the sequence was preempted or is a part, so nobody has looked for these pages
    waiting: list[Sequence]  # the one whose pages they are, and those that will share them

    @property
    def first(self) -> int:
        return len(self.keys) - len(self.pages)


class Supply:
    def __init__(self, cache: PageCache, when_safe: Callable[[Callable[[], None]], None]) -> None:
        """`when_safe` is as `Engine.after_launched`."""
        self.bring: Callable[[Load], None] = lambda load: self.finish(load, 0)  # it must lead to `finish`
        self.under_way: list[Load] = []
        self.page_seconds: float | None = None  # that computing one takes; any thread may read it
        self._cache, self._when_safe = cache, when_safe

    def defers(self, seq: Sequence) -> bool:
        """For one that has no room yet: whether it is to wait for another's load, and take none meanwhile."""
        for load in self.under_way:
            first = min(load.first, len(load.keys) - 1)
            if first < self._cache.spared(seq).stop and self._cache.key(seq, first) == load.keys[first]:
                seq.loading = True
                load.waiting.append(seq)
                return True
        return False

    def intercepts(self, seq: Sequence) -> bool:
        """For one that has just been given room: whether it is to wait for that to be filled."""
        loads = [self._load(own) for own in (seq, *seq.parts)]
        return any(loads)

    def note_step(self, rows: int, seconds: float) -> None:
        if rows >= _TELLING_ROWS:
            fresh = seconds / rows * self._cache.page_size
            self.page_seconds = 0.75 * (self.page_seconds or fresh) + 0.25 * fresh

    def finish(self, load: Load, count: int) -> None:
        """That many of its pages have been filled, and no rank will write to any of them again."""
        self.under_way.remove(load)
        self._cache.give_back(load.pages, zip(load.keys[load.first :], load.pages[:count], strict=False))
        if count < len(load.pages):
            load.claim.pages = min(load.claim.pages, load.first + count)
        for seq in load.waiting:
            seq.loading = False

    def _load(self, seq: Sequence) -> bool:
        if not (claim := seq.claim):
            return False
        resumes = claim.offloads and seq.unsought > 0
        spared = self._cache.spared(seq)
        count = min(seq.unsought // self._cache.page_size if resumes else claim.pages, spared.stop)
        if count <= spared.start:
            return False
        keys = [self._cache.key(seq, index) for index in range(count)]
        self._cache.lend(pages := list(seq.pages[seq.shared : count]))
        self.under_way.append(load := Load(claim, keys, pages, resumes, [seq]))
        seq.loading = True
        self._when_safe(lambda: self.bring(load))
        return True
