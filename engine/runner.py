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
from shoal.engine.effort import StepTimes, find_horizon
from shoal.engine.group import Group, Meeting
from shoal.engine.kv_memory import KvMemory
from shoal.engine.marks import marked
from shoal.engine.order import Order
from shoal.engine.passenger import Passenger
from shoal.engine.passes import Passes
from shoal.engine.readout import read_out
from shoal.engine.rehearsal import Rehearsal
from shoal.engine.request import Part
from shoal.engine.speculation.learned import LearnedDrafter
from shoal.engine.step import Result, Step
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Capacity
from shoal.kernels.devices import open_device
from shoal.models.adapter_file import adapter_budget, check_size
from shoal.models.card import ModelCard, read_card
from shoal.models.checkpoint import Checkpoint, hash_tensors
from shoal.models.drafting.card import read_draft
from shoal.models.drafting.nets import load_net
from shoal.models.loader import apply_methods, hash_kin, hash_model, load_model


class Runner:
    def __init__(
        self, config: EngineConfig, ops: Backend | None, place: tuple[int, int], meeting: Meeting | None
    ) -> None:
        """`place` is as for `Backend.share_host`. It comes first, so that the weights land near their threads."""
        self.card = card = read_card(config)
        spec, draft = card.spec, read_draft(config, card)
        extras = spec.extras | card.plan.extras | card.methods.extras
        extras |= draft.spec.extras | draft.plan.extras if draft else set()
        self.ops = ops = ops or open_device(
            config, spec.dtype, spec.head_size, not spec.encoder, extras, draft.spec.head_size if draft else 0
        )
        ops.share_host(*place)
        table = math.ceil(card.context / ops.page_size)
        self.capacity = Capacity(_step_rows(config, card, ops), config.max_num_seqs, table)
        self.group = group = Group(config, spec, ops, self.capacity, meeting)
        self.numerics = ops.numerics + group.layout.numerics + card.plan.numerics
        self.why_not_deterministic = None if ops.invariant else ops.why_not_invariant
        # Whether a step may name tokens that are still on the device.
        wanted = ops.asynchronous if config.async_scheduling is None else config.async_scheduling
        self.overlaps = wanted and group.layout.stages == 1
        self.horizon = find_horizon(spec)
        self.step_times = StepTimes(self.horizon, group.layout.stages + self.overlaps)
        self._staged: deque[tuple[Callable[[], None], Future[float]]] = deque()
        self._commits = 0
        self.adapter_bytes = adapter_budget(config, spec, ops.dtype.itemsize)

        offload = int(config.cpu_offload_gb * 2**30)
        self.model, content = load_model(
            card,
            replace(group.rig, plan=card.plan),
            self.capacity.rows,
            offload,
            group.gather,
            draft.taps if draft else (),
        )
        apply_methods(self.model, card.methods, self.capacity)
        self.name_weights(content)
        self._eager = config.enforce_eager or self.model.eager or (group.by_torch and not ops.captures_torch)
        if config.mixes_layouts and not card.content:
            self.kin = hash_kin(self.model, hash_tensors(card.headers, group.rank, group.layout.size, group.gather))
        self._in_flight = torch.zeros(self.capacity.sequences, dtype=torch.int32, device=ops.device)
        self.drafter: LearnedDrafter | None = None
        if draft and group.layout.leads(group.rank):
            net = load_net(draft, card, self.model, self.capacity.rows)
            self.drafter = LearnedDrafter(net, self.capacity, config.enforce_eager, self.model.shard.active_weights)
        self.passenger = self.drafter or Passenger()
        self.least_step_seconds = 0.0  # known where there is a rehearsal
        self.kv = KvMemory(card, self.model, self.passenger, self.capacity)
        self.adapter_bytes = self.kv.grow(config.kv_cache_memory_bytes, self.adapter_bytes, group, self._rehearse)
        self._passes: Passes | None = self._capture()
        self._restores: dict[str, Callable[[], None]] = {}  # for each part that is asleep
        self.model.begin()

    def name_weights(self, content: bytes) -> None:
        # In this order, since another thread takes a new hash as the sign of both.
        self.kin, self.model_hash = hash_kin(self.model, content), hash_model(self.model, content)

    def check_adapter(self, numbers: int) -> None:
        check_size(numbers, self.adapter_bytes, self.ops.dtype.itemsize)

    def stage(self, change: Callable[[], None]) -> Future[float]:
        """From any thread. The change is made just before the first step whose order counts it, which is the
        same step on every rank. The future then gives the seconds that it took."""
        self._staged.append((change, made := Future[float]()))
        return made

    def set_asleep(self, parts: Set[Part]) -> None:
        """As a staged change. Those parts give back their memory, and the others have it again, without its
        content. No step can run until all are awake."""
        memory = {"weights": self.model.weight_memory(), "kv_cache": self.kv.tensors(), "cuda_graph": []}
        if parts:
            self._passes = None
            self.passenger.rest()
            self.kv.set_usable(False)
        for part in parts - self._restores.keys():
            self._restores[part] = self.ops.release(memory[part])
        for woken in self._restores.keys() - parts:
            self._restores.pop(woken)()
        if not (parts or self._passes):
            self._passes = self._capture()
            self.kv.set_usable(True)

    def plan_refill(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], object]:
        """As `Model.plan_refill`."""
        refills = [own.plan_refill(checkpoint, changed) for own in (self.model, self.passenger)]
        return lambda: [refill() for refill in refills]

    def run(self, order: Order) -> Tensor:
        """Queues the forward pass on the device. An order may have only commits, and no rows."""
        while self._commits < order.commits:
            (change, made), began = self._staged.popleft(), time.perf_counter()
            change()
            self._commits += 1
            made.set_result(time.perf_counter() - began)
        if not order.batch.tokens:
            return torch.empty(0, 0)
        self.step_times.recent.append(order.batch)
        if self.overlaps:
            self.group.share_tokens(self._in_flight)
        assert self._passes
        return self._run(self._passes, order)

    def launch(self, step: Step, order: Order, meanwhile: Callable[[], object]) -> Callable[[], Result]:
        """For a leader. Starts the step on the whole lane, and gives a way to wait for its result. `meanwhile` is
        called before the sampling is queued."""
        if self.group.broadcast:
            self.group.broadcast.send(order.pack())
        if self.group.layout.stages > 1 and not self.ops.asynchronous:
            # Ours is the last stage. Waiting here for the others would keep the next step from them.
            return lambda: self._sample(step, self.run(order))()
        logits = self.run(order)
        meanwhile()
        return self._sample(step, logits)

    @marked("forward")
    def _run(self, passes: Passes, order: Order) -> Tensor:
        border = self.model.border[: len(order.batch.tokens)]
        self.model.look(order.batch, order.sights)
        self.group.receive_stream(border)
        logits = passes.run(order)
        self.group.send_stream(border)
        return logits

    @marked("sample")
    def _sample(self, step: Step, logits: Tensor) -> Callable[[], Result]:
        return read_out(step, logits, self.card, self.model, self._in_flight)

    def _capture(self) -> Passes:
        adapters = bool(self.adapter_bytes)
        capacity = replace(self.capacity, graph_rows=self.group.graph_rows)
        return Passes(self.model, self.passenger, self.kv.pools, capacity, self._in_flight, self._eager, adapters)

    def _rehearse(self) -> object:
        """All ranks do the same. Returns what holds their memory."""
        passes, rehearsal = self._capture(), Rehearsal(self.card, self.capacity, self.ops.page_size)
        self.group.gather(None)  # the leader's drafter may compile for longer than a collective would wait

        def run(step: Step, adapted: bool = False) -> float:
            began = time.perf_counter()
            logits = self._run(passes, Order(step.batch, adapted=adapted).carrying(step))
            if self.group.layout.leads(self.group.rank):
                self._sample(step, logits)()
            return time.perf_counter() - began

        steps = rehearsal.steps()
        for step in steps:
            run(step)
            if self.adapter_bytes and self.ops.captures_adapters:
                run(step, adapted=True)
        for step in rehearsal.probes():
            run(step)
        self.least_step_seconds = min(run(rehearsal.least_step()) for _ in range(2))
        self.step_times.calibrate(self.least_step_seconds, steps[0].batch, run(steps[0]))  # it is compiled by now
        self.passenger.rehearse(rehearsal)
        return passes


def _step_rows(config: EngineConfig, card: ModelCard, ops: Backend) -> int:
    least = card.context if card.spec.whole else 1
    if (config.max_num_batched_tokens or least) < least:
        raise StartupError(
            f"this model takes a text in one step, so --max-num-batched-tokens must be at least its context of {least}"
        )
    return config.max_num_batched_tokens or max(ops.step_rows, least)
