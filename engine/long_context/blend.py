"""Blend reuses the cached KV of a prompt's documents wherever they stand in it, and recomputes only some tokens.

1. Each document is a `DocumentSequence`, which is an ordinary cache hit or is computed now. So the result does not
   depend on what was cached.
2. `BlendScheduler`'s probe steps take the prompt through two layers, and copy the documents' KV in for the rest.
3. The tokens whose keys deviate the most from the cached ones run as usual, with those that belong to no document.
"""

import bisect
from array import array
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from shoal.engine.cache.allocator import KVEvents
from shoal.engine.cache.hybrid import HybridCache
from shoal.engine.cache.keys import blend_key, root_key
from shoal.engine.cache.manager import KVCacheManager
from shoal.engine.cache.pool import CachePool, HybridSlots
from shoal.engine.request import Request
from shoal.engine.sequence import Sequence
from shoal.kernels.batch import BlendSources


def blend_range(request: Request, page_size: int) -> range:
    """Returns the prompt's positions whose KV may be reused.

    The range ends at the end of a page, so a sequence that finds those pages cached need not blend again.
    """
    spans = request.documents
    return range(spans[0][0], spans[-1][1] // page_size * page_size) if spans else range(0)


class DocumentSequence(Sequence):
    """One document's whole pages, behind a start token that absorbs the attention which a first token attracts."""

    def __init__(self, parent: Sequence, span: range, start_token_id: int, page_size: int) -> None:
        num_tokens = (1 + len(span)) // page_size * page_size
        self.prompt_positions = span[: max(0, num_tokens - 1)]  # where its tokens stand in the parent's prompt
        request = parent.request
        tokens = [start_token_id, *request.prompt[self.prompt_positions.start : self.prompt_positions.stop]]
        document_request = Request(request.id, tokens, cache_salt=request.cache_salt, adapter=request.adapter)
        super().__init__(document_request, len(tokens) + 1)
        self.inputs.lora_slot = parent.inputs.lora_slot
        if parent.load.remote_prefix:
            self.load.remote_prefix = replace(parent.load.remote_prefix, num_pages=0)

    @property
    def first_logits_position(self) -> int:
        """A position past the end, since a document needs no logits."""
        return self.num_tokens

    @property
    def num_tokens_to_look_up(self) -> int:
        """The number of all its tokens, since nothing has asked a KV store for the document by itself."""
        return self.num_tokens


class BlendState:
    """The `PrefillPlan` of a sequence with documents, from its admission until it is past them."""

    def __init__(
        self, seq: Sequence, start_token_id: int, page_size: int, active: "dict[Sequence, BlendState]"
    ) -> None:
        """`active` is the cache's record of the blends that have pages, to which this one adds itself."""
        request = seq.request
        spans = [range(*span) for span in request.documents]
        self.key = (root_key(b"", request), blend_key(request))  # blends with equal keys make the same pages
        self.start = spans[0].start
        self.stop = blend_range(request, page_size).stop
        documents = [DocumentSequence(seq, span, start_token_id, page_size) for span in spans if span.start < self.stop]
        self.helpers = [document for document in documents if document.prompt_positions]
        self.num_probed_tokens: int | None = None  # None until probing begins
        self._active = active
        self._recompute_ratio = request.recompute_ratio
        self._page_size = page_size
        self._deviations = np.full(self.stop, -1, np.float32)  # of each token's key; -1 outside the documents
        self._selected: list[int] | None = None  # the positions before `stop` that are to be computed

    @property
    def is_probing(self) -> bool:
        """Returns whether probing has begun, and its last result has yet to arrive."""
        return self.num_probed_tokens is not None and self._selected is None

    @property
    def is_waiting(self) -> bool:
        return self.is_probing or any(document.load.is_pending for document in self.helpers)

    @property
    def has_tokens_to_probe(self) -> bool:
        return self.num_probed_tokens is not None and self.num_probed_tokens < self.stop

    @property
    def has_selected_tokens(self) -> bool:
        return self._selected is not None

    def next_helper(self) -> DocumentSequence | None:
        """Returns the first document that is not fully computed."""
        return next((doc for doc in self.helpers if doc.num_computed_tokens < doc.num_tokens), None)

    def try_prepare_inputs(self, seq: Sequence) -> bool:
        """Begins probing once all documents are computed, and returns whether the sequence or a document can run.

        Of the sequences with the same documents in the same prompt, the first blends for all and the others wait.
        """
        self._active[seq] = self
        if any(
            other.priority_key < seq.priority_key and blend.key == self.key for other, blend in self._active.items()
        ):
            return False
        if self.num_probed_tokens is None and not self.next_helper():
            self.num_probed_tokens = min(seq.num_computed_tokens, self.start)
        return not self.is_probing

    def position_after(self, start: int, num_tokens: int) -> int:
        if self._selected is None:
            return start + 1
        index = bisect.bisect_left(self._selected, start) + num_tokens
        return self._selected[index] if index < len(self._selected) else self.stop + index - len(self._selected)

    def positions_between(self, start: int, stop: int) -> list[int]:
        assert self._selected is not None
        first = bisect.bisect_left(self._selected, start)
        last = bisect.bisect_left(self._selected, stop)
        return [*self._selected[first:last], *range(self.stop, stop)]

    def kv_sources(self, positions: range) -> BlendSources:
        """Returns, for each position, the slot of its cached KV (-1 for none) and its position in its document."""
        size = self._page_size
        sources = BlendSources(array("i", [-1]) * len(positions), array("i", [0]) * len(positions))
        for document in self.helpers:
            span = document.prompt_positions
            for position in range(max(positions.start, span.start), min(positions.stop, span.stop)):
                row = position - positions.start
                source_position = 1 + position - span.start
                sources.slots[row] = document.kv.pages[source_position // size] * size + source_position % size
                sources.positions[row] = source_position
        return sources

    def record_deviations(self, positions: range, sources: BlendSources, deviations: Iterable[float]) -> None:
        """Records one probe step's result, and after the last step selects the tokens to recompute.

        Results must come in order. Among tokens that deviate equally, the earlier one is selected.
        """
        is_outside_documents = np.asarray(sources.slots) < 0
        self._deviations[positions.start : positions.stop] = np.where(is_outside_documents, -1, list(deviations))
        if positions.stop == self.stop:
            cached = np.flatnonzero(self._deviations >= 0)
            ranked = cached[np.argsort(-self._deviations[cached], kind="stable")]
            num_recomputed = round(self._recompute_ratio * len(ranked))
            self._selected = np.delete(np.arange(self.stop), ranked[num_recomputed:]).tolist()


class BlendCacheManager(KVCacheManager):
    """The cache manager under `--blend`. It gives each sequence with documents a `BlendState` while it needs one."""

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        model_hash: bytes,
        kv_events: KVEvents | None,
        hybrid: HybridCache | None,
        query_slots: CachePool | None,
        start_token_id: int,
    ) -> None:
        super().__init__(num_pages, page_size, model_hash, kv_events, hybrid, query_slots)
        self.active_blends: dict[Sequence, BlendState] = {}  # those that have their pages
        self._start_token_id = start_token_id

    def match_prefix(self, seq: Sequence) -> None:
        super().match_prefix(seq)
        if seq.request.documents:
            self._update_blend(seq)

    def advance(self, seq: Sequence, stop: int) -> HybridSlots | None:
        slots = super().advance(seq, stop)
        if seq.request.documents:
            self._update_blend(seq)
        return slots

    def free(self, seq: Sequence) -> None:
        self._end_blend(seq)
        super().free(seq)

    def _update_blend(self, seq: Sequence) -> None:
        """Begins, continues or ends the sequence's blend, according to how far the sequence has come."""
        reusable = blend_range(seq.request, self.page_size)
        if not reusable or seq.num_computed_tokens >= reusable.stop:
            self._end_blend(seq)
            return
        blend = seq.prefill_plan
        if not isinstance(blend, BlendState):
            blend = seq.prefill_plan = BlendState(seq, self._start_token_id, self.page_size, self.active_blends)
        for document in blend.helpers:
            self.match_prefix(document)
        if blend.has_selected_tokens:
            self._free_documents(seq, blend)

    def _end_blend(self, seq: Sequence) -> None:
        if isinstance(seq.prefill_plan, BlendState):
            self._free_documents(seq, seq.prefill_plan)
            self.active_blends.pop(seq, None)
            seq.prefill_plan = None

    def _free_documents(self, seq: Sequence, blend: BlendState) -> None:
        while blend.helpers:
            document = blend.helpers.pop()
            self.free(document)
            seq.num_executed_tokens += document.num_executed_tokens
