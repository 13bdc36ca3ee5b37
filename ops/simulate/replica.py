"""A simulated engine. It schedules as the real one does, oldest first and within a budget of rows, but takes in one
stride all the steps until something changes. It admits a call only with room for all its KV, so it never preempts."""

import heapq
import itertools
import math
from collections import OrderedDict, deque

from shoal.ops.simulate.cost import ReplicaModel
from shoal.ops.simulate.traffic import Call

_order = itertools.count()


class Replica:
    def __init__(self, name: str, node: int, model: ReplicaModel, prefix_tokens: int) -> None:
        self.name, self.node, self._model, self._prefix_tokens = name, node, model, prefix_tokens
        self.ready = self.stopping = False
        self.sequences = self.owed = 0  # calls, and the tokens of their prompts that are to be computed
        self.last_used = -1
        self.prompts = deque[Call]()  # those with no token yet
        self.prefixes = OrderedDict[int, None]()  # cached, the least recently used first
        self.decoding: list[tuple[int, int, Call]] = []  # a heap, by the step that ends each
        self._steps = self._context = self._reserved = 0  # the last two are tokens: that a step reads, and of the pool
        self._chunks: list[tuple[Call, int]] = []
        # The stride that is under way.
        self.stride, self.began, self.step_seconds = 0, 0.0, 0.0

    @property
    def ends(self) -> float:
        return self.began + self.stride * self.step_seconds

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
        while len(self.prefixes) > max(1, (self._model.kv_tokens - self._reserved) // self._prefix_tokens):
            changes[self.prefixes.popitem(last=False)[0]] = False
        return changes

    def plan(self, now: float, slowness: float) -> None:
        """Begins a stride, if it has any work."""
        model, count = self._model, len(self.decoding)
        rows, outputs, context, keys, self._chunks = count, count, self._context, float(self._context), []
        for call in self.prompts:
            room = self._reserved + _pool_tokens(call) <= model.kv_tokens or call.computed or not self._reserved
            if not room or rows >= model.max_num_batched_tokens or count + len(self._chunks) >= model.max_num_seqs:
                break
            self._reserved += 0 if call.computed else _pool_tokens(call)
            size = min(call.uncached - call.computed, model.max_num_batched_tokens - rows)
            before = call.prompt_tokens - call.uncached + call.computed
            rows, context, keys = rows + size, context + before + size, keys + size * (before + size / 2)
            outputs += call.computed + size == call.uncached
            self._chunks.append((call, size))
        self.began, self.stride = now, 1 if self._chunks else self.decoding[0][0] - self._steps if count else 0
        growth = count * max(0, self.stride - 1) / 2
        self.step_seconds = slowness * model.fit.cost.seconds(1, rows, outputs, context + growth, keys + growth)

    def cut(self, now: float) -> bool:
        """Ends the stride with the step that is under way. Gives whether that is sooner than it was to."""
        steps = max(1, math.ceil((now - self.began) / self.step_seconds))
        sooner, self.stride = steps < self.stride, min(steps, self.stride)
        return sooner

    def finish(self) -> tuple[list[Call], list[Call]]:
        """The stride. Gives the calls that have had their first token, and those that have had their last."""
        now, answered, finished = self.ends, [], []
        self._steps, self._context = self._steps + self.stride, self._context + self.stride * len(self.decoding)
        for call, size in self._chunks:
            call.computed += size
            if call.computed == call.uncached:
                answered.append(self.prompts.popleft())
                call.answered, self.owed = now, self.owed - call.uncached
                self._context += call.prompt_tokens + 1
                heapq.heappush(self.decoding, (self._steps + call.output_tokens - 1, next(_order), call))
        while self.decoding and self.decoding[0][0] <= self._steps:
            finished.append(call := heapq.heappop(self.decoding)[2])
            self._context -= call.prompt_tokens + call.output_tokens
            self._reserved, self.sequences = self._reserved - _pool_tokens(call), self.sequences - 1
        self.stride = 0
        return answered, finished


def _pool_tokens(call: Call) -> int:
    return call.uncached + call.output_tokens
