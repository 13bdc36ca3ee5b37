"""The leader of a lane: schedule, run, accept."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from shoal.configs.engine import EngineConfig
from shoal.engine.cache.allocator import KVEvents
from shoal.engine.cache.hybrid import HybridCache, RecurrentStateCache, SlidingWindowCache
from shoal.engine.cache.loads import KVLoadTracker
from shoal.engine.cache.manager import KVCacheManager, KVSnapshot
from shoal.engine.distributed.channel import wait_readable
from shoal.engine.distributed.parallel_state import Rendezvous
from shoal.engine.encoder_cache import EncoderCache, ImageInputs
from shoal.engine.long_context.blend_scheduler import BlendScheduler
from shoal.engine.long_context.query_slots import QuerySlots
from shoal.engine.lora import LoraSlotTracker
from shoal.engine.profiling import profile_range
from shoal.engine.request import INITIAL_WEIGHT_VERSION, EngineStats, Request, StepCounters, TokenOutput, check_request
from shoal.engine.sampling.custom import CustomLogitsProcessors
from shoal.engine.sampling.grammar_manager import GrammarManager
from shoal.engine.scheduler import Scheduler
from shoal.engine.sequence import ExternalMatch, Sequence
from shoal.engine.speculation.speculator import create_speculator
from shoal.engine.step import Step, StepResult
from shoal.engine.worker.runner import ModelRunner
from shoal.kernels.backend import Backend

_NAP_SECONDS = 0.002


class Engine:
    """For one thread at a time."""

    def __init__(
        self,
        config: EngineConfig,
        backend: Backend | None = None,
        host_share: tuple[int, int] = (0, 1),
        rendezvous: Rendezvous | None = None,
        kv_events: KVEvents | None = None,
        lora_slots: LoraSlotTracker | None = None,
        wake: Callable[[], object] | None = None,
    ) -> None:
        """`wake` is as for `Guides` and `Gallery`."""
        self._processors = CustomLogitsProcessors(config)
        self.runner = runner = ModelRunner(config, backend, host_share, rendezvous)
        self.model_config, self.backend = runner.model_config, runner.backend
        self._lockstep, self._stages = runner.parallel_state.dp_sync, runner.parallel_state.layout.pp_size
        self.wakeup_sockets = self._lockstep.sockets  # word from one of these is work
        # Overlap goes no deeper than two: a step can name only the tokens of the one before.
        self._depth = 2 if runner.async_scheduling else self._stages
        self._commits, self._journal, self._work = 0, kv_events, StepCounters()
        self._began = 0.0  # when the device turned to the oldest step that is launched
        self.paused = False  # it schedules nothing
        self.weight_version = INITIAL_WEIGHT_VERSION
        self.lora_slots = lora_slots or LoraSlotTracker()
        self._grammar_manager, self._wake = GrammarManager(self.model_config, wake), wake
        self.speculator = create_speculator(config, runner)
        self.reset()

    def reset(self) -> None:
        """Forgets every request and cached page. It is the only safe call after a step has raised."""
        runner, size, journal = self.runner, self.backend.page_size, self._journal
        annex: HybridCache | None = None
        if runner.kv_memory.spec.is_recurrent:
            annex = RecurrentStateCache(runner.kv_memory.num_hybrid_pages, size, journal)
        elif runner.kv_memory.spec.sliding_window:
            annex = SlidingWindowCache(
                runner.kv_memory.num_hybrid_pages, size, runner.kv_memory.spec.num_resume_pages, journal
            )
        capacity, sparsity = runner.capacity, self.model_config.long_context.sparse_attention
        notes = QuerySlots(capacity.num_query_slots, size, sparsity.selector.needs_saved_queries) if sparsity else None
        self.cache = cache = KVCacheManager(
            runner.kv_memory.num_pages, size, runner.model_hash, journal, annex, notes, self.model_config.start_token_id
        )
        self.kv_loads = KVLoadTracker(cache, self.call_after_in_flight_steps)
        self._scheduler = Scheduler(
            cache,
            capacity.sequences,
            capacity.rows,
            self._stages,
            self.kv_loads,
            partial(self.speculator.add_draft_tokens, cache),
            runner.attention_breakeven,
        )
        self._blend_scheduler = BlendScheduler(self._scheduler, capacity.rows)
        runner.draft_runner.reset()
        self.received_snapshots: dict[str, KVSnapshot] = {}  # from `pin_inexact` elsewhere, in borrowed pages
        self._launched: deque[tuple[Step, Callable[[], StepResult], list[Callable[[], None]]]] = deque()
        self.lora_slots.clear()
        self._encoder_cache = EncoderCache(tower.encode, self._wake) if (tower := runner.model.vision_tower) else None

    @property
    def has_work(self) -> bool:
        waiting = all(seq.is_blocked or seq.is_waiting_for_inputs for seq in self._scheduler.sequences.values())
        runnable = not self.paused and (not waiting or self._blend_scheduler.has_work)
        own = runnable or self._launched or self._commits > self._lockstep.num_commits
        return bool(own or (self.wakeup_sockets and wait_readable(self.wakeup_sockets, 0)))

    @property
    def is_encoding(self) -> bool:
        """Whether the vision tower is at work. Any thread may ask."""
        return bool(self._encoder_cache and self._encoder_cache.is_encoding)

    def add_request(self, request: Request, external_match: ExternalMatch | None = None) -> None:
        """Raises ValueError for a request that cannot run."""
        check_request(request, self.model_config.vocab_size, self.model_config.max_model_len)
        if request.id in self._scheduler.sequences:
            raise ValueError(f"request {request.id!r} is already running")
        if request.documents and not self.model_config.long_context.blend:
            raise ValueError("blended documents need --blend")
        seq = Sequence(request, self.model_config.max_model_len, self.model_config.spec.needs_whole_prompt)
        if request.sparse_from and (sparsity := self.model_config.long_context.sparse_attention):
            seq.sparse_start = sparsity.selection_start(len(request.prompt), request.sparse_from)
        seq.logits_processors, seq.external_match = self._processors.create_for_request(request), external_match
        seq.grammar = self._grammar_manager.create_state(request) if request.grammar else None
        if request.images:
            if not self._encoder_cache:
                raise ValueError("this model takes no images")
            seq.images = ImageInputs(self._encoder_cache, request)
        self.lora_slots.acquire(seq)
        self._scheduler.add(seq, self.received_snapshots.pop(request.resumes_from, None))

    def pin_snapshot(self, request_id: str) -> KVSnapshot | None:
        seq = self._scheduler.sequences.get(request_id)
        return self.cache.pin_snapshot(seq) if seq and not seq.is_kv_reproducible else None

    def abort_request(self, request_id: str) -> None:
        if seq := self._scheduler.sequences.get(request_id):
            self._remove(seq)

    def commit_staged_changes(self, count: int) -> None:
        """Has the next step make the changes that are staged, up to the `count`-th. Every rank must have them."""
        self._commits = count

    def invalidate_kv_cache(self, keep: bool) -> None:
        """For when the runner has other weights, or has lost its KV. No sequence may have a step under way."""
        self._scheduler.invalidate_kv_cache(self.runner.model_hash, keep)
        if self._encoder_cache:
            self._encoder_cache.flush()

    def call_after_in_flight_steps(self, call: Callable[[], None]) -> None:
        """Calls once the steps that are under way have been accepted. They may still use pages that look idle or
        finished now."""
        self._launched[-1][2].append(call) if self._launched else call()

    @profile_range("step")
    def step(self) -> list[TokenOutput]:
        """Launches a step, and gives the outputs of the oldest once the queue is full or nothing is left to launch."""
        began = time.perf_counter()
        outputs: list[TokenOutput] = []
        step = self._launch(outputs)
        while self._encoder_cache and self._encoder_cache.failures:
            request_id, error = self._encoder_cache.failures.pop()
            self.abort_request(request_id)
            outputs.append(TokenOutput(request_id, None, finish_reason="error", error=error))
        if self._launched and not (step and len(self._launched) < self._depth):
            outputs += self._accept()
        while (
            step
            and self._launched
            and self.runner.async_scheduling
            and any(seq.is_drafting for seq in step.sampling_seqs)
        ):
            outputs += self._accept()  # or those would sit out every other step
        self._work = self._work.plus(_work_of(step, time.perf_counter() - began))
        idle = not (step or outputs or self._launched)
        if idle and (self.kv_loads.in_flight or any(seq.is_waiting_for_inputs for seq in self._scheduler.resident)):
            time.sleep(_NAP_SECONDS)  # some wait for room that another holds, whose load or image needs the GIL
        return outputs

    def _launch(self, outputs: list[TokenOutput]) -> Step | None:
        def catch_up() -> None:
            """While the device runs this step's forward pass."""
            if step and any(map(attrgetter("needs_last_token"), step.sampling_seqs)):
                outputs.extend(self._accept())

        step = None if self.paused else self._blend_scheduler.schedule()
        if order := self._lockstep.agree_on_step(step.batch if step else None, self._commits):
            step = step or Step(order.batch, [], [])
            self._began = self._began if self._launched else time.perf_counter()
            self._launched.append((step, self.runner.launch(step, order.with_step_inputs(step), catch_up), []))
            for row, seq in enumerate(step.sampling_seqs):
                seq.expect_token(row if self.runner.async_scheduling else None)
        return step

    @profile_range("accept")
    def _accept(self) -> list[TokenOutput]:
        step, wait, afterwards = self._launched.popleft()
        result = wait()
        began, self._began = self._began, time.perf_counter()
        if step.blend_probe:
            step.blend_probe.on_result(result.blend_deviations)
        else:
            self.kv_loads.record_step(len(step.batch.tokens), self._began - began)
            self.speculator.record_step(step, self._began - began)
        for call in afterwards:
            call()
        for chunk, scores in zip(step.prompt_logprob_chunks, result.prompt_logprobs, strict=True):
            chunk.seq.prompt_logprobs += scores
        outputs = []
        vectors = result.pooled or [b""] * len(step.sampling_seqs)
        for row, (token, score), vector in zip(step.sampling_seqs, result.sampled, vectors, strict=True):
            seq = row.draft_parent or row
            # It may have stopped or been aborted since. Its row did no harm: the device runs steps
            # in order, so the next owner of its pages writes after it.
            if seq.discard_sample:
                self.cache.rewind(seq)
            elif self._scheduler.sequences.get(seq.request.id) is seq and (row is seq or seq.matches_draft(row)):
                self.speculator.num_accepted_tokens += row is not seq
                output = seq.accept_token(token, score)
                output.weight_version = self.weight_version
                output.pooled = vector
                outputs.append(output)
                if output.finish_reason:
                    self.cache.commit_draft_tokens(seq)
                    self._remove(seq)
        for seq in [row.draft_parent for row in step.sampling_seqs if row.draft_parent]:
            self.cache.commit_draft_tokens(seq)
        return outputs

    def _remove(self, seq: Sequence) -> None:
        self._scheduler.remove(seq)
        if seq.grammar:
            seq.grammar.is_closed = True
        if seq.lora_slot is None:
            self.lora_slots.release(seq)
        elif seq.request.adapter:
            self.call_after_in_flight_steps(lambda: self.lora_slots.release(seq))

    def stats(self) -> EngineStats:
        scheduler, cache = self._scheduler, self._scheduler.cache
        return EngineStats(
            running=len(scheduler.resident),
            waiting=len(scheduler.sequences) - len(scheduler.resident),
            kv_usage=max(1 - pool.num_free_pages / pool.num_pages for pool in cache.allocators),
            kv_pages=cache.num_pages,
            page_size=cache.page_size,
            preemptions=scheduler.num_preemptions,
            work=self._work,
            drafts=self.speculator.stats,
        )


def _work_of(step: Step | None, seconds: float) -> StepCounters:
    if not (step and (batch := step.batch).tokens):
        return StepCounters(seconds=seconds)
    return StepCounters(1, len(batch.tokens), batch.page_starts[-1], seconds, len(batch.outputs), sum(batch.positions))
