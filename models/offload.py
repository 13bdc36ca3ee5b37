"""Weights that stay in host memory, and cross to the device just before they are used.

Experts go first, since a step needs only some of them. Whole layers follow if that is not enough.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from shoal.kernels.backend import Backend
from shoal.kernels.interface.lora import MoELoraBatch
from shoal.models.layers.expert_store import ExpertStore, ExpertWeights
from shoal.models.layers.linear import Linear
from shoal.models.quantization.plan import QuantPlan
from shoal.models.shard import ExpertPlacement, ModelShard, split_range

RERANK_STEPS = 256
_SWAPS = 4  # at most, each time
_LANDINGS = 2  # one layer is used while the next arrives

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class OffloadPlan:
    num_cold_experts: int  # experts in each sparse layer
    layers: list[int]
    num_freed_params: int  # weights, less the room that they land in


def plan_offload(shard: ModelShard, wanted: int) -> OffloadPlan:
    """Frees that many weights' room on the device, or as much as can be."""
    per_cold = max(0, len(shard.moe_layers) - 1) * shard.num_params_per_expert
    cold = min(shard.num_expert_slots, math.ceil(wanted / per_cold)) if per_cold else 0
    plan = OffloadPlan(cold, [], cold * per_cold)
    for count in range(_LANDINGS + 1, len(shard.layers) + 1):
        if plan.num_freed_params >= wanted:
            break
        # Spread out, so that the layers between them hide their copies.
        layers = [shard.layers[split_range(len(shard.layers), count, nth)[-1]] for nth in range(count)]
        sizes = [shard.num_layer_params(shard.spec.layers[index]) for index in layers]
        landings = sum(size for _, size in {(nth % _LANDINGS, size) for nth, size in enumerate(sizes)})
        plan = OffloadPlan(cold, layers, cold * per_cold + sum(sizes) - landings)
    return plan


class LayerOffload:
    def __init__(self, ops: Backend) -> None:
        self._ops = ops
        self._landings: dict[tuple[int, int, torch.Size], Tensor] = {}
        self._copies: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}  # (landing, host), for each block in order
        self._homes: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # the same, for each matrix

    def offload_layer(self, block: nn.Module) -> None:
        """Moves a loaded block's matrices to the host. It will find them in room that it shares with others."""
        turn, copies = len(self._copies) % _LANDINGS, []
        for nth, linear in enumerate(module for module in block.modules() if isinstance(module, Linear)):
            data = linear.matrix.data
            landing = self._landings.setdefault((turn, nth, data.shape), data)
            copies.append((landing, self._ops.host_like(data, len(data)).copy_(data)))
            linear.matrix, self._homes[linear] = replace(linear.matrix, data=landing), copies[-1]
        self._copies[block] = copies

    def write_back(self, module: nn.Module) -> None:
        """For a module that has just been loaded again."""
        if module in self._homes:
            landing, host = self._homes[module]
            host.copy_(landing)

    def prefetch_layers(self, blocks: Iterable[M]) -> Iterator[M]:
        """Each block when its weights are there. All copies end within the pass, so a graph can hold them."""
        coming, arriving = iter(self._copies.values()), deque[Callable[[], None]]()

        def send_for_next() -> None:
            if copies := next(coming, None):
                arriving.append(self._ops.aside(lambda: [to.copy_(host, non_blocking=True) for to, host in copies]))

        for _ in range(_LANDINGS):
            send_for_next()
        for block in blocks:
            if block in self._copies:
                arriving.popleft()()
            yield block
            if block in self._copies:
                send_for_next()


class TieredExpertStore(ExpertStore):
    """In each layer, the experts that the fewest steps need are cold: their cells are on the host. Those that
    a step does need are fetched while the others compute."""

    def __init__(self, ops: Backend, shard: ModelShard, plan: QuantPlan, cold: int) -> None:
        layers, hot = len(shard.moe_layers), shard.num_expert_slots - cold
        self._landing = layers * hot + shard.num_spare_cells
        self._on_host = self._landing + cold  # cells from here up
        super().__init__(ops, shard, plan, self._on_host)
        self._host = ops.host_like(self.pool.data, layers * cold + shard.num_spare_cells)
        device_cells, host_cells = np.arange(layers * hot), self._on_host + np.arange(layers * cold)
        self.cell_of[:] = np.hstack([device_cells.reshape(layers, hot), host_cells.reshape(layers, cold)])
        self.spare_cells = [
            first + i for first in (layers * hot, host_cells[-1] + 1) for i in range(shard.num_spare_cells)
        ]
        self._own_slots = ops.upload(self.first_slot + np.arange(shard.num_expert_slots, dtype=np.int32))
        self._landed = torch.empty_like(self.cells)  # each cold slot's cell once it has been fetched
        self._cold_slots, self._cold_cells = (self.cells.new_empty(layers, cold) for _ in range(2))
        self._needs = torch.zeros_like(self.cells)  # steps that needed each slot, lately
        self._steps, self._settled = 0, threading.Lock()  # held from a staging to its flip
        self._publish()

    def cell_tensor(self, cell: int) -> Tensor:
        return self._host[cell - self._on_host] if cell >= self._on_host else self.pool.data[cell]

    def load_expert(self, layer: int, slot: int, expert: ExpertWeights) -> None:
        self._write(self._landing, expert)
        self.cell_tensor(self.cell_of[layer, slot]).copy_(self.cell_tensor(self._landing))

    def compute(self, layer: int, x: Tensor, slots: Tensor, out: Tensor | None, updates: MoELoraBatch | None) -> Tensor:
        needed = (slots.flatten() == self._own_slots[:, None]).any(1)
        self._needs[layer] += needed
        chosen = torch.where(needed[self._cold_slots[layer]], self._cold_cells[layer], -1)
        arrival = self.backend.aside(lambda: self.backend.fetch(self._host, chosen, self.pool.data[self._landing :]))
        out = super().compute(layer, x, slots, out, updates)
        arrival()
        return self._run(self._landed[layer], x, slots, out, updates)

    def reset_counts(self) -> None:
        super().reset_counts()
        self._needs.zero_()
        self._steps = 0

    def before_step(self) -> None:
        self._steps += 1
        if self._steps % RERANK_STEPS == 0 and self._settled.acquire(blocking=False):
            self._rerank(self._needs.cpu().numpy().copy())
            self._needs //= 2
            self._settled.release()

    def stage_placement(self, placement: ExpertPlacement, bring: Callable[[np.ndarray], None]) -> Callable[[], None]:
        self._settled.acquire()
        flip = super().stage_placement(placement, bring)

        def flip_and_settle() -> None:
            flip()
            self._settled.release()

        return flip_and_settle

    def _rerank(self, needs: np.ndarray) -> None:
        """Swaps a layer's most needed cold expert with its least needed hot one, where that gains the most."""
        cold = self.cell_of >= self._on_host
        rising, falling = np.where(cold, needs, -np.inf), np.where(cold, np.inf, needs)
        gains, landing = rising.max(1) - falling.min(1), self.cell_tensor(self._landing)
        for layer in np.argsort(-gains)[:_SWAPS]:
            if gains[layer] > RERANK_STEPS / 8:
                slots = [rising[layer].argmax(), falling[layer].argmin()]
                on_host, on_device = map(self.cell_tensor, self.cell_of[layer, slots])
                landing.copy_(on_host)
                on_host.copy_(on_device)
                on_device.copy_(landing)
                self.cell_of[layer, slots] = self.cell_of[layer, slots[::-1]]
        self._publish()

    def _take_spare(self, like: int) -> int:
        cell = next(cell for cell in self.spare_cells if (cell >= self._on_host) == (like >= self._on_host))
        self.spare_cells.remove(cell)
        return cell

    def _publish(self) -> None:
        cold = self.cell_of >= self._on_host
        tables = [
            (self.cells, np.where(cold, -1, self.cell_of)),
            (self._landed, np.where(cold, self._landing + cold.cumsum(1) - 1, -1)),
            (self._cold_slots, cold.nonzero()[1]),
            (self._cold_cells, self.cell_of[cold] - self._on_host),
        ]
        for table, values in tables:
            table.copy_(self.backend.upload(values.astype(np.int32)).view_as(table))
