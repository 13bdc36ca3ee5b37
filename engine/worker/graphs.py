"""The ways in which a rank takes rows through its model, captured over the pools that it has now."""

import functools

import numpy as np
from torch import Tensor

from shoal.engine.distributed.worker_input import WorkerInput
from shoal.engine.speculation.draft_runner import DraftRunner
from shoal.engine.worker.kv_pool import KVPool
from shoal.kernels.backend import ReplayFn
from shoal.kernels.batch import Batch, Capacity
from shoal.kernels.replay import BucketedReplay, run_eagerly
from shoal.models.long_context.blend import probe_key_deviation
from shoal.models.model import Model


class GraphRunner:
    def __init__(
        self,
        model: Model,
        passenger: DraftRunner,
        pools: list[KVPool],
        capacity: Capacity,
        in_flight: Tensor,
        eager: bool,
        adapters: bool,
    ) -> None:
        """With `adapters` there is a second forward pass, so that steps without any pay nothing for them."""
        ops, caches = model.backend, [pool.caches for pool in pools]
        self._passenger, self._probe = passenger, functools.partial(probe_key_deviation, model, [caches[0], {}])
        self._ops = ops

        def capture(adapted: bool) -> ReplayFn:
            def forward(batch: Batch[Tensor]) -> Tensor:
                logits = model(ops.feed(batch.tokens, in_flight), batch, caches, adapted)
                if ops.captures_torch:
                    passenger.after_target_forward(batch.slots)
                return logits

            if eager or (adapted and not ops.captures_adapters):
                return functools.partial(run_eagerly, ops, forward)
            return ops.capture(forward, capacity)

        self._forwards = [capture(False), capture(True)] if adapters else [capture(False)]
        passenger.capture_graphs()  # last, since only the leader has one and the passes above wait for every rank

    def run(self, order: WorkerInput) -> Tensor:
        if order.blend_sources:
            return self._probe(order.batch, order.blend_sources)
        forward = self._forwards[order.has_lora]
        logits = forward(order.batch, order.shape) if isinstance(forward, BucketedReplay) else forward(order.batch)
        if not self._ops.captures_torch:  # or else this is part of the pass
            self._passenger.after_target_forward(self._ops.upload(np.array(order.batch.slots, np.int32)))
        return logits
