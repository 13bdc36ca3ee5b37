"""Chooses the tokens of each step.

There is one rule, and no prefill or decode phase: in order of priority, each sequence that is ready gets as many of its
uncomputed tokens as the step's budget allows. A sequence that needs pages may preempt the sequences that come after it
in that order. A sequence is *resident* from its admission, when it gets its pages, until it ends or is preempted.

Features reach the scheduler only through `Sequence.wait_reason`, `KVCacheManager`, `StepBudget`, `AdmissionHooks` and
`ExtendChunks`.
"""

import bisect
import itertools
import math
import sys
from collections.abc import Callable

from shoal.engine.cache.manager import KVCacheManager, KVSnapshot
from shoal.engine.sequence import Sequence, WaitReason
from shoal.engine.step import Chunk, Step, build_step
from shoal.engine.step_budget import StepBudget

# A sequence that arrived more than this many steps ago is overdue; see `Scheduler._in_scheduling_order`.
STARVATION_STEPS = 256

# The hook by which speculation adds draft tokens. It takes a step's chunks and the number of tokens that the step has
# to spare, and returns the chunks that are to run.
ExtendChunks = Callable[[list[Chunk], int], list[Chunk]]


class AdmissionHooks:
    """Lets another component fill a sequence's pages in place of computing them. The default does nothing."""

    def try_defer(self, seq: Sequence) -> bool:
        """Makes a sequence that has no pages wait, if its prefix is being filled already. Returns whether it did."""
        return False

    def try_start_filling(self, seq: Sequence) -> bool:
        """Starts to fill the pages of a sequence that was just admitted, if it can. Returns whether it did."""
        return False


class Scheduler:
    """Keeps an engine's sequences, admits and preempts them, and builds each step."""

    def __init__(
        self,
        cache: KVCacheManager,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        num_pipeline_stages: int = 1,
        admission: AdmissionHooks | None = None,
        extend_chunks: ExtendChunks | None = None,
        breakeven_position: int = sys.maxsize,
    ) -> None:
        self.cache = cache
        self.sequences: dict[str, Sequence] = {}  # by request id, in order of arrival
        self.resident: set[Sequence] = set()  # the sequences that hold pages
        self.num_preemptions = 0
        self._max_num_seqs = max_num_seqs
        self._max_num_batched_tokens = max_num_batched_tokens
        self._num_pipeline_stages = num_pipeline_stages
        self._admission = admission or AdmissionHooks()
        self._extend_chunks = extend_chunks
        self._attention_breakeven = breakeven_position
        self._by_priority: list[Sequence] = []
        self._arrival_counter = itertools.count()
        self._num_steps = 0

    @property
    def has_work(self) -> bool:
        """Returns whether stepping can advance some sequence. It cannot if all of them wait for other threads."""
        return any(seq.wait_reason() in (None, WaitReason.STEP) for seq in self.sequences.values())

    def add(self, seq: Sequence, snapshot: KVSnapshot | None = None) -> None:
        """Queues a sequence. With a snapshot of its KV from another engine, it is resident at once."""
        if snapshot and self.cache.restore_snapshot(snapshot, seq):
            self.resident.add(seq)
        seq.priority_key = (seq.request.priority, next(self._arrival_counter))
        seq.arrival_step = self._num_steps
        self.sequences[seq.request.id] = seq
        bisect.insort(self._by_priority, seq, key=_priority_key)

    def remove(self, seq: Sequence) -> None:
        """Removes a sequence that has finished or was aborted, and frees its pages."""
        del self.sequences[seq.request.id]
        del self._by_priority[bisect.bisect_left(self._by_priority, seq.priority_key, key=_priority_key)]
        self.cache.on_finished(seq)
        self._evict(seq)

    def invalidate_kv_cache(self, model_hash: bytes, keep: bool) -> None:
        """Empties the prefix cache after a change of weights. Resident sequences `keep` their KV, or recompute it."""
        for seq in self.sequences.values():
            self.cache.forget_keys(seq)
            seq.release_image_features()
            # A sequence with a `prefill_plan` (Blend) is still assembling its prompt's KV from its documents' pages, so
            # it starts again even with `keep`.
            if keep and seq in self.resident and not seq.prefill_plan:
                self.cache.mark_unshareable(seq)
            else:
                self._evict(seq)
                seq.reset_prompt_logprobs()
        self.cache.flush(model_hash)

    def schedule(self) -> Step | None:
        """Returns the next step, or None if no sequence can run."""
        self._num_steps += 1
        cache = self.cache
        budget = StepBudget(self._max_num_batched_tokens, self._max_num_seqs, self._attention_breakeven)
        # A pipeline needs a step in flight for each stage, so one step takes only its share of the resident sequences.
        resident_quota = math.ceil(len(self.resident) / self._num_pipeline_stages)
        # The resident sequences that the current one may preempt: those that the loop has not reached yet, and those
        # that it found BLOCKED.
        preemptible = set(self.resident)
        may_admit = True  # once a sequence has found no room, no later sequence is admitted
        chunks: list[Chunk] = []
        for seq in self._in_scheduling_order():
            if not may_admit and not preemptible:
                break
            wait_reason = seq.wait_reason()
            if wait_reason:
                # A sequence that waits for its inputs or for a step keeps its pages. A BLOCKED one stays preemptible,
                # since it may be waiting for later sequences to end, and they may need its pages to do so.
                if wait_reason is not WaitReason.BLOCKED:
                    preemptible.discard(seq)
                continue
            preemptible.discard(seq)
            is_new = seq not in self.resident
            if is_new:
                if not may_admit or self._admission.try_defer(seq):
                    continue
            elif not resident_quota:
                continue

            cache.match_prefix(seq)
            runnable = seq.next_to_run()  # `seq` itself, or with Blend a helper sequence that computes one document
            # The chunk ends before position `stop`, and each of its tokens costs `weight` tokens of the budget.
            stop, weight = budget.plan_chunk(runnable, seq.request.max_chunk_tokens)
            if stop is None or not self._make_room(seq, runnable.stop_at_span_end(stop), preemptible):
                if is_new:
                    cache.free(seq)  # gives back the cached pages that `match_prefix` gave it
                may_admit = False
                continue
            if is_new and self._admission.try_start_filling(seq):
                continue
            if cache.must_wait(seq) or not seq.try_prepare_inputs(stop):
                continue

            chunk = self._take_chunk(runnable, stop)
            chunks.append(chunk)
            budget.spend(chunk, stop, weight)
            if not is_new:
                resident_quota -= 1
            if budget.num_tokens == 0 or budget.num_logits == 0:
                break
        return self._finish_step(chunks, budget)

    def _in_scheduling_order(self) -> list[Sequence]:
        """Returns the sequences by priority, then arrival.

        So that no sequence starves, those that arrived more than `STARVATION_STEPS` steps ago go first, oldest first
        and whatever their priority. At most an eighth of `max_num_seqs` sequences go ahead in this way.
        """
        oldest = itertools.islice(self.sequences.values(), max(1, self._max_num_seqs // 8))
        overdue = dict.fromkeys(seq for seq in oldest if self._num_steps - seq.arrival_step > STARVATION_STEPS)
        return [*overdue, *itertools.filterfalse(overdue.__contains__, self._by_priority)]

    def _make_room(self, seq: Sequence, stop: int, preemptible: set[Sequence]) -> bool:
        """Allocates full-attention pages for all the sequence's tokens. Returns whether it could.

        The other pools, such as the hybrid cache, need room only for the tokens before `stop`. If room is short, it
        preempts sequences of `preemptible`, lowest priority first, but only if preempting them all would be enough.
        """
        is_new = seq not in self.resident
        if not (is_new or self.cache.may_need_pages(seq, stop)):
            return True
        # A new sequence must leave one free page for each resident sequence ahead of it. Otherwise it would be
        # preempted as soon as those sequences grow.
        num_spare_pages = len(self.resident) - len(preemptible) if is_new else 0
        while not self.cache.can_allocate(seq, stop, num_spare_pages):
            if not self.cache.can_allocate(seq, stop, num_spare_pages, without=preemptible):
                return False
            victim = max(preemptible, key=_priority_key)
            preemptible.remove(victim)
            self._evict(victim)
            self.num_preemptions += 1
        self.cache.allocate(seq)
        self.resident.add(seq)
        return True

    def _take_chunk(self, seq: Sequence, stop: int) -> Chunk:
        """Advances the sequence to `stop`, and returns the chunk that computes those tokens."""
        positions = seq.positions_until(seq.stop_at_span_end(stop))
        num_shared_tokens = seq.kv.num_shared_pages * self.cache.page_size
        logprob_positions = seq.prompt_logprobs.take_positions(stop)
        samples_token = stop == seq.num_tokens and stop > seq.first_logits_position
        hybrid_slots = self.cache.advance(seq, stop)
        return Chunk(seq, positions, num_shared_tokens, logprob_positions, samples_token, hybrid_slots)

    def _finish_step(self, chunks: list[Chunk], budget: StepBudget) -> Step | None:
        """Offers the rest of the budget to `extend_chunks`, and lays the chunks out as a batch."""
        extended = self._extend_chunks(chunks, budget.num_spare_samples) if self._extend_chunks else chunks
        step = build_step(extended, self.cache.page_size) if chunks else None
        self.cache.finish_scheduling([chunk.seq for chunk in chunks])
        return step

    def _evict(self, seq: Sequence) -> None:
        self.cache.free(seq)
        self.resident.discard(seq)
        seq.release_image_features()


def _priority_key(seq: Sequence) -> tuple[int, int]:
    return seq.priority_key
