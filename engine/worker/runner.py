"""One rank's part of the model and its KV pool, on a device: runs the orders of its lane's leader."""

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
from shoal.models.speculation.config import read_draft_config
from shoal.models.speculation.networks import load_draft_network


class ModelRunner:
    def __init__(
        self, config: EngineConfig, backend: Backend | None, host_share: tuple[int, int], rendezvous: Rendezvous | None
    ) -> None:
        """`place` is as for `Backend.share_host`. It comes first, so that the weights land near their threads."""
        self.model_config = card = read_model_config(config)
        spec, draft = card.spec, read_draft_config(config, card)
        extras = spec.required_extras | card.quant_plan.required_extras | card.long_context.required_extras
        extras |= draft.spec.required_extras | draft.quant_plan.required_extras if draft else set()
        self.backend = backend = backend or open_device(
            config, spec.dtype, spec.head_size, not spec.encoder, extras, draft.spec.head_size if draft else 0
        )
        backend.assign_host_cores(*host_share)
        table = math.ceil(card.max_model_len / backend.page_size)
        self.capacity = Capacity(_step_rows(config, card, backend), config.max_num_seqs, table)
        self.parallel_state = group = ParallelState(config, spec, backend, self.capacity, rendezvous)
        self.numerics = backend.numerics + group.layout.numerics_suffix + card.quant_plan.numerics
        self.why_not_deterministic = None if backend.invariant else backend.why_not_invariant
        # Whether a step may name tokens that are still on the device.
        wanted = backend.asynchronous if config.async_scheduling is None else config.async_scheduling
        self.async_scheduling = wanted and group.layout.pp_size == 1
        self.attention_breakeven = attention_breakeven_position(spec)
        self.step_times = StepTimeEstimator(self.attention_breakeven, group.layout.pp_size + self.async_scheduling)
        self._staged: deque[tuple[Callable[[], None], Future[float]]] = deque()
        self._commits = 0
        self.lora_budget_bytes = adapter_budget_bytes(config, spec, backend.dtype.itemsize)

        offload = int(config.cpu_offload_gb * 2**30)
        self.model, content = load_model(
            card,
            replace(group.ctx, quant_plan=card.quant_plan),
            self.capacity.rows,
            offload,
            group.all_gather_object,
            draft.aux_layers if draft else (),
        )
        apply_long_context(self.model, card.long_context, self.capacity)
        self.set_weights_hash(content)
        self._eager = (
            config.enforce_eager
            or self.model.requires_eager
            or (group.uses_torch_collectives and not backend.captures_torch)
        )
        if config.has_mixed_layouts and not card.weights_hash:
            self.kv_compat_hash = kv_compat_hash(
                self.model, hash_tensors(card.headers, group.rank, group.layout.world_size, group.all_gather_object)
            )
        self._in_flight = torch.zeros(self.capacity.sequences, dtype=torch.int32, device=backend.device)
        self.drafter: LearnedDrafter | None = None
        if draft and group.layout.is_leader(group.rank):
            net = load_draft_network(draft, card, self.model, self.capacity.rows)
            self.drafter = LearnedDrafter(net, self.capacity, config.enforce_eager, self.model.shard.num_active_params)
        self.draft_runner = self.drafter or DraftRunner()
        self.min_step_seconds = 0.0  # known where there is a rehearsal
        self.kv_memory = KVMemory(card, self.model, self.draft_runner, self.capacity)
        self.lora_budget_bytes = self.kv_memory.allocate_pools(
            config.kv_cache_memory_bytes, self.lora_budget_bytes, group, self._rehearse
        )
        self._passes: GraphRunner | None = self._capture()
        self._restores: dict[str, Callable[[], None]] = {}  # for each part that is asleep
        self.model.end_warmup()

    def set_weights_hash(self, content: bytes) -> None:
        # In this order, since another thread takes a new hash as the sign of both.
        self.kv_compat_hash, self.model_hash = kv_compat_hash(self.model, content), hash_model(self.model, content)

    def check_lora_size(self, numbers: int) -> None:
        check_adapter_size(numbers, self.lora_budget_bytes, self.backend.dtype.itemsize)

    def stage_change(self, change: Callable[[], None]) -> Future[float]:
        """From any thread. The change is made just before the first step whose order counts it, which is the
        same step on every rank. The future then gives the seconds that it took."""
        self._staged.append((change, made := Future[float]()))
        return made

    def set_asleep(self, parts: Set[MemoryTag]) -> None:
        """As a staged change. Those parts give back their memory, and the others have it again, without its
        content. No step can run until all are awake."""
        memory = {"weights": self.model.weight_tensors(), "kv_cache": self.kv_memory.tensors(), "cuda_graph": []}
        if parts:
            self._passes = None
            self.draft_runner.release_graphs()
            self.kv_memory.set_usable(False)
        for part in parts - self._restores.keys():
            self._restores[part] = self.backend.release(memory[part])
        for woken in self._restores.keys() - parts:
            self._restores.pop(woken)()
        if not (parts or self._passes):
            self._passes = self._capture()
            self.kv_memory.set_usable(True)

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], object]:
        """As `Model.plan_refill`."""
        refills = [own.prepare_reload(checkpoint, changed) for own in (self.model, self.draft_runner)]
        return lambda: [refill() for refill in refills]

    def execute(self, order: WorkerInput) -> Tensor:
        """Queues the forward pass on the device. An order may have only commits, and no rows."""
        while self._commits < order.num_commits:
            (change, made), began = self._staged.popleft(), time.perf_counter()
            change()
            self._commits += 1
            made.set_result(time.perf_counter() - began)
        if not order.batch.tokens:
            return torch.empty(0, 0)
        self.step_times.recent_batches.append(order.batch)
        if self.async_scheduling:
            self.parallel_state.broadcast_sampled_tokens(self._in_flight)
        assert self._passes
        return self._run(self._passes, order)

    def launch(self, step: Step, order: WorkerInput, meanwhile: Callable[[], object]) -> Callable[[], StepResult]:
        """For a leader. Starts the step on the whole lane, and gives a way to wait for its result. `meanwhile` is
        called before the sampling is queued."""
        if self.parallel_state.broadcast:
            self.parallel_state.broadcast.send(order.pack())
        if self.parallel_state.layout.pp_size > 1 and not self.backend.asynchronous:
            # Ours is the last stage. Waiting here for the others would keep the next step from them.
            return lambda: self._sample(step, self.execute(order))()
        logits = self.execute(order)
        meanwhile()
        return self._sample(step, logits)

    @profile_range("forward")
    def _run(self, passes: GraphRunner, order: WorkerInput) -> Tensor:
        border = self.model.intermediate_tensors[: len(order.batch.tokens)]
        self.model.prepare_step(order.batch, order.images)
        self.parallel_state.recv_intermediate_tensors(border)
        logits = passes.run(order)
        self.parallel_state.send_intermediate_tensors(border)
        return logits

    @profile_range("sample")
    def _sample(self, step: Step, logits: Tensor) -> Callable[[], StepResult]:
        return compute_step_result(step, logits, self.model_config, self.model, self._in_flight)

    def _capture(self) -> GraphRunner:
        adapters = bool(self.lora_budget_bytes)
        capacity = replace(self.capacity, max_graph_tokens=self.parallel_state.max_graph_tokens)
        return GraphRunner(
            self.model, self.draft_runner, self.kv_memory.pools, capacity, self._in_flight, self._eager, adapters
        )

    def _rehearse(self) -> object:
        """All ranks do the same. Returns what holds their memory."""
        passes, rehearsal = self._capture(), Warmup(self.model_config, self.capacity, self.backend.page_size)
        self.parallel_state.all_gather_object(
            None
        )  # the leader's drafter may compile for longer than a collective would wait

        def run(step: Step, adapted: bool = False) -> float:
            began = time.perf_counter()
            logits = self._run(passes, WorkerInput(step.batch, has_lora=adapted).with_step_inputs(step))
            if self.parallel_state.layout.is_leader(self.parallel_state.rank):
                self._sample(step, logits)()
            return time.perf_counter() - began

        steps = rehearsal.steps()
        for step in steps:
            run(step)
            if self.lora_budget_bytes and self.backend.captures_adapters:
                run(step, adapted=True)
        for step in rehearsal.blend_probe_steps():
            run(step)
        self.min_step_seconds = min(run(rehearsal.smallest_step()) for _ in range(2))
        self.step_times.calibrate(self.min_step_seconds, steps[0].batch, run(steps[0]))  # it is compiled by now
        self.draft_runner.warm_up(rehearsal)
        return passes


def _step_rows(config: EngineConfig, card: ModelConfig, ops: Backend) -> int:
    least = card.max_model_len if card.spec.needs_whole_prompt else 1
    if (config.max_num_batched_tokens or least) < least:
        raise StartupError(
            f"this model takes a text in one step, so --max-num-batched-tokens must be at least its context of {least}"
        )
    return config.max_num_batched_tokens or max(ops.default_max_num_batched_tokens, least)
