"""Drafts with a draft model or a draft head, which samples with the request's own settings, noise and grammar.

The drafter lives whole on each engine's leader rank. It runs only when it is asked for a token, and then catches up
with the sequence. Its KV uses the target's page numbers, so it takes no part in scheduling, and a prefix that it has
seen is shared as the target's is. A head also keeps one hidden state for each token.
"""

import bisect
import math
from array import array
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shoal.engine.sampling import sampler
from shoal.engine.sampling.processors import SamplingBatch
from shoal.engine.sequence import Sequence
from shoal.engine.speculation.draft_runner import DraftRunner
from shoal.engine.speculation.drafter import DraftToken
from shoal.engine.worker.warmup import Warmup
from shoal.kernels.batch import Capacity, empty_batch
from shoal.models.layers.caches import LayerCaches
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.speculation.networks import DraftForward, DraftNetwork

_CALL_OVERHEAD = 0.05  # the cost of a call beside reading its weights, as a share of the target's step
# The draft model's logprobs that separate the levels of confidence.
_CONFIDENCE_THRESHOLDS = [math.log(probability) for probability in (0.3, 0.6, 0.9)]


@dataclass(eq=False)
class _DraftProgress:
    """How far the draft model has computed one sequence."""

    pages: "array[int]"  # the sequence's page table itself, which is replaced when the sequence is preempted
    num_shared_pages: int = 0  # leading shared pages that are known to hold the draft model's KV
    num_computed_tokens: int = 0  # leading tokens whose KV is right
    draft_tokens: list[int] = field(default_factory=list)  # tokens computed after those, which may be rejected


class LearnedDrafter(DraftRunner):
    """A `Drafter` that runs a neural network."""

    def __init__(self, draft_model: DraftNetwork, capacity: Capacity, eager: bool, num_target_params: int) -> None:
        """`num_target_params` is the number of the target's weights that one token meets on a rank."""
        self.draft_model = draft_model
        self._capacity = capacity
        self._eager = eager
        self.relative_cost = draft_model.draft_config.shard.num_active_params / num_target_params + _CALL_OVERHEAD
        self._nothing_in_flight = torch.zeros(1, dtype=torch.int32, device=draft_model.backend.device)
        self._forward: DraftForward | None = None
        self.reset()

    def allocate(self, pages: int) -> None:
        self.draft_model.allocate(pages)

    def kv_tensors(self) -> list[Tensor]:
        return self.draft_model.paged_tensors()

    def after_target_forward(self, slots: Tensor) -> None:
        self.draft_model.record_hidden_states(slots)

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], object]:
        return self.draft_model.prepare_reload(checkpoint, changed)

    def warm_up(self, warmup: Warmup) -> None:
        for seqs in warmup.draft_batches():
            self.propose(seqs)
            self.reset()

    def capture_graphs(self, target_caches: LayerCaches) -> None:
        self._forward = self.draft_model.capture(self._capacity, self._eager, target_caches)

    def release_graphs(self) -> None:
        self._forward = None
        self.reset()

    def reset(self) -> None:
        self._progress: WeakKeyDictionary[Sequence, _DraftProgress] = WeakKeyDictionary()
        # What was last written to each page: all the content that a key stands for, or a part of one sequence.
        self._page_contents: dict[int, bytes | _DraftProgress] = {}

    def propose(self, seqs: list[Sequence]) -> list[DraftToken | None]:
        """Runs at most one step's tokens, so a long prompt gets its first draft token only after several calls."""
        missing = [(seq, self._missing_positions(seq)) for seq in seqs]
        spans = {}
        budget = self._capacity.rows
        for seq, positions in sorted(missing, key=lambda pair: len(pair[1])):
            if span := positions[:budget]:
                spans[seq] = span
                budget -= len(span)
        caught_up, logits = self._run(spans)
        draft_tokens = self._sample(caught_up, logits) if caught_up else {}
        return [draft_tokens.get(seq) for seq in seqs]

    def invalidate_pages(self, pages: set[int]) -> None:
        self.draft_model.clear_pages(sorted(pages))

    def _missing_positions(self, seq: Sequence) -> range:
        """Updates the sequence's progress, and returns the positions left to compute. The last always runs."""
        last = seq.num_tokens - 1 - self.draft_model.token_shift
        if seq.draft.parent:
            return range(last, last + 1)
        progress = self._progress.get(seq)
        if not progress or progress.pages is not seq.kv.pages:
            progress = self._progress[seq] = _DraftProgress(seq.kv.pages)
        # The KV of accepted draft tokens is right. But not a head's, which it computed from its own hidden states.
        if not self.draft_model.token_shift:
            for token in progress.draft_tokens:
                if progress.num_computed_tokens >= last or token != seq.tokens[progress.num_computed_tokens]:
                    break
                progress.num_computed_tokens += 1
        progress.draft_tokens.clear()
        self._match_shared_pages(seq, progress)
        return range(min(progress.num_computed_tokens, last), last + 1)

    def _match_shared_pages(self, seq: Sequence, progress: _DraftProgress) -> None:
        """Advances `progress` over the sequence's shared pages that hold the draft model's KV already."""
        size = self.draft_model.backend.page_size
        while progress.num_shared_pages < min(seq.kv.num_shared_pages, len(seq.kv.page_keys)):
            page = seq.kv.pages[progress.num_shared_pages]
            key = seq.kv.page_keys[progress.num_shared_pages]
            start = progress.num_shared_pages * size
            if self._page_contents.get(page) is progress and progress.num_computed_tokens >= start + size:
                self._page_contents[page] = key
            if self._page_contents.get(page) != key:
                if self._page_contents.get(page) is not progress:  # the cache has swapped in another page
                    progress.num_computed_tokens = min(progress.num_computed_tokens, start)
                break
            progress.num_shared_pages += 1
            progress.num_computed_tokens = max(progress.num_computed_tokens, start + size)

    def _run(self, spans: dict[Sequence, range]) -> tuple[list[Sequence], Tensor]:
        """Runs the draft model on those positions. Returns the sequences that have caught up, and their logits."""
        batch = empty_batch()
        shift = self.draft_model.token_shift
        size = self.draft_model.backend.page_size
        caught_up = []
        next_slots = []
        hybrid_pages = array("i")
        max_token_id = self.draft_model.draft_config.spec.vocab_size - 1
        for seq, positions in spans.items():
            slots = [seq.kv.pages[p // size] * size + p % size for p in range(positions.start, positions.stop + shift)]
            batch.tokens.extend(
                min(token, max_token_id) for token in seq.tokens[positions.start + shift : positions.stop + shift]
            )
            attended = self._attention_positions(seq, positions)
            num_pages = attended[-1] // size + 1
            batch.positions.extend(attended)
            batch.slots.extend(slots[: len(positions)])
            batch.pages.extend(seq.kv.pages[:num_pages])
            hybrid_pages.extend(self._hybrid_page_table(seq, num_pages))
            batch.query_starts.append(len(batch.tokens))
            batch.page_starts.append(len(batch.pages))
            if positions.stop + shift == seq.num_tokens:
                batch.outputs.append(len(batch.tokens) - 1)
                caught_up.append(seq)
                # A shared page has the target's own hidden state already, and the target will not store it again.
                is_shared = (seq.num_tokens - 1) // size < seq.kv.num_shared_pages
                next_slots.append(-1 if is_shared else slots[-1])
            self._record_progress(seq, positions)
        batch.adapters = array("i", [-1]) * len(batch.tokens)
        batch.segments = array("i", [0]) * len(batch.tokens)
        batch.annex_slots = array("i", [-1]) * len(batch.tokens)
        batch.output_adapters = batch.adapters[: len(batch.outputs)]
        batch.real = array("i", [len(batch.tokens), len(batch.outputs)])
        batch.annex_starts = array("i", (len(batch.pages) + start for start in batch.page_starts))
        batch.pages += hybrid_pages
        assert self._forward
        return caught_up, self._forward(batch, next_slots)

    def _attention_positions(self, seq: Sequence, positions: range) -> range:
        """Returns the position of the last key that the token at each of those positions attends to."""
        return positions

    def _hybrid_page_table(self, seq: Sequence, num_pages: int) -> "array[int]":
        """Returns a table for the hybrid cache. It is not read, but a device plans for the target's layers too."""
        return seq.kv.pages[:num_pages]

    def _record_progress(self, seq: Sequence, positions: range) -> None:
        """Records that those positions are being computed, and what their pages will then hold."""
        progress = self._progress[seq.draft.parent or seq]
        size = self.draft_model.backend.page_size
        if seq.draft.parent:
            progress.draft_tokens.append(seq.tokens[-1])
        else:
            progress.num_computed_tokens = positions.stop
        for index in range(max(progress.num_shared_pages, positions.start // size), positions[-1] // size + 1):
            is_complete = index < min(
                seq.kv.num_shared_pages, len(seq.kv.page_keys), progress.num_computed_tokens // size
            )
            self._page_contents[seq.kv.pages[index]] = seq.kv.page_keys[index] if is_complete else progress

    def _sample(self, seqs: list[Sequence], logits: Tensor) -> dict[Sequence, DraftToken]:
        backend = self.draft_model.backend
        tokens, _ = sampler.sample_tokens(logits, SamplingBatch(seqs, backend, self._nothing_in_flight))
        logprobs, _ = backend.compute_logprobs(logits, tokens.clamp(min=0), 0)
        fetch_tokens = backend.download(tokens)
        fetch_logprobs = backend.download(logprobs)
        return {
            seq: DraftToken(token, bisect.bisect(_CONFIDENCE_THRESHOLDS, logprob))
            for seq, token, (logprob,) in zip(seqs, fetch_tokens(), fetch_logprobs(), strict=True)
            if token >= 0
        }
