"""One rank's part of the model and its KV pool, on a device: runs the orders of its lane's leader."""

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Set
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shoal.configs.engine import EngineConfig, StartupError
from shoal.engine import sampler
from shoal.engine.group import Group, Meeting
from shoal.engine.marks import marked
from shoal.engine.order import Order
from shoal.engine.passenger import Passenger
from shoal.engine.pool import Pool
from shoal.engine.processors import Rows
from shoal.engine.rehearsal import Rehearsal
from shoal.engine.request import Part
from shoal.engine.sizing import Appetite
from shoal.engine.speculation.learned import LearnedDrafter
from shoal.engine.step import Result, Step
from shoal.kernels.backend import Backend, Replay
from shoal.kernels.batch import Batch, Capacity, padded
from shoal.kernels.devices import open_device
from shoal.kernels.replay import BucketedReplay, run_eagerly
from shoal.models.adapter_file import adapter_budget, check_size
from shoal.models.card import ModelCard, read_card
from shoal.models.checkpoint import Checkpoint, hash_tensors
from shoal.models.drafting.card import read_draft
from shoal.models.drafting.nets import load_net
from shoal.models.loader import apply_methods, hash_kin, hash_model, load_model
from shoal.models.long.blend import probe

# Of the pools, in times the weights' bytes and in bytes: a replica that replaces another must start soon.
_TOUCHED, _MOST_TOUCHED = 4, 2 << 30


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
        # Whether a step may name tokens that are still on the device.
        wanted = ops.asynchronous if config.async_scheduling is None else config.async_scheduling
        self.overlaps = wanted and group.layout.stages == 1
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
        self.drafter = Passenger()
        if draft and group.layout.leads(group.rank):
            net = load_net(draft, card, self.model, self.capacity.rows)
            self.drafter = LearnedDrafter(net, self.capacity, config.enforce_eager, self.model.shard.active_weights)
        self.least_step_seconds = 0.0  # known where there is a rehearsal
        self._size_pools(config.kv_cache_memory_bytes)
        self._forwards = self._over(self.pools)
        self._restores: dict[str, Callable[[], None]] = {}  # for each part that is asleep
        if self.model.experts:
            self.model.experts.counts.zero_()

    def _size_pools(self, wanted: int | None) -> None:
        ops, card, group = self.ops, self.card, self.group
        on_host = card.methods.sparsity.offload if card.methods.sparsity else 0
        plain, annex = (pool.page_bytes for pool in self._new_pools(1, 1))
        main = (0 if on_host else plain) + (self.model.sparse.page_bytes if self.model.sparse else 0)
        main += sum(page.nbytes for page in self.drafter.memory())
        kind = (self.model.shard.spec.shed_window * ops.sheds, bool(card.spec.recurrent))
        limits = (card.context, self.capacity.sequences, self.capacity.rows, card.methods.contexts_held)
        self.appetite = appetite = Appetite(ops.page_size, main, annex, *kind, *limits)
        room = ops.kv_room(self._rehearse)
        aside = 0 if ops.device.type == "cpu" else self.adapter_bytes  # host memory is taken only as adapters come
        usual = min(appetite.usual(room.usual), room.most) if ops.device.type == "cpu" else room.usual - aside
        pool = appetite.budget(wanted, usual, room.most)
        if aside:
            self.adapter_bytes = max(1, min(aside, *group.gather(room.most - pool)))
        self.annex_pages: int = min(group.gather(appetite.annex_pages(pool)))
        pages, self.slots = appetite.pages(pool, self.annex_pages), 0  # as in `Near`
        if on_host:
            pages, self.slots = appetite.offloaded(pool, self.annex_pages, on_host, plain)
        self.pages: int = min(group.gather(pages))
        self.pools = self._new_pools(self.pages, self.annex_pages, self.slots)  # the main one, and the annex

    def touch_pools(self) -> None:
        """For a new server. A page's first write can take a sixth as long as computing it, so that is done ahead."""
        if size := sum(cache.nbytes for pool in self.pools for cache in pool.caches.values()):
            share = min(size, _TOUCHED * self.model.weight_bytes(), _MOST_TOUCHED) / size
            for cache in (cache for pool in self.pools for cache in pool.caches.values()):
                self.ops.touch(cache[: int(share * len(cache))])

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
        memory = {"weights": self.model.weight_memory(), "kv_cache": self.kv_memory(), "cuda_graph": []}
        if parts:
            self._forwards = []
            self.drafter.rest()
            for pool in self.pools:
                pool.set_usable(False)
        for part in parts - self._restores.keys():
            self._restores[part] = self.ops.release(memory[part])
        for woken in self._restores.keys() - parts:
            self._restores.pop(woken)()
        if not (parts or self._forwards):
            self._forwards = self._over(self.pools)
            for pool in self.pools:
                pool.set_usable(True)

    def kv_memory(self) -> list[Tensor]:
        summed = self.model.sparse.memory() if self.model.sparse else []
        return [cache for pool in self.pools for cache in pool.caches.values()] + self.drafter.memory() + summed

    def plan_refill(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], object]:
        """As `Model.plan_refill`."""
        refills = [own.plan_refill(checkpoint, changed) for own in (self.model, self.drafter)]
        return lambda: [refill() for refill in refills]

    def wait(self) -> None:
        """As `Pool.wait`."""
        self.pools[0].wait()

    def run(self, order: Order) -> Tensor:
        """Queues the forward pass on the device. An order may have only commits, and no rows."""
        while self._commits < order.commits:
            (change, made), began = self._staged.popleft(), time.perf_counter()
            change()
            self._commits += 1
            made.set_result(time.perf_counter() - began)
        if not order.batch.tokens:
            return torch.empty(0, 0)
        if self.model.experts:
            self.model.experts.tend()
        if self.overlaps:
            self.group.share_tokens(self._in_flight)
        return self._run(self._forwards[order.adapted], order)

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
    def _run(self, forward: Replay, order: Order) -> Tensor:
        batch, border = order.batch, self.model.border[: len(order.batch.tokens)]
        self.model.look(batch, order.sights)
        if isinstance(forward, BucketedReplay) and order.decode_rows is not None:
            # The lanes replay graphs of one size, or none does.
            if order.decode_rows:
                batch = padded(batch, order.decode_rows)
            else:
                forward = forward.eagerly
        if order.sources:
            forward = functools.partial(probe, self.model, [self.pools[0].caches, {}], sources=order.sources)
        self.group.receive_stream(border)
        logits = forward(batch)
        self.group.send_stream(border)
        if not order.sources:
            self.drafter.observe(order.batch)
        return logits

    @marked("sample")
    def _sample(self, step: Step, logits: Tensor) -> Callable[[], Result]:
        if step.probe:
            moved = self.ops.download(logits)
            return lambda: Result([], [], probed=moved())
        if self.card.spec.pooler:
            return sampler.pool(step, logits, self.model)
        logits = logits[:, : self.card.vocab_size]
        row, scores = len(step.sampling), []
        for chunk in step.scoring:
            following = self.ops.upload(np.asarray(chunk.seq.tokens[chunk.scored.start + 1 : chunk.scored.stop + 1]))
            alternatives = [chunk.seq.request.sampling.prompt_logprobs or 0] * len(chunk.scored)
            scores.append(sampler.score(self.ops, logits[row : row + len(chunk.scored)], following, alternatives))
            row += len(chunk.scored)
        tokens = sampler.sample(logits[: len(step.sampling)], Rows(step.sampling, self.ops, self._in_flight))
        experts = sampler.report_experts(step, self.model)
        return lambda: experts(Result(tokens(), [wait() for wait in scores]))

    def _new_pools(self, pages: int, annex_pages: int, slots: int = 1) -> list[Pool]:
        self.drafter.allocate(pages)
        if sparse := self.model.sparse:
            sparse.allocate(pages, slots)
        main, annex = self.model.cache_layouts
        return [Pool(self.ops, pages, main, sparse), Pool(self.ops, annex_pages, annex)]

    def _over(self, pools: list[Pool]) -> list[Replay]:
        """The forward pass; and a second for steps with adapters, so that the others pay nothing for those."""
        ops, model, in_flight = self.ops, self.model, self._in_flight
        self.drafter.wake()

        def capture(adapted: bool) -> Replay:
            def forward(batch: Batch[Tensor]) -> Tensor:
                return model(ops.feed(batch.tokens, in_flight), batch, [pool.caches for pool in pools], adapted)

            eager = self._eager or (adapted and not ops.captures_adapters)
            return functools.partial(run_eagerly, ops, forward) if eager else ops.capture(forward, self.capacity)

        return [capture(False), capture(True)] if self.adapter_bytes else [capture(False)]

    def _rehearse(self) -> object:
        """All ranks do the same. Returns what holds their memory."""
        self.pools = self._new_pools(1, 1)
        forwards, rehearsal = self._over(self.pools), Rehearsal(self.card, self.capacity, self.ops.page_size)

        def run(forward: Replay, step: Step) -> float:
            began = time.perf_counter()
            logits = self._run(forward, Order(step.batch).carrying(step))
            if self.group.layout.leads(self.group.rank):
                self._sample(step, logits)()
            return time.perf_counter() - began

        for step in rehearsal.steps():
            for forward in forwards if self.ops.captures_adapters else forwards[:1]:
                run(forward, step)
        for step in rehearsal.probes():
            run(forwards[0], step)
        self.least_step_seconds = min(run(forwards[0], rehearsal.least_step()) for _ in range(2))
        for seqs in rehearsal.crowds():
            self.drafter.rehearse(seqs)
        return forwards


def _step_rows(config: EngineConfig, card: ModelCard, ops: Backend) -> int:
    least = card.context if card.spec.whole else 1
    if (config.max_num_batched_tokens or least) < least:
        raise StartupError(
            f"this model takes a text in one step, so --max-num-batched-tokens must be at least its context of {least}"
        )
    return config.max_num_batched_tokens or max(ops.step_rows, least)
