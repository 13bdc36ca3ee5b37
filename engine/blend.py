"""Blend: a prompt's documents take their KV from the cache, wherever they stand, and only some of their rows run.

1. Each document is a `Part`, a sequence of its own that is an ordinary hit or is computed now. So the result does not
   depend on what was cached.
2. The `Blender`'s steps take the prompt through two layers, and copy the documents' KV in for the rest.
3. The rows whose keys moved the most run as any others do, with those that belong to no document.
"""

import bisect
from array import array
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from shoal.engine.keys import blend_key, root_key
from shoal.engine.request import Request
from shoal.engine.sequence import Claim, Sequence
from shoal.kernels.batch import Sources


def blended(request: Request, page_size: int) -> range:
    """The positions that may be reused. They end with a page, so one who has its pages need not blend again."""
    spans = request.documents
    return range(spans[0][0], spans[-1][1] // page_size * page_size) if spans else range(0)


class Part(Sequence):
    """A document's whole pages, behind a token that takes the attention which a sequence's first one gets."""

    def __init__(self, whole: Sequence, span: range, lead: int, page_size: int) -> None:
        self.covers = span[: max(0, (1 + len(span)) // page_size * page_size - 1)]  # of the prompt's positions
        own, tokens = whole.request, [lead, *whole.request.prompt[self.covers.start : self.covers.stop]]
        super().__init__(Request(own.id, tokens, cache_salt=own.cache_salt, adapter=own.adapter), len(tokens) + 1)
        self.adapter_slot = whole.adapter_slot
        self.claim: Claim | None = whole.claim and replace(whole.claim, pages=0)

    @property
    def first_needed(self) -> int:
        return self.length

    @property
    def unsought(self) -> int:
        return self.length


class Blend:
    """A sequence's, from when it gets its room until it has passed its documents."""

    def __init__(self, seq: Sequence, lead: int, page_size: int) -> None:
        request, spans = seq.request, [range(*span) for span in seq.request.documents]
        # Those with the same one have the same pages.
        self.key = root_key(b"", request), blend_key(request)
        self.start, self.stop = spans[0].start, blended(request, page_size).stop
        self.parts = [
            part for span in spans if span.start < self.stop and (part := Part(seq, span, lead, page_size)).covers
        ]
        self.probed: int | None = None  # the position up to which it has been, once that has begun
        self._share, self._page_size = seq.request.recompute, page_size
        self._moved = np.full(self.stop, -1, np.float32)  # how far each document row's key has
        self._rows: list[int] | None = None  # the positions before `stop` that are to run

    @property
    def probing(self) -> bool:
        return self.probed is not None and self._rows is None

    @property
    def due(self) -> bool:
        """It has rows left to probe."""
        return self.probed is not None and self.probed < self.stop

    @property
    def chosen(self) -> bool:
        return self._rows is not None

    def covers(self, computed: int) -> bool:
        """Whether the sequence or a part can run. If not, it is `probing` from now on."""
        if self.probed is None and not self.next_part():
            self.probed = min(computed, self.start)
        return not self.probing

    def next_part(self) -> Part | None:
        return next((part for part in self.parts if part.computed < part.length), None)

    def reach(self, start: int, rows: int) -> int:
        """Where that many rows end."""
        if self._rows is None:
            return start + 1
        last = bisect.bisect_left(self._rows, start) + rows
        return self._rows[last] if last < len(self._rows) else self.stop + last - len(self._rows)

    def between(self, start: int, stop: int) -> list[int]:
        assert self._rows is not None
        first, last = (bisect.bisect_left(self._rows, end) for end in (start, stop))
        return [*self._rows[first:last], *range(self.stop, stop)]

    def sources(self, positions: range) -> Sources:
        size, sources = self._page_size, Sources(array("i", [-1]) * len(positions), array("i", [0]) * len(positions))
        for part in self.parts:
            for position in range(max(positions.start, part.covers.start), min(positions.stop, part.covers.stop)):
                row, own = position - positions.start, 1 + position - part.covers.start
                sources.slots[row], sources.positions[row] = part.pages[own // size] * size + own % size, own
        return sources

    def note(self, positions: range, sources: Sources, moved: Iterable[float]) -> None:
        """From the steps that probe it, in turn. Among equals, the earlier row runs."""
        self._moved[positions.start : positions.stop] = np.where(np.asarray(sources.slots) < 0, -1, list(moved))
        if positions.stop == self.stop:
            reused = np.flatnonzero(self._moved >= 0)
            ranked = reused[np.argsort(-self._moved[reused], kind="stable")]
            self._rows = np.delete(np.arange(self.stop), ranked[round(self._share * len(ranked)) :]).tolist()


class Blends:
    """A cache's: it gives each sequence with documents its `Blend`, and takes that away again."""

    def __init__(
        self, lead: int, page_size: int, share: Callable[[Sequence], None], release: Callable[[Sequence], None]
    ) -> None:
        """The last two are the cache's methods."""
        self.resident: set[Sequence] = set()  # that have their room
        self._lead, self._page_size, self._share, self._release = lead, page_size, share, release

    def tend(self, seq: Sequence) -> None:
        """Whenever it may have moved on."""
        if not seq.request.documents:
            return None
        if not (own := blended(seq.request, self._page_size)) or seq.computed >= own.stop:
            return self.end(seq)
        seq.blend = seq.blend or Blend(seq, self._lead, self._page_size)
        for part in seq.parts:
            self._share(part)
        return self._release_parts(seq) if seq.blend.chosen else None

    def awaits(self, seq: Sequence) -> bool:
        """Of those with the same documents in the same prompt, the first blends for all."""
        if not seq.blend:
            return False
        self.resident.add(seq)
        return any(own.rank < seq.rank and own.blend and own.blend.key == seq.blend.key for own in self.resident)

    def end(self, seq: Sequence) -> None:
        if seq.blend:
            self._release_parts(seq)
            self.resident.discard(seq)
            seq.blend = None

    def _release_parts(self, seq: Sequence) -> None:
        while seq.blend and seq.blend.parts:
            self._release(part := seq.blend.parts.pop())
            seq.rows_run += part.rows_run
