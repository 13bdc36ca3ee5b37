"""A simulated engine. It schedules as the real one does, oldest first and within a budget of rows, but takes in one
stride all the steps until something changes. When its pool is full it preempts the youngest call, which then
computes all its own KV again."""

import heapq
import itertools
import math
import random
from collections import OrderedDict, deque

from shoal.actors.policies.routing import Candidate
from shoal.ops.simulate.cost import WINDOW_SECONDS, ReplicaModel
from shoal.ops.simulate.traffic import Call

_MEDIAN_DEVIATION = 0.6745  # of a standard normal distribution
_PAGE = 16  # tokens that a newcomer leaves free for each call ahead of it

_order = itertools.count()


class Replica:
    def __init__(self, name: str, node: int, model: ReplicaModel, prefix_tokens: int) -> None:
        self.name, self.node, self._model, self._prefix_tokens = name, node, model, prefix_tokens
        self.ready = self.stopping = False
        self.sequences = self.owed = 0  # calls, and the tokens of their prompts that are to be computed
        self.last_used = -1
        self._luck, self._luck_until = 1.0, 0.0  # times the usual cost of a step
        self.prompts = deque[Call]()  # those with no token yet, or none since they were preempted
        self.prefixes = OrderedDict[int, None]()  # cached, the least recently used first
        self.decoding: list[tuple[int, int, Call]] = []  # a heap, by the step that ends each
        self.held = self._context = 0  # tokens: of the pool, and that a step reads
        self._steps = 0
        self._chunks: list[tuple[Call, int]] = []
        # The stride that is under way.
        self.stride, self.began, self.step_seconds = 0, 0.0, 0.0

    @property
    def ends(self) -> float:
        return self.began + self.stride * self.step_seconds

    def offer(self, number: int, call: Call, now: float) -> Candidate:
        grown = len(self.decoding) * (now - self.began) / self.step_seconds if self.stride else 0
        usage = (self.held + grown) / self._model.kv_tokens
        return Candidate(number, self.sequences, self.owed, self.uncached(call), self.last_used, kv_usage=usage)

    def uncached(self, call: Call) -> int:
        return call.prompt_tokens - self._prefix_tokens * (call.prefix in self.prefixes)

    def take(self, call: Call) -> dict[int, bool]:
        """Gives the changes to its cache."""
        call.uncached = self.uncached(call)
        self.prompts.append(call)
        self.sequences, self.owed = self.sequences + 1, self.owed + call.uncached
        if not self._prefix_tokens:
            return {}
        self.prefixes[call.prefix], changes = None, {call.prefix: True}
        self.prefixes.move_to_end(call.prefix)
        while len(self.prefixes) > max(1, (self._model.kv_tokens - self.held) // self._prefix_tokens):
            changes[self.prefixes.popitem(last=False)[0]] = False
        return changes

    def plan(self, now: float, slowness: float) -> None:
        """Begins a stride, if it has any work."""
        model = self._model
        while len(self.decoding) > 1 and self.held + len(self.decoding) > model.kv_tokens:
            self._preempt()
        count, free = len(self.decoding), model.kv_tokens - self.held
        rows, outputs, context, keys, self._chunks = count, count, self._context, float(self._context), []
        for call in self.prompts:
            left = call.uncached + call.made - call.computed
            room = left + _PAGE * count <= free or not (count or self._chunks)
            if not room or rows >= model.max_num_batched_tokens or count + len(self._chunks) >= model.max_num_seqs:
                break
            size, free = min(left, model.max_num_batched_tokens - rows), free - left
            before = call.prompt_tokens - call.uncached + call.computed
            rows, context, keys = rows + size, context + before + size, keys + size * (before + size / 2)
            outputs += size == left
            self._chunks.append((call, size))
        self.began, self.stride = now, int(bool(self._chunks))
        if count and not self._chunks:
            self.stride = min(self.decoding[0][0] - self._steps, max(1, free // count))
        growth = count * max(0, self.stride - 1) / 2
        self.step_seconds = slowness * model.fit.cost.seconds(1, rows, outputs, context + growth, keys + growth)

    def vary(self, chance: random.Random) -> None:
        """The stride that it has just planned, as steps varied around the fitted cost: in spells of a window of that
        fit. A long stride has many."""
        if self.began >= self._luck_until:
            spells = max(1, (self.ends - self.began) / WINDOW_SECONDS)
            spread = min(self._model.fit.error, 1) / _MEDIAN_DEVIATION / math.sqrt(spells)
            self._luck, self._luck_until = chance.lognormvariate(-(spread**2) / 2, spread), self.began + WINDOW_SECONDS
        self.step_seconds *= self._luck

    def _preempt(self) -> None:
        self.decoding.remove(youngest := max(self.decoding, key=lambda entry: entry[2].arrived))
        heapq.heapify(self.decoding)
        last_step, _, call = youngest
        call.made, call.computed = call.output_tokens - (last_step - self._steps), 0
        self._release(call, call.made)
        self.prompts.appendleft(call)

    def _release(self, call: Call, made: int) -> None:
        self._context, self.held = self._context - call.prompt_tokens - made, self.held - call.uncached - made

    def cut(self, now: float) -> bool:
        """Ends the stride with the step that is under way. Gives whether that is sooner than it was to."""
        steps = max(1, math.ceil((now - self.began) / self.step_seconds))
        sooner, self.stride = steps < self.stride, min(steps, self.stride)
        return sooner

    def finish(self) -> tuple[list[Call], list[Call]]:
        """The stride. Gives the calls that have had their first token, and those that have had their last."""
        now, answered, finished = self.ends, [], []
        grown = self.stride * len(self.decoding)
        self._steps, self._context, self.held = self._steps + self.stride, self._context + grown, self.held + grown
        for call, size in self._chunks:
            call.computed, self.held = call.computed + size, self.held + size
            if call.computed == call.uncached + call.made:
                self.prompts.popleft()
                if not call.made:
                    answered.append(call)
                    call.answered, self.owed = now, self.owed - call.uncached
                self._context, self.held = self._context + call.prompt_tokens + call.made + 1, self.held + 1
                heapq.heappush(self.decoding, (self._steps + call.output_tokens - call.made - 1, next(_order), call))
        while self.decoding and self.decoding[0][0] <= self._steps:
            finished.append(call := heapq.heappop(self.decoding)[2])
            self._release(call, call.output_tokens)
            self.sequences -= 1
        self.stride = 0
        return answered, finished
