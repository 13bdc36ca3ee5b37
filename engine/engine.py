"""The leader rank's side of an engine: it schedules steps, launches them, and turns their results into outputs."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from shoal.configs.engine import EngineConfig
from shoal.engine.cache.allocator import KVEvents
from shoal.engine.cache.hybrid import HybridCache, RecurrentStateCache, SlidingWindowCache
from shoal.engine.cache.loads import KVLoadTracker
from shoal.engine.cache.manager import KVCacheManager, KVSnapshot
from shoal.engine.distributed.channel import wait_readable
from shoal.engine.distributed.parallel_state import Rendezvous
from shoal.engine.encoder_cache import EncoderCache, ImageInputs
from shoal.engine.long_context.blend import BlendCacheManager
from shoal.engine.long_context.blend_scheduler import BlendScheduler
from shoal.engine.long_context.query_slots import QuerySlots
from shoal.engine.lora import LoraSlotTracker
from shoal.engine.profiling import profile_range
from shoal.engine.request import INITIAL_WEIGHT_VERSION, EngineStats, Request, StepCounters, TokenOutput, check_request
from shoal.engine.sampling.custom import CustomLogitsProcessors
from shoal.engine.sampling.grammar_manager import GrammarManager
from shoal.engine.scheduler import Scheduler
from shoal.engine.sequence import Sequence, WaitReason
from shoal.engine.sequence_parts import ExternalMatch
from shoal.engine.speculation.speculator import create_speculator
from shoal.engine.step import Step, StepResult
from shoal.engine.worker.runner import ModelRunner
from shoal.kernels.backend import Backend

_IDLE_SLEEP_SECONDS = 0.002


class _InFlightStep(NamedTuple):
    """A step that has been launched, and whose result has not been processed."""

    step: Step
    wait_for_result: Callable[[], StepResult]
    callbacks: list[Callable[[], None]]  # called once the result has arrived


class Engine:
    """Schedules, launches and collects one engine's steps. It is not thread-safe."""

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
        """Loads the model. `wake` is called from another thread when a grammar or an image becomes ready.

        Without `wake`, grammars are compiled and images are encoded synchronously. `host_share` is this rank's index
        among the ranks on its host, and their number.
        """
        self._custom_processors = CustomLogitsProcessors(config)
        self.runner = runner = ModelRunner(config, backend, host_share, rendezvous)
        self.model_config = runner.model_config
        self.backend = runner.backend
        self.paused = False  # while it is set, no sequence is scheduled; an empty step still applies staged changes
        self.weight_version = INITIAL_WEIGHT_VERSION
        self.lora_slots = lora_slots or LoraSlotTracker()
        self._dp_sync = runner.parallel_state.dp_sync
        self.wakeup_sockets = self._dp_sync.sockets  # a message on one of these means that there is work
        self._num_pipeline_stages = runner.parallel_state.layout.pp_size
        # Asynchronous scheduling goes no deeper than two, since a step can refer only to the tokens of the one before.
        self._max_in_flight = 2 if runner.async_scheduling else self._num_pipeline_stages
        # A running total since start-up: how many staged changes (see `ModelRunner.stage_change`) this engine has been
        # told to apply. `DPSync.num_changes_due` catches up once the engines have agreed on a step that applies them.
        self._num_changes_requested = 0
        self._kv_events = kv_events
        self._counters = StepCounters()
        # When the device began the oldest step in flight: at its launch, or when the step before it was collected.
        self._step_start_time = 0.0
        self._wake = wake
        self._grammar_manager = GrammarManager(self.model_config, wake)
        self.speculator = create_speculator(config, runner)
        self.reset()

    def reset(self) -> None:
        """Forgets every request and cached page. It is the only safe call after a step has raised."""
        runner = self.runner
        self.cache = self._create_cache()
        self.kv_loads = KVLoadTracker(self.cache, self.call_after_in_flight_steps)
        scheduler_class = BlendScheduler if self.model_config.long_context.blend else Scheduler
        self._scheduler = scheduler_class(
            self.cache,
            max_num_seqs=runner.capacity.sequences,
            max_num_batched_tokens=runner.capacity.rows,  # `rows` is the most tokens in a step
            num_pipeline_stages=self._num_pipeline_stages,
            admission=self.kv_loads,
            extend_chunks=partial(self.speculator.add_draft_tokens, self.cache),
            breakeven_position=runner.breakeven_position,
        )
        runner.draft_runner.reset()
        # KV snapshots copied from another engine, by the id that the request had there. Each is kept until a request
        # arrives whose `resumes_from` is that id.
        self.received_snapshots: dict[str, KVSnapshot] = {}
        self._in_flight: deque[_InFlightStep] = deque()
        self._pinned_seqs: dict[Sequence, None] = {}  # an ordered set of those that name a weight version
        self.lora_slots.clear()
        tower = runner.model.vision_tower
        self._encoder_cache = EncoderCache(tower.encode, self._wake) if tower else None

    @property
    def has_work(self) -> bool:
        """Returns whether a call to `step` could make progress now."""
        if self._in_flight or self._num_changes_requested > self._dp_sync.num_changes_due:
            return True
        if not self.paused and self._scheduler.has_work:
            return True
        return bool(self.wakeup_sockets) and wait_readable(self.wakeup_sockets, 0)

    @property
    def is_encoding(self) -> bool:
        """Returns whether the vision tower is encoding an image. Any thread may read it."""
        return bool(self._encoder_cache and self._encoder_cache.is_encoding)

    def add_request(self, request: Request, external_match: ExternalMatch | None = None) -> None:
        """Queues a request, or raises ValueError if it cannot run."""
        check_request(request, self.model_config.vocab_size, self.model_config.max_model_len)
        if request.id in self._scheduler.sequences:
            raise ValueError(f"request {request.id!r} is already running")
        if request.documents and not self.model_config.long_context.blend:
            raise ValueError("blended documents need --blend")
        seq = Sequence(request, self.model_config.max_model_len, self.model_config.spec.needs_whole_prompt)
        sparsity = self.model_config.long_context.sparse_attention
        if request.sparse_from and sparsity:
            seq.inputs.sparse_start = sparsity.selection_start(len(request.prompt), request.sparse_from)
        seq.constraints.logits_processors = self._custom_processors.create_for_request(request)
        seq.load.remote_prefix = external_match
        seq.constraints.grammar = self._grammar_manager.create_state(request) if request.grammar else None
        if request.images:
            if not self._encoder_cache:
                raise ValueError("this model takes no images")
            seq.inputs.images = ImageInputs(self._encoder_cache, request)
            if self.model_config.spec.bidirectional_images:
                seq.inputs.bidirectional_spans = tuple(run for image in request.images for run in image.runs)
                longest = max(map(len, seq.inputs.bidirectional_spans))
                limit = self.runner.capacity.rows
                if longest > limit:
                    raise ValueError(f"an image's {longest} tokens must run in one step, which holds at most {limit}")
        self.lora_slots.acquire(seq)
        self._scheduler.add(seq, self.received_snapshots.pop(request.resumes_from, None))
        if request.weight_version:
            self._pinned_seqs[seq] = None

    def pin_snapshot(self, request_id: str) -> KVSnapshot | None:
        """Pins and returns a request's KV, if another engine could not recompute it. Otherwise it returns None."""
        seq = self._scheduler.sequences.get(request_id)
        return self.cache.pin_snapshot(seq) if seq and not seq.kv.is_reproducible else None

    def abort_request(self, request_id: str) -> None:
        """Removes a request without an output. An unknown id is ignored."""
        if seq := self._scheduler.sequences.get(request_id):
            self._remove(seq)

    def apply_changes_up_to(self, count: int) -> None:
        """Makes the next step apply the staged changes up to the `count`-th since start-up.

        Every rank must have staged them already.
        """
        self._num_changes_requested = count

    def invalidate_kv_cache(self, keep: bool) -> None:
        """Empties the caches after the weights have changed or the KV was lost. No step may be in flight.

        With `keep`, running sequences go on from the KV that they have. Otherwise they recompute it.
        """
        self._scheduler.invalidate_kv_cache(self.runner.model_hash, keep)
        if self._encoder_cache:
            self._encoder_cache.flush()

    def call_after_in_flight_steps(self, call: Callable[[], None]) -> None:
        """Calls `call` once the steps now in flight have finished.

        Until then, those steps may still read or write pages that the cache manager has already freed.
        """
        if self._in_flight:
            self._in_flight[-1].callbacks.append(call)
        else:
            call()

    @profile_range("step")
    def step(self) -> list[TokenOutput]:
        """Launches a step if there is one to run, and returns the outputs of the steps that this call collected.

        It collects the oldest step in flight when no more steps may be in flight, or when nothing was launched.
        """
        start_time = time.perf_counter()
        outputs = self._abort_other_versions()
        step = self._launch_step(outputs)
        while self._encoder_cache and self._encoder_cache.failures:
            request_id, error = self._encoder_cache.failures.pop()
            self.abort_request(request_id)
            outputs.append(TokenOutput(request_id, None, finish_reason="error", error=error))
        if self._in_flight and (not step or len(self._in_flight) >= self._max_in_flight):
            outputs += self._collect_step()
        if step and self.runner.async_scheduling:
            # Drafting needs a sequence's tokens on the host. So the step is collected now, or else a sequence that
            # drafts could be scheduled only in every other step.
            while self._in_flight and any(seq.draft.is_active for seq in step.sampling_seqs):
                outputs += self._collect_step()
        self._counters = self._counters.plus(_count_step(step, time.perf_counter() - start_time))
        is_idle = not (step or outputs or self._in_flight)
        if is_idle and self._is_waiting_for_inputs():
            # Spinning here would keep the GIL from the thread that is loading pages or encoding an image.
            time.sleep(_IDLE_SLEEP_SECONDS)
        return outputs

    def _abort_other_versions(self) -> list[TokenOutput]:
        """Removes the sequences that are pinned to another weight version, and returns their last outputs.

        A paused engine removes none, since it may have their version by the time that it resumes.
        """
        if self.paused:
            return []
        version = self.weight_version
        seqs = [seq for seq in self._pinned_seqs if seq.request.weight_version != version]
        for seq in seqs:
            self._remove(seq)
        return [TokenOutput(seq.request.id, None, finish_reason="abort", weight_version=version) for seq in seqs]

    def _create_cache(self) -> KVCacheManager:
        """Returns an empty cache manager with the pools that this model needs."""
        runner = self.runner
        memory = runner.kv_memory
        page_size = self.backend.page_size
        long_context = self.model_config.long_context
        hybrid: HybridCache | None = None
        if memory.spec.is_recurrent:
            hybrid = RecurrentStateCache(memory.num_hybrid_pages, page_size, self._kv_events)
        elif memory.spec.sliding_window:
            hybrid = SlidingWindowCache(
                memory.num_hybrid_pages, page_size, memory.spec.num_resume_pages, self._kv_events
            )
        query_slots = None
        if sparsity := long_context.sparse_attention:
            query_slots = QuerySlots(runner.capacity.num_query_slots, page_size, sparsity.selector.needs_saved_queries)
        arguments = (memory.num_pages, page_size, runner.model_hash, self._kv_events, hybrid, query_slots)
        if long_context.blend:
            return BlendCacheManager(*arguments, self.model_config.start_token_id)
        return KVCacheManager(*arguments)

    def _is_waiting_for_inputs(self) -> bool:
        if self.kv_loads.in_flight:
            return True
        return any(seq.wait_reason() is WaitReason.INPUTS for seq in self._scheduler.resident)

    @profile_range("schedule")
    def _schedule(self) -> Step | None:
        return self._scheduler.schedule()

    def _launch_step(self, outputs: list[TokenOutput]) -> Step | None:
        """Schedules a step, starts it on every rank, and returns it. Returns None if there is nothing to run.

        If the previous step has to be collected before this one can sample, its outputs are added to `outputs`.
        """

        def before_sampling() -> None:
            """Brings the previous step's tokens to the host if sampling needs them. The forward pass runs meanwhile."""
            if step and any(seq.needs_last_token for seq in step.sampling_seqs):
                outputs.extend(self._collect_step())

        step = None if self.paused else self._schedule()
        # This builds the ranks' input. With data parallelism it first agrees on the step with the other engines.
        worker_input = self._dp_sync.agree_on_step(step.batch if step else None, self._num_changes_requested)
        if not worker_input:
            return step
        # With nothing scheduled, the step still runs: to apply staged changes, or for another data-parallel engine.
        step = step or Step(worker_input.batch, [], [])
        if not self._in_flight:
            self._step_start_time = time.perf_counter()
        wait_for_result = self.runner.launch(step, worker_input.with_step_inputs(step), before_sampling)
        self._in_flight.append(_InFlightStep(step, wait_for_result, []))
        for row, seq in enumerate(step.sampling_seqs):
            seq.expect_token(row if self.runner.async_scheduling else None)
        return step

    @profile_range("accept")
    def _collect_step(self) -> list[TokenOutput]:
        """Waits for the oldest step in flight, and returns its outputs."""
        step, wait_for_result, callbacks = self._in_flight.popleft()
        result = wait_for_result()
        now = time.perf_counter()
        seconds = now - self._step_start_time
        self._step_start_time = now
        if step.blend_probe:
            step.blend_probe.on_result(result.blend_deviations)
        else:
            self.kv_loads.record_step(len(step.batch.tokens), seconds)
            self.speculator.record_step(step, seconds)
        for callback in callbacks:
            callback()
        for chunk, logprobs in zip(step.prompt_logprob_chunks, result.prompt_logprobs, strict=True):
            chunk.seq.prompt_logprobs.values += logprobs
            self.cache.routed_experts.record(chunk.seq, chunk.prompt_logprob_positions.start, logprobs)
        return self._accept_tokens(step, result)

    def _accept_tokens(self, step: Step, result: StepResult) -> list[TokenOutput]:
        """Appends each sequence's sampled token, and returns the outputs.

        With speculation, a sequence also gets the token that was sampled after each draft token that proved right.
        """
        outputs = []
        pooled_outputs = result.pooled or [b""] * len(step.sampling_seqs)
        for sampled_seq, (token, logprob), pooled in zip(
            step.sampling_seqs, result.sampled, pooled_outputs, strict=True
        ):
            # `sampled_seq` is a real sequence, or a copy of one that ends in draft tokens. `seq` is the real one.
            seq = sampled_seq.draft.parent or sampled_seq
            if seq.constraints.discard_sample:  # its grammar's mask came too late, so the token is sampled again
                self.cache.rewind(seq)
                continue
            if self._scheduler.sequences.get(seq.request.id) is not seq:
                # The sequence has stopped or been aborted since this step was launched, so its token is dropped. The
                # step may have written KV to pages that were freed meanwhile. That is harmless: the device runs steps
                # in order, so the pages' next owner writes after this step.
                continue
            if sampled_seq is not seq:
                if not seq.matches_draft(sampled_seq):
                    continue
                self.speculator.num_accepted_tokens += 1
            if logprob and logprob.routed_experts and token >= 0:
                self.cache.routed_experts.record(seq, len(seq.tokens) - 1, [logprob])
            output = seq.accept_token(token, logprob)
            output.weight_version = self.weight_version
            output.pooled = pooled
            outputs.append(output)
            if output.finish_reason:
                self.cache.commit_draft_tokens(seq)
                self._remove(seq)
        for seq in step.sampling_seqs:
            if seq.draft.parent:
                self.cache.commit_draft_tokens(seq.draft.parent)
        return outputs

    def _remove(self, seq: Sequence) -> None:
        self._scheduler.remove(seq)
        self._pinned_seqs.pop(seq, None)
        if seq.constraints.grammar:
            seq.constraints.grammar.is_closed = True
        # A sequence that still waits for its adapter is in no step. Any other keeps its adapter's slot until the steps
        # in flight, which may read that slot, have ended.
        if seq.inputs.lora_slot is None:
            self.lora_slots.release(seq)
        elif seq.request.adapter:
            self.call_after_in_flight_steps(lambda: self.lora_slots.release(seq))

    def stats(self) -> EngineStats:
        """Returns the engine's present load, and its counters since start-up."""
        scheduler = self._scheduler
        cache = self._scheduler.cache
        return EngineStats(
            running=len(scheduler.resident),
            waiting=len(scheduler.sequences) - len(scheduler.resident),
            kv_usage=max(1 - pool.num_free_pages / pool.num_pages for pool in cache.allocators),
            kv_pages=cache.num_pages,
            page_size=cache.page_size,
            preemptions=scheduler.num_preemptions,
            work=self._counters,
            drafts=self.speculator.stats,
        )


def _count_step(step: Step | None, seconds: float) -> StepCounters:
    if not step or not step.batch.tokens:
        return StepCounters(seconds=seconds)
    batch = step.batch
    return StepCounters(1, len(batch.tokens), batch.page_starts[-1], seconds, len(batch.outputs), sum(batch.positions))
