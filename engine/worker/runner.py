"""Runs one rank's part of the model on its device, for the steps that the engine's leader schedules."""

import math
import time
from collections import deque
from collections.abc import Callable, Set
from concurrent.futures import Future
from dataclasses import replace

import torch
from torch import Tensor

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.distributed.parallel_state import ParallelState, Rendezvous
from shoal.engine.distributed.worker_input import WorkerInput
from shoal.engine.profiling import profile_range
from shoal.engine.request import MemoryTag
from shoal.engine.speculation.draft_runner import DraftRunner
from shoal.engine.speculation.learned import LearnedDrafter
from shoal.engine.speculation.shared_kv import SharedKVDrafter
from shoal.engine.step import Step, StepResult
from shoal.engine.step_cost import StepTimeEstimator, attention_breakeven_position
from shoal.engine.worker.graphs import GraphRunner
from shoal.engine.worker.kv_memory import KVMemory
from shoal.engine.worker.outputs import compute_step_result
from shoal.engine.worker.warmup import Warmup
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Capacity
from shoal.kernels.devices import open_device
from shoal.models.config import ModelConfig, read_model_config
from shoal.models.loading.checkpoint import Checkpoint, hash_tensors
from shoal.models.loading.loader import apply_long_context, hash_model, kv_compat_hash, load_model
from shoal.models.lora.file import adapter_budget_bytes, check_adapter_size
from shoal.models.speculation.config import DraftConfig, read_draft_config
from shoal.models.speculation.networks import load_draft_network


class ModelRunner:
    """One rank's model, KV memory and captured graphs."""

    def __init__(
        self, config: EngineConfig, backend: Backend | None, host_share: tuple[int, int], rendezvous: Rendezvous | None
    ) -> None:
        """Starts the rank: opens the device, joins the other ranks, loads the weights, sizes the cache and captures.

        `host_share` is the rank's index among the ranks on its host, and their number.
        """
        self.model_config = read_model_config(config)
        draft_config = read_draft_config(config, self.model_config)
        self._staged_changes: deque[tuple[Callable[[], None], Future[float]]] = deque()
        self._num_changes_applied = 0  # a running total since start-up, like `WorkerInput.num_changes_due`
        # For each part of the memory that is asleep, the function that allocates it again.
        self._wake_functions: dict[str, Callable[[], None]] = {}
        self.min_step_seconds = 0.0  # the measured time of the smallest step; 0 on a device that needs no warm-up

        self.backend = backend or _open_backend(config, self.model_config, draft_config)
        self.backend.assign_host_cores(*host_share)  # before loading, so that the weights land near their threads
        self._join_ranks(config, rendezvous)
        self._load_model(config, draft_config)
        self._load_drafter(config, draft_config)
        self._allocate_kv_cache(config)
        self._graphs: GraphRunner | None = self._capture_graphs()
        self.model.end_warmup()

    def _join_ranks(self, config: EngineConfig, rendezvous: Rendezvous | None) -> None:
        """Fixes the size of a step, connects to the other ranks, and sets what follows from the parallel layout."""
        model_config = self.model_config
        backend = self.backend
        max_num_tokens = _max_num_batched_tokens(config, model_config, backend)
        max_pages_per_seq = math.ceil(model_config.max_model_len / backend.page_size)
        self.capacity = Capacity(max_num_tokens, config.max_num_seqs, max_pages_per_seq)
        self.parallel_state = ParallelState(config, model_config.spec, backend, self.capacity, rendezvous)
        layout = self.parallel_state.layout
        self.numerics = backend.numerics + layout.numerics_suffix + model_config.quant_plan.numerics
        self.why_not_deterministic = None if backend.invariant else backend.why_not_invariant
        # With asynchronous scheduling, a step may refer to tokens that are still on the device.
        wants_async = backend.asynchronous if config.async_scheduling is None else config.async_scheduling
        self.async_scheduling = wants_async and layout.pp_size == 1
        self.breakeven_position = attention_breakeven_position(model_config.spec)
        self.step_times = StepTimeEstimator(self.breakeven_position, layout.pp_size + self.async_scheduling)

    def _load_model(self, config: EngineConfig, draft_config: DraftConfig | None) -> None:
        """Loads this rank's shard of the target model, and computes the hashes that its KV is cached under."""
        model_config = self.model_config
        parallel = self.parallel_state
        self.lora_budget_bytes = adapter_budget_bytes(config, model_config.spec, self.backend.dtype.itemsize)
        offload_bytes = int(config.cpu_offload_gb * 2**30)
        self.model, weights_hash = load_model(
            model_config,
            replace(parallel.ctx, quant_plan=model_config.quant_plan),
            self.capacity.rows,  # the most tokens in a step
            offload_bytes,
            parallel.all_gather_object,
            draft_config.aux_layers if draft_config else (),
        )
        apply_long_context(self.model, model_config.long_context, self.capacity)
        self.set_weights_hash(weights_hash)
        if config.has_mixed_layouts and not model_config.weights_hash:
            # No weight manifest gave a hash of the weights, so `load_model` hashed the ranks' shards. Replicas with
            # other layouts must agree on `kv_compat_hash` to exchange KV, so it is derived from the whole tensors
            # instead.
            tensors_hash = hash_tensors(
                model_config.headers, parallel.rank, parallel.layout.world_size, parallel.all_gather_object
            )
            self.kv_compat_hash = kv_compat_hash(self.model, tensors_hash)
        cannot_capture = parallel.uses_torch_collectives and not self.backend.captures_torch
        self._eager = config.enforce_eager or self.model.requires_eager or cannot_capture
        # The tokens that the latest step sampled. They stay on the device, where the next step can read them.
        self._in_flight_tokens = torch.zeros(self.capacity.sequences, dtype=torch.int32, device=self.backend.device)

    def _load_drafter(self, config: EngineConfig, draft_config: DraftConfig | None) -> None:
        """Loads the draft model, if there is one and this rank is its engine's leader."""
        self.drafter: LearnedDrafter | None = None
        if draft_config and self.parallel_state.layout.is_leader(self.parallel_state.rank):
            draft_model = load_draft_network(draft_config, self.model_config, self.model, self.capacity.rows)
            num_target_params = self.model.shard.num_active_params
            drafter_class = SharedKVDrafter if draft_config.reads_target_kv else LearnedDrafter
            self.drafter = drafter_class(draft_model, self.capacity, config.enforce_eager, num_target_params)
        self.draft_runner = self.drafter or DraftRunner()

    def _allocate_kv_cache(self, config: EngineConfig) -> None:
        """Sizes and allocates the KV pools.

        On a GPU, the largest step and every graph first run on a cache of one page. The cache then takes what is left
        of `--gpu-memory-utilization`.
        """
        self.kv_memory = KVMemory(self.model_config, self.model, self.draft_runner, self.capacity)
        self.lora_budget_bytes = self.kv_memory.allocate_pools(
            config.kv_cache_memory_bytes, self.lora_budget_bytes, self.parallel_state, self._warm_up
        )

    def set_weights_hash(self, weights_hash: bytes) -> None:
        """Derives the hashes that KV is cached and exchanged under from the hash of the weights."""
        compat_hash = kv_compat_hash(self.model, weights_hash)
        model_hash = hash_model(self.model, weights_hash)
        # The order matters: another thread takes a new `model_hash` as the sign that both have changed.
        self.kv_compat_hash = compat_hash
        self.model_hash = model_hash

    def check_lora_size(self, num_params: int) -> None:
        """Raises an error if an adapter with that many parameters does not fit the memory set aside for adapters."""
        check_adapter_size(num_params, self.lora_budget_bytes, self.backend.dtype.itemsize)

    def stage_change(self, change: Callable[[], None]) -> Future[float]:
        """Queues a change to the model, and returns a future of the seconds that making it took. It is thread-safe.

        The change is made just before the first step whose `num_changes_due`, a running total of staged changes,
        includes it. That is the same step on every rank.
        """
        future = Future[float]()
        self._staged_changes.append((change, future))
        return future

    def set_asleep(self, parts: Set[MemoryTag]) -> None:
        """Releases the memory of `parts`, and allocates again any other part that was asleep. Its content is lost.

        It must run as a staged change. No step can run until all the parts are awake.
        """
        memory = {"weights": self.model.weight_tensors(), "kv_cache": self.kv_memory.tensors(), "cuda_graph": []}
        if parts:
            self._graphs = None
            self.draft_runner.release_graphs()
            self.kv_memory.set_usable(False)
        for part in parts - self._wake_functions.keys():
            self._wake_functions[part] = self.backend.release(memory[part])
        for awake_part in self._wake_functions.keys() - parts:
            self._wake_functions.pop(awake_part)()
        if not (parts or self._graphs):
            self._graphs = self._capture_graphs()
            self.kv_memory.set_usable(True)

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], object]:
        """Returns a function that loads the `changed` tensors from the checkpoint into the model and the drafter."""
        reload_model = self.model.prepare_reload(checkpoint, changed)
        reload_drafter = self.draft_runner.prepare_reload(checkpoint, changed)

        def reload() -> None:
            reload_model()
            reload_drafter()

        return reload

    def execute(self, worker_input: WorkerInput) -> Tensor:
        """Makes the staged changes that are due, queues the forward pass, and returns its logits.

        The batch is empty if the step exists only to apply staged changes.
        """
        while self._num_changes_applied < worker_input.num_changes_due:
            change, future = self._staged_changes.popleft()
            start_time = time.perf_counter()
            change()
            self._num_changes_applied += 1
            future.set_result(time.perf_counter() - start_time)
        if not worker_input.batch.tokens:
            return torch.empty(0, 0)
        self.step_times.recent_batches.append(worker_input.batch)
        if self.async_scheduling:
            self.parallel_state.broadcast_sampled_tokens(self._in_flight_tokens)
        assert self._graphs
        return self._forward(self._graphs, worker_input)

    def launch(
        self, step: Step, worker_input: WorkerInput, before_sampling: Callable[[], object]
    ) -> Callable[[], StepResult]:
        """Starts the step on all the engine's ranks, and returns a function that waits for its result.

        Only the leader calls it. `before_sampling` is called between queuing the forward pass and queuing the sampling.
        """
        if self.parallel_state.broadcast:
            self.parallel_state.broadcast.send(worker_input.pack())
        if self.parallel_state.layout.pp_size > 1 and not self.backend.asynchronous:
            # The leader is the last stage, so on a synchronous device its forward pass blocks until the earlier stages
            # are done. That pass is put off until the result is wanted, so that the next step can be sent to them
            # first.
            return lambda: self._sample(step, self.execute(worker_input))()
        logits = self.execute(worker_input)
        before_sampling()
        return self._sample(step, logits)

    @profile_range("forward")
    def _forward(self, graphs: GraphRunner, worker_input: WorkerInput) -> Tensor:
        intermediate_tensors = self.model.intermediate_tensors[: len(worker_input.batch.tokens)]
        self.model.prepare_step(worker_input.batch, worker_input.images)
        self.parallel_state.recv_intermediate_tensors(intermediate_tensors)
        logits = graphs.run(worker_input)
        self.parallel_state.send_intermediate_tensors(intermediate_tensors)
        return logits

    @profile_range("sample")
    def _sample(self, step: Step, logits: Tensor) -> Callable[[], StepResult]:
        return compute_step_result(step, logits, self.model_config, self.model, self._in_flight_tokens)

    def _capture_graphs(self) -> GraphRunner:
        has_lora = bool(self.lora_budget_bytes)  # a budget of 0 means that LoRA is off
        capacity = replace(self.capacity, max_graph_tokens=self.parallel_state.max_graph_tokens)
        return GraphRunner(
            self.model, self.draft_runner, self.kv_memory.pools, capacity, self._in_flight_tokens, self._eager, has_lora
        )

    def _warm_up(self) -> object:
        """Compiles and times the dummy steps, on all ranks together.

        Returns the graphs, so that their memory stays allocated while the caller measures what is left for the KV
        cache.
        """
        graphs = self._capture_graphs()
        warmup = Warmup(self.model_config, self.capacity, self.backend.page_size)
        # This is a barrier. The leader may spend long compiling its drafter, and without the barrier the other ranks
        # would time out in the collectives of their first step.
        self.parallel_state.all_gather_object(None)

        def run(step: Step, has_lora: bool = False) -> float:
            start_time = time.perf_counter()
            logits = self._forward(graphs, WorkerInput(step.batch, has_lora=has_lora).with_step_inputs(step))
            if self.parallel_state.layout.is_leader(self.parallel_state.rank):
                self._sample(step, logits)()
            return time.perf_counter() - start_time

        steps = warmup.steps()
        for step in steps:
            run(step)
            if self.lora_budget_bytes and self.backend.captures_adapters:
                run(step, has_lora=True)
        for step in warmup.blend_probe_steps():
            run(step)
        self.min_step_seconds = min(run(warmup.smallest_step()) for _ in range(2))
        # `steps[0]` is the largest step. It is timed on this later run, which includes no compiling.
        self.step_times.calibrate(self.min_step_seconds, steps[0].batch, run(steps[0]))
        self.draft_runner.warm_up(warmup)
        return graphs


def _open_backend(config: EngineConfig, model_config: ModelConfig, draft_config: DraftConfig | None) -> Backend:
    """Opens the device with the optional kernels that the target and the draft model need."""
    spec = model_config.spec
    extras = spec.required_extras | model_config.quant_plan.required_extras | model_config.long_context.required_extras
    draft_head_size = 0
    if draft_config:
        extras |= draft_config.spec.required_extras | draft_config.quant_plan.required_extras
        draft_head_size = draft_config.spec.head_size
    return open_device(config, spec.dtype, spec.head_size, not spec.encoder, extras, draft_head_size)


def _max_num_batched_tokens(config: EngineConfig, model_config: ModelConfig, backend: Backend) -> int:
    """Returns the most tokens in a step: the operator's setting, or else the device's default, or one whole image."""
    minimum = model_config.max_model_len if model_config.spec.needs_whole_prompt else 1
    if (config.max_num_batched_tokens or minimum) < minimum:
        raise StartupError(
            "this model takes a text in one step, "
            f"so --max-num-batched-tokens must be at least its context of {minimum}"
        )
    chosen = config.max_num_batched_tokens or max(backend.default_max_num_batched_tokens, minimum)
    return max(chosen, model_config.spec.min_step_tokens)
