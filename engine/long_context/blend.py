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

from shoal.engine.cache.keys import blend_key, root_key
from shoal.engine.request import Request
from shoal.engine.sequence import ExternalMatch, Sequence
from shoal.kernels.batch import BlendSources


def blend_range(request: Request, page_size: int) -> range:
    """The positions that may be reused. They end with a page, so one who has its pages need not blend again."""
    spans = request.documents
    return range(spans[0][0], spans[-1][1] // page_size * page_size) if spans else range(0)


class DocumentSequence(Sequence):
    """A document's whole pages, behind a token that takes the attention which a sequence's first one gets."""

    def __init__(self, whole: Sequence, span: range, lead: int, page_size: int) -> None:
        self.prompt_positions = span[
            : max(0, (1 + len(span)) // page_size * page_size - 1)
        ]  # of the prompt's positions
        own, tokens = (
            whole.request,
            [lead, *whole.request.prompt[self.prompt_positions.start : self.prompt_positions.stop]],
        )
        super().__init__(Request(own.id, tokens, cache_salt=own.cache_salt, adapter=own.adapter), len(tokens) + 1)
        self.lora_slot = whole.lora_slot
        self.external_match: ExternalMatch | None = whole.external_match and replace(whole.external_match, num_pages=0)

    @property
    def first_logits_position(self) -> int:
        return self.num_tokens

    @property
    def num_tokens_to_look_up(self) -> int:
        return self.num_tokens


class BlendState:
    """A sequence's, from when it gets its room until it has passed its documents."""

    def __init__(self, seq: Sequence, lead: int, page_size: int) -> None:
        request, spans = seq.request, [range(*span) for span in seq.request.documents]
        # Those with the same one have the same pages.
        self.key = root_key(b"", request), blend_key(request)
        self.start, self.stop = spans[0].start, blend_range(request, page_size).stop
        self.documents = [
            part
            for span in spans
            if span.start < self.stop and (part := DocumentSequence(seq, span, lead, page_size)).prompt_positions
        ]
        self.num_probed_tokens: int | None = None  # the position up to which it has been, once that has begun
        self._share, self._page_size = seq.request.recompute_ratio, page_size
        self._moved = np.full(self.stop, -1, np.float32)  # how far each document row's key has
        self._rows: list[int] | None = None  # the positions before `stop` that are to run

    @property
    def is_probing(self) -> bool:
        return self.num_probed_tokens is not None and self._rows is None

    @property
    def has_tokens_to_probe(self) -> bool:
        """It has rows left to probe."""
        return self.num_probed_tokens is not None and self.num_probed_tokens < self.stop

    @property
    def has_selected_tokens(self) -> bool:
        return self._rows is not None

    def prepare_inputs(self, computed: int) -> bool:
        """Whether the sequence or a part can run. If not, it is `probing` from now on."""
        if self.num_probed_tokens is None and not self.next_document():
            self.num_probed_tokens = min(computed, self.start)
        return not self.is_probing

    def next_document(self) -> DocumentSequence | None:
        return next((part for part in self.documents if part.num_computed_tokens < part.num_tokens), None)

    def chunk_end(self, start: int, rows: int) -> int:
        """Where that many rows end."""
        if self._rows is None:
            return start + 1
        last = bisect.bisect_left(self._rows, start) + rows
        return self._rows[last] if last < len(self._rows) else self.stop + last - len(self._rows)

    def positions_between(self, start: int, stop: int) -> list[int]:
        assert self._rows is not None
        first, last = (bisect.bisect_left(self._rows, end) for end in (start, stop))
        return [*self._rows[first:last], *range(self.stop, stop)]

    def kv_sources(self, positions: range) -> BlendSources:
        size, sources = (
            self._page_size,
            BlendSources(array("i", [-1]) * len(positions), array("i", [0]) * len(positions)),
        )
        for part in self.documents:
            for position in range(
                max(positions.start, part.prompt_positions.start), min(positions.stop, part.prompt_positions.stop)
            ):
                row, own = position - positions.start, 1 + position - part.prompt_positions.start
                sources.slots[row], sources.positions[row] = part.pages[own // size] * size + own % size, own
        return sources

    def record_deviations(self, positions: range, sources: BlendSources, moved: Iterable[float]) -> None:
        """From the steps that probe it, in turn. Among equals, the earlier row runs."""
        self._moved[positions.start : positions.stop] = np.where(np.asarray(sources.slots) < 0, -1, list(moved))
        if positions.stop == self.stop:
            reused = np.flatnonzero(self._moved >= 0)
            ranked = reused[np.argsort(-self._moved[reused], kind="stable")]
            self._rows = np.delete(np.arange(self.stop), ranked[round(self._share * len(ranked)) :]).tolist()


class BlendManager:
    """A cache's: it gives each sequence with documents its `Blend`, and takes that away again."""

    def __init__(
        self, lead: int, page_size: int, share: Callable[[Sequence], None], release: Callable[[Sequence], None]
    ) -> None:
        """The last two are the cache's methods."""
        self.resident: set[Sequence] = set()  # that have their room
        self._lead, self._page_size, self._share, self._release = lead, page_size, share, release

    def update(self, seq: Sequence) -> None:
        """Whenever it may have moved on."""
        if not seq.request.documents:
            return None
        if not (own := blend_range(seq.request, self._page_size)) or seq.num_computed_tokens >= own.stop:
            return self.free(seq)
        seq.blend = seq.blend or BlendState(seq, self._lead, self._page_size)
        for part in seq.document_sequences:
            self._share(part)
        return self._release_parts(seq) if seq.blend.has_selected_tokens else None

    def must_wait(self, seq: Sequence) -> bool:
        """Of those with the same documents in the same prompt, the first blends for all."""
        if not seq.blend:
            return False
        self.resident.add(seq)
        return any(
            own.priority_key < seq.priority_key and own.blend and own.blend.key == seq.blend.key
            for own in self.resident
        )

    def free(self, seq: Sequence) -> None:
        if seq.blend:
            self._release_parts(seq)
            self.resident.discard(seq)
            seq.blend = None

    def _release_parts(self, seq: Sequence) -> None:
        while seq.blend and seq.blend.documents:
            self._release(part := seq.blend.documents.pop())
            seq.num_executed_tokens += part.num_executed_tokens
