"""The ways in which a rank takes rows through its model, captured over the pools that it has now."""

import functools

import numpy as np
from torch import Tensor

from shoal.engine.order import Order
from shoal.engine.passenger import Passenger
from shoal.engine.pool import Pool
from shoal.kernels.backend import Replay
from shoal.kernels.batch import Batch, Capacity
from shoal.kernels.replay import BucketedReplay, run_eagerly
from shoal.models.long.blend import probe
from shoal.models.model import Model


class Passes:
    def __init__(
        self,
        model: Model,
        passenger: Passenger,
        pools: list[Pool],
        capacity: Capacity,
        in_flight: Tensor,
        eager: bool,
        adapters: bool,
    ) -> None:
        """With `adapters` there is a second forward pass, so that steps without any pay nothing for them."""
        ops, caches = model.ops, [pool.caches for pool in pools]
        self._passenger, self._probe = passenger, functools.partial(probe, model, [caches[0], {}])
        self._ops = ops

        def capture(adapted: bool) -> Replay:
            def forward(batch: Batch[Tensor]) -> Tensor:
                logits = model(ops.feed(batch.tokens, in_flight), batch, caches, adapted)
                if ops.captures_torch:
                    passenger.observe(batch.slots)
                return logits

            if eager or (adapted and not ops.captures_adapters):
                return functools.partial(run_eagerly, ops, forward)
            return ops.capture(forward, capacity)

        self._forwards = [capture(False), capture(True)] if adapters else [capture(False)]
        passenger.wake()  # last, since only the leader has one and the passes above wait for every rank

    def run(self, order: Order) -> Tensor:
        if order.sources:
            return self._probe(order.batch, order.sources)
        forward = self._forwards[order.adapted]
        logits = forward(order.batch, order.shape) if isinstance(forward, BucketedReplay) else forward(order.batch)
        if not self._ops.captures_torch:  # or else this is part of the pass
            self._passenger.observe(self._ops.upload(np.array(order.batch.slots, np.int32)))
        return logits
