"""A simulated engine. It schedules as the real one does, oldest first and within a budget of rows, but takes in one
stride all the steps until something changes. When its pool is full it preempts the youngest call, which then
computes all its own KV again."""

import heapq
import itertools
import math
import random
from collections import OrderedDict, deque

from shoal.actors.policies.routing import RouteCandidate
from shoal.ops.simulate.cost_model import WORK_SAMPLE_SECONDS, ReplicaCostModel
from shoal.ops.simulate.traffic import SimulatedRequest

_MEDIAN_DEVIATION = 0.6745  # of a standard normal distribution
_PAGE = 16  # tokens that a newcomer leaves free for each call ahead of it

_order = itertools.count()


class SimulatedReplica:
    def __init__(self, name: str, node: int, model: ReplicaCostModel, prefix_tokens: int) -> None:
        self.name, self.node, self._model, self._prefix_tokens = name, node, model, prefix_tokens
        self.ready = self.stopping = False
        self.num_sequences = self.pending_tokens = 0  # calls, and the tokens of their prompts that are to be computed
        self.last_used = -1
        self._luck, self._luck_until = 1.0, 0.0  # times the usual cost of a step
        self.prompts = deque[SimulatedRequest]()  # those with no token yet, or none since they were preempted
        self.prefixes = OrderedDict[int, None]()  # cached, the least recently used first
        self.decoding: list[tuple[int, int, SimulatedRequest]] = []  # a heap, by the step that ends each
        self.kv_tokens_used = self._context = 0  # tokens: of the pool, and that a step reads
        self._steps = 0
        self._chunks: list[tuple[SimulatedRequest, int]] = []
        # The stride that is under way.
        self.stride_steps, self.stride_start_time, self.step_seconds = 0, 0.0, 0.0

    @property
    def stride_end_time(self) -> float:
        return self.stride_start_time + self.stride_steps * self.step_seconds

    def routing_candidate(self, number: int, call: SimulatedRequest, now: float) -> RouteCandidate:
        grown = len(self.decoding) * (now - self.stride_start_time) / self.step_seconds if self.stride_steps else 0
        usage = (self.kv_tokens_used + grown) / self._model.kv_tokens
        return RouteCandidate(
            number,
            self.num_sequences,
            self.pending_tokens,
            self.num_uncached_tokens(call),
            self.last_used,
            kv_usage=usage,
        )

    def num_uncached_tokens(self, call: SimulatedRequest) -> int:
        return call.prompt_tokens - self._prefix_tokens * (call.prefix in self.prefixes)

    def add_request(self, call: SimulatedRequest) -> dict[int, bool]:
        """Gives the changes to its cache."""
        call.uncached_tokens = self.num_uncached_tokens(call)
        self.prompts.append(call)
        self.num_sequences, self.pending_tokens = self.num_sequences + 1, self.pending_tokens + call.uncached_tokens
        if not self._prefix_tokens:
            return {}
        self.prefixes[call.prefix], changes = None, {call.prefix: True}
        self.prefixes.move_to_end(call.prefix)
        while len(self.prefixes) > max(1, (self._model.kv_tokens - self.kv_tokens_used) // self._prefix_tokens):
            changes[self.prefixes.popitem(last=False)[0]] = False
        return changes

    def start_stride(self, now: float, slowness: float) -> None:
        """Begins a stride, if it has any work."""
        model = self._model
        while len(self.decoding) > 1 and self.kv_tokens_used + len(self.decoding) > model.kv_tokens:
            self._preempt()
        count, free = len(self.decoding), model.kv_tokens - self.kv_tokens_used
        rows, outputs, context, keys, self._chunks = count, count, self._context, float(self._context), []
        for call in self.prompts:
            left = call.uncached_tokens + call.generated_tokens - call.computed_tokens
            room = left + _PAGE * count <= free or not (count or self._chunks)
            if not room or rows >= model.max_num_batched_tokens or count + len(self._chunks) >= model.max_num_seqs:
                break
            size, free = min(left, model.max_num_batched_tokens - rows), free - left
            before = call.prompt_tokens - call.uncached_tokens + call.computed_tokens
            rows, context, keys = rows + size, context + before + size, keys + size * (before + size / 2)
            outputs += size == left
            self._chunks.append((call, size))
        self.stride_start_time, self.stride_steps = now, int(bool(self._chunks))
        if count and not self._chunks:
            self.stride_steps = min(self.decoding[0][0] - self._steps, max(1, free // count))
        growth = count * max(0, self.stride_steps - 1) / 2
        self.step_seconds = slowness * model.fit.cost.seconds(1, rows, outputs, context + growth, keys + growth)

    def add_jitter(self, chance: random.Random) -> None:
        """The stride that it has just planned, as steps varied around the fitted cost: in spells of a window of that
        fit. A long stride has many."""
        if self.stride_start_time >= self._luck_until:
            spells = max(1, (self.stride_end_time - self.stride_start_time) / WORK_SAMPLE_SECONDS)
            spread = min(self._model.fit.error, 1) / _MEDIAN_DEVIATION / math.sqrt(spells)
            self._luck, self._luck_until = (
                chance.lognormvariate(-(spread**2) / 2, spread),
                self.stride_start_time + WORK_SAMPLE_SECONDS,
            )
        self.step_seconds *= self._luck

    def _preempt(self) -> None:
        self.decoding.remove(youngest := max(self.decoding, key=lambda entry: entry[2].arrival_time))
        heapq.heapify(self.decoding)
        last_step, _, call = youngest
        call.generated_tokens, call.computed_tokens = call.output_tokens - (last_step - self._steps), 0
        self._release(call, call.generated_tokens)
        self.prompts.appendleft(call)

    def _release(self, call: SimulatedRequest, made: int) -> None:
        self._context, self.kv_tokens_used = (
            self._context - call.prompt_tokens - made,
            self.kv_tokens_used - call.uncached_tokens - made,
        )

    def truncate_stride(self, now: float) -> bool:
        """Ends the stride with the step that is under way. Gives whether that is sooner than it was to."""
        steps = max(1, math.ceil((now - self.stride_start_time) / self.step_seconds))
        sooner, self.stride_steps = steps < self.stride_steps, min(steps, self.stride_steps)
        return sooner

    def finish_stride(self) -> tuple[list[SimulatedRequest], list[SimulatedRequest]]:
        """The stride. Gives the calls that have had their first token, and those that have had their last."""
        now, answered, finished = self.stride_end_time, [], []
        grown = self.stride_steps * len(self.decoding)
        self._steps, self._context, self.kv_tokens_used = (
            self._steps + self.stride_steps,
            self._context + grown,
            self.kv_tokens_used + grown,
        )
        for call, size in self._chunks:
            call.computed_tokens, self.kv_tokens_used = call.computed_tokens + size, self.kv_tokens_used + size
            if call.computed_tokens == call.uncached_tokens + call.generated_tokens:
                self.prompts.popleft()
                if not call.generated_tokens:
                    answered.append(call)
                    call.first_token_time, self.pending_tokens = now, self.pending_tokens - call.uncached_tokens
                self._context, self.kv_tokens_used = (
                    self._context + call.prompt_tokens + call.generated_tokens + 1,
                    self.kv_tokens_used + 1,
                )
                heapq.heappush(
                    self.decoding, (self._steps + call.output_tokens - call.generated_tokens - 1, next(_order), call)
                )
        while self.decoding and self.decoding[0][0] <= self._steps:
            finished.append(call := heapq.heappop(self.decoding)[2])
            self._release(call, call.output_tokens)
            self.num_sequences -= 1
        self.stride_steps = 0
        return answered, finished
