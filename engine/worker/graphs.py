"""Captures a rank's forward passes as graphs over its present KV pools, and picks the one that a step needs."""

import functools

import numpy as np
from torch import Tensor

from shoal.engine.distributed.worker_input import WorkerInput
from shoal.engine.speculation.draft_runner import DraftRunner
from shoal.engine.worker.kv_pool import KVPool
from shoal.kernels.batch import Batch, Capacity
from shoal.kernels.interface.device import ReplayFn
from shoal.kernels.replay import BucketedReplay, run_eagerly
from shoal.models.long_context.blend import probe_key_deviation
from shoal.models.model import Model


class GraphRunner:
    """Runs a step's forward pass, as a captured graph where it can and eagerly otherwise."""

    def __init__(
        self,
        model: Model,
        draft_runner: DraftRunner,
        pools: list[KVPool],
        capacity: Capacity,
        in_flight_tokens: Tensor,
        eager: bool,
        has_lora: bool,
    ) -> None:
        """Captures the forward pass, unless `eager` is set.

        With `has_lora` there are two passes, with and without the LoRA kernels, so that a step without adapters does
        not pay for those kernels.
        """
        backend = model.backend
        caches = [pool.caches for pool in pools]
        self._draft_runner = draft_runner
        self._blend_probe = functools.partial(probe_key_deviation, model, [caches[0], {}])
        self._backend = backend

        def capture(with_lora: bool) -> ReplayFn:
            def forward(batch: Batch[Tensor]) -> Tensor:
                logits = model(backend.resolve_pending_tokens(batch.tokens, in_flight_tokens), batch, caches, with_lora)
                if backend.captures_torch:
                    draft_runner.after_target_forward(batch.slots)
                return logits

            if eager or (with_lora and not backend.captures_adapters):
                return functools.partial(run_eagerly, backend, forward)
            return backend.capture(forward, capacity)

        self._forwards = [capture(False), capture(True)] if has_lora else [capture(False)]
        # The drafter is captured last. Only the leader has one, and the other ranks would have to wait for it in the
        # captures above, which all ranks run together.
        draft_runner.capture_graphs(caches)

    def run(self, worker_input: WorkerInput) -> Tensor:
        """Queues the step's forward pass and returns its logits, or for a Blend probe each token's deviation."""
        if worker_input.blend_sources:
            return self._blend_probe(worker_input.batch, worker_input.blend_sources)
        forward = self._forwards[worker_input.has_lora]
        if isinstance(forward, BucketedReplay):
            logits = forward(worker_input.batch, worker_input.shape)
        else:
            logits = forward(worker_input.batch)
        # A backend that can capture torch calls has run `after_target_forward` inside `forward` already.
        if not self._backend.captures_torch:
            self._draft_runner.after_target_forward(self._backend.upload(np.array(worker_input.batch.slots, np.int32)))
        return logits
