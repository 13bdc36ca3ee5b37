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

from shoal.engine.cache import Estate, PageCache
from shoal.engine.effort import FEWEST_ROWS
from shoal.engine.sequence import Sequence
from shoal.engine.step import Chunk, Step, build_step
from shoal.engine.supply import Supply

PATIENCE = 256  # steps after which the oldest sequences go first, whatever their priority

Lengthen = Callable[[list[Chunk], int], list[Chunk]]  # may spend the rows that a step has left, each with its logits

_rank = attrgetter("rank")


class Scheduler:
    def __init__(
        self,
        cache: PageCache,
        max_seqs: int,
        max_rows: int,
        stages: int = 1,
        supply: Supply | None = None,
        lengthen: Lengthen = lambda chunks, room: chunks,
        horizon: int = sys.maxsize,
    ) -> None:
        self.cache, self._supply = cache, supply or Supply(cache, lambda call: call())
        self._lengthen = lengthen
        self._horizon = horizon
        self.sequences: dict[str, Sequence] = {}  # in order of arrival
        self.resident: set[Sequence] = set()  # those that hold pages
        self.preemptions = 0
        self._max_seqs, self._max_rows, self._stages = max_seqs, max_rows, stages
        self._ranked: list[Sequence] = []
        self._arrivals = itertools.count()
        self._steps = 0

    def add(self, seq: Sequence, brought: Estate | None = None) -> None:
        if brought and self.cache.bequeath(brought, seq):
            self.resident.add(seq)
        seq.rank, seq.arrival_step = (seq.request.priority, next(self._arrivals)), self._steps
        self.sequences[seq.request.id] = seq
        bisect.insort(self._ranked, seq, key=_rank)

    def remove(self, seq: Sequence) -> None:
        del self.sequences[seq.request.id]
        del self._ranked[bisect.bisect_left(self._ranked, seq.rank, key=_rank)]
        self.cache.keep(seq)
        self._evict(seq)

    def renew(self, model_hash: bytes, keep: bool) -> None:
        """For when the weights have changed. Resident sequences `keep` their KV, or compute it again."""
        for seq in self.sequences.values():
            seq.keys = []
            seq.drop_inputs()
            if keep and seq in self.resident and seq.kv_is_whole:
                self.cache.seal(seq)
            else:
                self._evict(seq)
                seq.forget_scores()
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
            ready = seq.ready
            if not ready and seq.blocked:  # it stays a victim, since it may be waiting for those behind it to end
                continue
            victims.discard(seq)
            resident = seq in self.resident
            if not ready or (not places if resident else full or self._supply.defers(seq)):
                continue
            cache.share(seq)
            pace = seq.request.pace
            own = seq.next_to_run()
            stop = own.reach(min(rows, pace) if pace and not seq.whole else rows, logits)
            weight = 1.0  # of each of its rows
            if stop > horizon and stop - own.computed > 1 and not seq.whole:
                weight = stop / horizon
                stop = min(stop, own.reach(max(FEWEST_ROWS, math.ceil(rows / weight)), logits))
            grows = not resident or cache.may_grow(seq, stop)
            if (seq.whole and seq.length > rows) or (grows and not self._make_room(seq, stop, victims)):
                full = True
                continue
            if (not resident and self._supply.intercepts(seq)) or cache.awaits(seq) or not seq.has_inputs(stop):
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
        cache.close_step([chunk.seq for chunk in chunks])
        return step

    def _in_order(self) -> list[Sequence]:
        """By priority, then arrival. So that none starves, an eighth of the places go by age alone."""
        oldest = itertools.islice(self.sequences.values(), max(1, self._max_seqs // 8))
        overdue = dict.fromkeys(seq for seq in oldest if self._steps - seq.arrival_step > PATIENCE)
        return [*overdue, *itertools.filterfalse(overdue.__contains__, self._ranked)]

    def _make_room(self, seq: Sequence, stop: int, victims: set[Sequence]) -> bool:
        admitting = seq not in self.resident
        # A newcomer leaves a page for each sequence ahead, or would soon be preempted itself.
        spare = admitting * (len(self.resident) - len(victims))
        while not self.cache.fits(seq, stop, spare):
            if not self.cache.fits(seq, stop, spare, without=victims):
                if admitting:
                    self.cache.release(seq)
                return False
            victims.remove(victim := max(victims, key=_rank))
            self._evict(victim)
            self.preemptions += 1
        self.cache.reserve(seq)
        self.resident.add(seq)
        return True

    def _take(self, seq: Sequence, stop: int) -> Chunk:
        positions = seq.rows_until(stop)
        stored = seq.shared * self.cache.page_size
        scored = seq.score_until(stop)
        samples = stop == seq.length > seq.first_needed
        return Chunk(seq, positions, stored, scored, samples, self.cache.advance(seq, stop))

    def _evict(self, seq: Sequence) -> None:
        self.cache.release(seq)
        self.resident.discard(seq)
        seq.drop_inputs()


def _logits_cost(chunk: Chunk, stop: int) -> int:
    """Returns the rows of logits that a chunk takes from its step's budget. A listed row costs as much as one."""
    needed = len(chunk.scored) + chunk.samples or 1
    if stop <= chunk.seq.listed_from:
        return needed
    return max(needed, stop - max(chunk.positions[0], chunk.seq.listed_from))
