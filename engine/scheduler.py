"""One rule, no phases: in rank order, each ready sequence gets as many rows as it lacks and the budget has.

The budget is of work. A prompt's row counts as one up to the model's horizon, and beyond that in proportion to its
position, so a step at the end of a long context takes no longer than one at the horizon.
"""

import bisect
import itertools
import math
import sys
from collections.abc import Callable
from operator import attrgetter

from shoal.engine.cache.loads import KVLoadTracker
from shoal.engine.cache.manager import KVCacheManager, KVSnapshot
from shoal.engine.sequence import Sequence
from shoal.engine.step import Chunk, Step, build_step
from shoal.engine.step_cost import MIN_CHUNK_TOKENS

STARVATION_STEPS = 256  # steps after which the oldest sequences go first, whatever their priority

AddDraftTokens = Callable[
    [list[Chunk], int], list[Chunk]
]  # may spend the rows that a step has left, each with its logits

_rank = attrgetter("priority_key")


class Scheduler:
    def __init__(
        self,
        cache: KVCacheManager,
        max_seqs: int,
        max_rows: int,
        stages: int = 1,
        supply: KVLoadTracker | None = None,
        lengthen: AddDraftTokens = lambda chunks, room: chunks,
        horizon: int = sys.maxsize,
    ) -> None:
        self.cache, self._supply = cache, supply or KVLoadTracker(cache, lambda call: call())
        self._lengthen = lengthen
        self._horizon = horizon
        self.sequences: dict[str, Sequence] = {}  # in order of arrival
        self.resident: set[Sequence] = set()  # those that hold pages
        self.num_preemptions = 0
        self._max_seqs, self._max_rows, self._stages = max_seqs, max_rows, stages
        self._ranked: list[Sequence] = []
        self._arrivals = itertools.count()
        self._steps = 0

    def add(self, seq: Sequence, brought: KVSnapshot | None = None) -> None:
        if brought and self.cache.restore_snapshot(brought, seq):
            self.resident.add(seq)
        seq.priority_key, seq.arrival_step = (seq.request.priority, next(self._arrivals)), self._steps
        self.sequences[seq.request.id] = seq
        bisect.insort(self._ranked, seq, key=_rank)

    def remove(self, seq: Sequence) -> None:
        del self.sequences[seq.request.id]
        del self._ranked[bisect.bisect_left(self._ranked, seq.priority_key, key=_rank)]
        self.cache.retain_for_session(seq)
        self._evict(seq)

    def invalidate_kv_cache(self, model_hash: bytes, keep: bool) -> None:
        """For when the weights have changed. Resident sequences `keep` their KV, or compute it again."""
        for seq in self.sequences.values():
            seq.page_keys = []
            seq.release_inputs()
            if keep and seq in self.resident and seq.is_kv_self_contained:
                self.cache.freeze(seq)
            else:
                self._evict(seq)
                seq.reset_prompt_logprobs()
        self.cache.flush(model_hash)

    def schedule(self) -> Step | None:
        self._steps += 1
        chunks: list[Chunk] = []
        rows = self._max_rows
        logits = self._max_seqs  # each chunk costs one row of logits, or as many as it needs
        places = math.ceil(len(self.resident) / self._stages)  # for residents: a pipeline needs a step for each stage
        victims = set(self.resident)  # only a sequence further down the order gives up its pages
        full = False  # a sequence found no room, so none behind it is admitted
        cache = self.cache
        horizon = self._horizon
        for seq in self._in_order():
            if full and not victims:
                break
            ready = seq.is_ready
            if not ready and seq.is_blocked:  # it stays a victim, since it may be waiting for those behind it to end
                continue
            victims.discard(seq)
            resident = seq in self.resident
            if not ready or (not places if resident else full or self._supply.join_pending_load(seq)):
                continue
            cache.match_prefix(seq)
            pace = seq.request.max_chunk_tokens
            own = seq.next_to_run()
            stop = own.chunk_end(min(rows, pace) if pace and not seq.needs_single_chunk else rows, logits)
            weight = 1.0  # of each of its rows
            if stop > horizon and stop - own.num_computed_tokens > 1 and not seq.needs_single_chunk:
                weight = stop / horizon
                stop = min(stop, own.chunk_end(max(MIN_CHUNK_TOKENS, math.ceil(rows / weight)), logits))
            grows = not resident or cache.may_need_pages(seq, stop)
            if (seq.needs_single_chunk and seq.num_tokens > rows) or (
                grows and not self._make_room(seq, stop, victims)
            ):
                full = True
                continue
            if (not resident and self._supply.start_loads(seq)) or cache.must_wait(seq) or not seq.prepare_inputs(stop):
                continue
            chunk = self._take(own, stop)
            chunks.append(chunk)
            places -= resident
            rows -= len(chunk.positions) if weight == 1.0 else min(rows, math.ceil(weight * len(chunk.positions)))
            logits -= _logits_cost(chunk, stop)
            if rows == 0 or logits == 0:
                break
        longer = self._lengthen(chunks, min(rows, logits))
        step = build_step(longer, cache.page_size) if chunks else None
        cache.finish_scheduling([chunk.seq for chunk in chunks])
        return step

    def _in_order(self) -> list[Sequence]:
        """By priority, then arrival. So that none starves, an eighth of the places go by age alone."""
        oldest = itertools.islice(self.sequences.values(), max(1, self._max_seqs // 8))
        overdue = dict.fromkeys(seq for seq in oldest if self._steps - seq.arrival_step > STARVATION_STEPS)
        return [*overdue, *itertools.filterfalse(overdue.__contains__, self._ranked)]

    def _make_room(self, seq: Sequence, stop: int, victims: set[Sequence]) -> bool:
        admitting = seq not in self.resident
        # A newcomer leaves a page for each sequence ahead, or would soon be preempted itself.
        spare = admitting * (len(self.resident) - len(victims))
        while not self.cache.can_allocate(seq, stop, spare):
            if not self.cache.can_allocate(seq, stop, spare, without=victims):
                if admitting:
                    self.cache.free(seq)
                return False
            victims.remove(victim := max(victims, key=_rank))
            self._evict(victim)
            self.num_preemptions += 1
        self.cache.allocate(seq)
        self.resident.add(seq)
        return True

    def _take(self, seq: Sequence, stop: int) -> Chunk:
        positions = seq.positions_until(stop)
        stored = seq.num_shared_pages * self.cache.page_size
        scored = seq.take_prompt_logprob_positions(stop)
        samples = stop == seq.num_tokens > seq.first_logits_position
        return Chunk(seq, positions, stored, scored, samples, self.cache.advance(seq, stop))

    def _evict(self, seq: Sequence) -> None:
        self.cache.free(seq)
        self.resident.discard(seq)
        seq.release_inputs()


def _logits_cost(chunk: Chunk, stop: int) -> int:
    """Returns the rows of logits that a chunk takes from its step's budget. A listed row costs as much as one."""
    needed = len(chunk.prompt_logprob_positions) + chunk.samples_token or 1
    if stop <= chunk.seq.sparse_start:
        return needed
    return max(needed, stop - max(chunk.positions[0], chunk.seq.sparse_start))
