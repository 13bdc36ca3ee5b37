"""Simulates one replica's engine.

It schedules as the real engine does: oldest first, within a token budget. It advances by strides. A stride is either
one step that has prefill work, or all the decode steps until the batch changes. When the KV cache is full, it preempts
the youngest request, which later recomputes all of its KV.
"""

import heapq
import itertools
import math
import random
from collections import OrderedDict, deque

from shoal.actors.policies import routing
from shoal.actors.policies.routing import RouteCandidate
from shoal.ops.simulate.cost_model import WORK_SAMPLE_SECONDS, ReplicaCostModel
from shoal.ops.simulate.traffic import SimulatedRequest

_MEDIAN_DEVIATION = 0.6745  # the median absolute deviation of a standard normal distribution
_HEADROOM_TOKENS = 16  # KV tokens that a new prompt must leave free for each decoding request


class SimulatedReplica:
    """One replica's requests, KV usage and cached prefixes, with step times from a cost model."""

    def __init__(self, name: str, node: int, model: ReplicaCostModel, prefix_tokens: int) -> None:
        self.name = name
        self.node = node
        self._model = model
        self._prefix_tokens = prefix_tokens
        self.ready = False
        self.stopping = False
        self.num_sequences = 0
        self.pending_tokens = 0  # prompt tokens still to be computed
        self.last_used = -1
        self._jitter = 1.0  # the current random factor on step times
        self._jitter_until = 0.0
        self.prompts = deque[SimulatedRequest]()  # requests that await prefill, including preempted ones
        self.prefixes = OrderedDict[int, None]()  # cached prefixes, the least recently used first
        self.decoding: list[tuple[int, int, SimulatedRequest]] = []  # a heap of (last step, tie-breaker, request)
        self._tie_breaker = itertools.count()
        self.kv_tokens_used = 0
        self._context_tokens = 0  # tokens of KV that one decode step reads
        self._num_steps = 0
        self._chunks: list[tuple[SimulatedRequest, int]] = []  # this stride's prefill: (request, tokens)
        # The stride that is under way.
        self.stride_steps = 0
        self.stride_start_time = 0.0
        self.step_seconds = 0.0

    @property
    def stride_end_time(self) -> float:
        return self.stride_start_time + self.stride_steps * self.step_seconds

    def has_enough_prefill_work(self) -> bool:
        """Returns whether the real routing policy would hold further requests back from this replica."""
        prompt_lengths = (request.uncached_tokens for request in self.prompts if not request.generated_tokens)
        return routing.has_enough_prefill_work(prompt_lengths, self._model.max_num_batched_tokens)

    def routing_candidate(self, index: int, request: SimulatedRequest, now: float) -> RouteCandidate:
        """Describes this replica to the routing policy, counting the KV that the current stride has added so far."""
        grown = len(self.decoding) * (now - self.stride_start_time) / self.step_seconds if self.stride_steps else 0
        usage = (self.kv_tokens_used + grown) / self._model.kv_tokens
        uncached = self.num_uncached_tokens(request)
        return RouteCandidate(index, self.num_sequences, self.pending_tokens, uncached, self.last_used, kv_usage=usage)

    def num_uncached_tokens(self, request: SimulatedRequest) -> int:
        cached_tokens = self._prefix_tokens if request.prefix in self.prefixes else 0
        return request.prompt_tokens - cached_tokens

    def add_request(self, request: SimulatedRequest) -> dict[int, bool]:
        """Queues a request.

        Returns the changes to the prefix cache: True for a cached prefix, False for an evicted one.
        """
        request.uncached_tokens = self.num_uncached_tokens(request)
        self.prompts.append(request)
        self.num_sequences += 1
        self.pending_tokens += request.uncached_tokens
        if not self._prefix_tokens:
            return {}
        self.prefixes[request.prefix] = None
        changes = {request.prefix: True}
        self.prefixes.move_to_end(request.prefix)
        while len(self.prefixes) > max(1, (self._model.kv_tokens - self.kv_tokens_used) // self._prefix_tokens):
            evicted, _ = self.prefixes.popitem(last=False)
            changes[evicted] = False
        return changes

    def start_stride(self, now: float, slowdown: float) -> None:
        """Plans the next stride and its step time, which `slowdown` multiplies. With no work, it has no steps."""
        model = self._model
        while len(self.decoding) > 1 and self.kv_tokens_used + len(self.decoding) > model.kv_tokens:
            self._preempt()
        num_decoding = len(self.decoding)
        free_tokens = model.kv_tokens - self.kv_tokens_used
        tokens = num_decoding
        outputs = num_decoding
        context = self._context_tokens
        keys = float(self._context_tokens)
        self._chunks = []
        for request in self.prompts:
            remaining = request.uncached_tokens + request.generated_tokens - request.computed_tokens
            fits = remaining + _HEADROOM_TOKENS * num_decoding <= free_tokens or not (num_decoding or self._chunks)
            if (
                not fits
                or tokens >= model.max_num_batched_tokens
                or num_decoding + len(self._chunks) >= model.max_num_seqs
            ):
                break
            chunk_tokens = min(remaining, model.max_num_batched_tokens - tokens)
            free_tokens -= remaining
            position = request.prompt_tokens - request.uncached_tokens + request.computed_tokens
            tokens += chunk_tokens
            context += position + chunk_tokens
            keys += chunk_tokens * (position + chunk_tokens / 2)
            if chunk_tokens == remaining:
                outputs += 1
            self._chunks.append((request, chunk_tokens))
        self.stride_start_time = now
        self.stride_steps = 1 if self._chunks else 0
        if num_decoding and not self._chunks:
            self.stride_steps = min(self.decoding[0][0] - self._num_steps, max(1, free_tokens // num_decoding))
        growth = num_decoding * max(0, self.stride_steps - 1) / 2  # mean extra context over the stride
        self.step_seconds = slowdown * model.fit.cost.seconds(1, tokens, outputs, context + growth, keys + growth)

    def add_jitter(self, rng: random.Random) -> None:
        """Varies the planned stride's step time at random, by as much as the real steps varied around the fit.

        One random factor lasts WORK_SAMPLE_SECONDS. A long stride spans many such periods, so it varies less.
        """
        if self.stride_start_time >= self._jitter_until:
            num_periods = max(1, (self.stride_end_time - self.stride_start_time) / WORK_SAMPLE_SECONDS)
            sigma = min(self._model.fit.error, 1) / _MEDIAN_DEVIATION / math.sqrt(num_periods)
            self._jitter = rng.lognormvariate(-(sigma**2) / 2, sigma)
            self._jitter_until = self.stride_start_time + WORK_SAMPLE_SECONDS
        self.step_seconds *= self._jitter

    def _preempt(self) -> None:
        youngest = max(self.decoding, key=lambda entry: entry[2].arrival_time)
        self.decoding.remove(youngest)
        heapq.heapify(self.decoding)
        last_step, _, request = youngest
        request.generated_tokens = request.output_tokens - (last_step - self._num_steps)
        request.computed_tokens = 0
        self._release(request, request.generated_tokens)
        self.prompts.appendleft(request)

    def _release(self, request: SimulatedRequest, generated_tokens: int) -> None:
        self._context_tokens -= request.prompt_tokens + generated_tokens
        self.kv_tokens_used -= request.uncached_tokens + generated_tokens

    def truncate_stride(self, now: float) -> bool:
        """Ends the stride after the step that is under way. Returns whether that is sooner than planned."""
        steps = max(1, math.ceil((now - self.stride_start_time) / self.step_seconds))
        sooner = steps < self.stride_steps
        self.stride_steps = min(steps, self.stride_steps)
        return sooner

    def finish_stride(self) -> tuple[list[SimulatedRequest], list[SimulatedRequest]]:
        """Applies the stride's work. Returns the requests that got their first token, and those that finished."""
        got_first_token = []
        finished = []
        decoded_tokens = self.stride_steps * len(self.decoding)
        self._num_steps += self.stride_steps
        self._context_tokens += decoded_tokens
        self.kv_tokens_used += decoded_tokens
        for request, chunk_tokens in self._chunks:
            request.computed_tokens += chunk_tokens
            self.kv_tokens_used += chunk_tokens
            if request.computed_tokens == request.uncached_tokens + request.generated_tokens:
                self.prompts.popleft()
                if not request.generated_tokens:
                    got_first_token.append(request)
                    request.first_token_time = self.stride_end_time
                    self.pending_tokens -= request.uncached_tokens
                self._context_tokens += request.prompt_tokens + request.generated_tokens + 1
                self.kv_tokens_used += 1
                last_step = self._num_steps + request.output_tokens - request.generated_tokens - 1
                heapq.heappush(self.decoding, (last_step, next(self._tie_breaker), request))
        while self.decoding and self.decoding[0][0] <= self._num_steps:
            _, _, request = heapq.heappop(self.decoding)
            finished.append(request)
            self._release(request, request.output_tokens)
            self.num_sequences -= 1
        self.stride_steps = 0
        return got_first_token, finished
