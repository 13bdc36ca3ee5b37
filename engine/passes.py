"""The ways in which a rank takes rows through its model, captured over the pools that it has now."""

import functools

from torch import Tensor

from shoal.engine.order import Order
from shoal.engine.passenger import Passenger
from shoal.engine.pool import Pool
from shoal.kernels.backend import Replay
from shoal.kernels.batch import Batch, Capacity, padded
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
        passenger.wake()

        def capture(adapted: bool) -> Replay:
            def forward(batch: Batch[Tensor]) -> Tensor:
                return model(ops.feed(batch.tokens, in_flight), batch, caches, adapted)

            if eager or (adapted and not ops.captures_adapters):
                return functools.partial(run_eagerly, ops, forward)
            return ops.capture(forward, capacity)

        self._forwards = [capture(False), capture(True)] if adapters else [capture(False)]

    def run(self, order: Order) -> Tensor:
        if order.sources:
            return self._probe(order.batch, order.sources)
        batch, forward = order.batch, self._forwards[order.adapted]
        if isinstance(forward, BucketedReplay) and order.decode_rows is not None:
            # The lanes replay graphs of one size, or none does.
            if order.decode_rows:
                batch = padded(batch, order.decode_rows)
            else:
                forward = forward.eagerly
        logits = forward(batch)
        self._passenger.observe(order.batch)
        return logits
