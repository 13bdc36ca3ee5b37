"""Keeps weights in host memory, and copies them to the device just before they are used.

Experts are offloaded first, since a step needs only some of them. Whole layers follow if that is not enough. A *staging
buffer* is device memory that offloaded weights take turns to occupy.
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

RERANK_STEPS = 256  # between two chances for cold and resident experts to change places
_MAX_SWAPS = 4  # the most swaps in one reranking
_NUM_STAGING_BUFFERS = 2  # one layer is used while the next arrives

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class OffloadPlan:
    """Which of a rank's weights stay in host memory."""

    num_cold_experts: int  # offloaded experts in each MoE layer
    layers: list[int]  # the indices of the offloaded layers
    num_freed_params: int  # the offloaded parameters, less the staging buffers


def plan_offload(shard: ModelShard, num_params: int) -> OffloadPlan:
    """Returns a plan that frees the device memory of `num_params` parameters, or of as many as it can."""
    per_cold = max(0, len(shard.moe_layers) - 1) * shard.num_params_per_expert
    cold = min(shard.num_expert_slots, math.ceil(num_params / per_cold)) if per_cold else 0
    plan = OffloadPlan(cold, [], cold * per_cold)
    for count in range(_NUM_STAGING_BUFFERS + 1, len(shard.layers) + 1):
        if plan.num_freed_params >= num_params:
            break
        # The offloaded layers are evenly spaced, so that computing the layers between them hides their copies.
        layers = [shard.layers[split_range(len(shard.layers), count, number)[-1]] for number in range(count)]
        sizes = [shard.num_layer_params(shard.spec.layers[index]) for index in layers]
        staging_size = sum(
            size for _, size in {(number % _NUM_STAGING_BUFFERS, size) for number, size in enumerate(sizes)}
        )
        plan = OffloadPlan(cold, layers, cold * per_cold + sum(sizes) - staging_size)
    return plan


class LayerOffload:
    """Streams whole layers' matrices through staging buffers. Each is fetched two offloaded layers ahead of its use."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._staging_buffers: dict[tuple[int, int, torch.Size], Tensor] = {}
        # (staging, host) pairs, for each layer in order.
        self._layer_copies: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}
        self._matrix_copies: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # the (staging, host) pair of each `Linear`

    def offload_layer(self, layer: nn.Module) -> None:
        """Moves a loaded layer's matrices to the host, and points the layer at staging buffers that others share."""
        buffer_index = len(self._layer_copies) % _NUM_STAGING_BUFFERS
        copies = []
        for number, linear in enumerate(module for module in layer.modules() if isinstance(module, Linear)):
            data = linear.matrix.data
            staging = self._staging_buffers.setdefault((buffer_index, number, data.shape), data)
            copies.append((staging, self._backend.host_like(data, len(data)).copy_(data)))
            linear.matrix = replace(linear.matrix, data=staging)
            self._matrix_copies[linear] = copies[-1]
        self._layer_copies[layer] = copies

    def write_back(self, module: nn.Module) -> None:
        """Copies a module's matrix to the host, if it is offloaded. Call it right after loading the module again."""
        if module in self._matrix_copies:
            staging, host = self._matrix_copies[module]
            host.copy_(staging)

    def prefetch_layers(self, layers: Iterable[M]) -> Iterator[M]:
        """Yields each layer once its weights are on the device.

        All copies end within the pass, so a graph can hold them.
        """
        pending = iter(self._layer_copies.values())
        in_flight = deque[Callable[[], None]]()

        def start_next_copy() -> None:
            copies = next(pending, None)
            if copies:
                in_flight.append(
                    self._backend.aside(lambda: [to.copy_(host, non_blocking=True) for to, host in copies])
                )

        for _ in range(_NUM_STAGING_BUFFERS):
            start_next_copy()
        for layer in layers:
            if layer in self._layer_copies:
                in_flight.popleft()()
            yield layer
            if layer in self._layer_copies:
                start_next_copy()


class TieredExpertStore(ExpertStore):
    """An expert store that keeps each layer's least used experts, the *cold* ones, in host memory.

    A step fetches only the cold experts that its router chose, while the resident ones compute. Every `RERANK_STEPS`,
    the most needed cold experts change places with the least needed resident ones. Cells are numbered in this order:
    resident, spare, staging, and then those on the host.
    """

    def __init__(self, backend: Backend, shard: ModelShard, plan: QuantPlan, num_cold: int) -> None:
        num_layers = len(shard.moe_layers)
        num_hot = shard.num_expert_slots - num_cold
        self._first_staging_cell = num_layers * num_hot + shard.num_spare_cells
        self._first_host_cell = self._first_staging_cell + num_cold  # cells from here up are on the host
        super().__init__(backend, shard, plan, self._first_host_cell)
        self._host = backend.host_like(self.pool.data, num_layers * num_cold + shard.num_spare_cells)
        device_cells = np.arange(num_layers * num_hot)
        host_cells = self._first_host_cell + np.arange(num_layers * num_cold)
        self.cell_of[:] = np.hstack(
            [device_cells.reshape(num_layers, num_hot), host_cells.reshape(num_layers, num_cold)]
        )
        self.spare_cells = [
            first + i for first in (num_layers * num_hot, host_cells[-1] + 1) for i in range(shard.num_spare_cells)
        ]
        self._local_slots = backend.upload(self.first_slot + np.arange(shard.num_expert_slots, dtype=np.int32))
        self._staged_cells = torch.empty_like(self.cells)  # each cold slot's cell once it has been fetched
        self._cold_slots, self._cold_cells = (self.cells.new_empty(num_layers, num_cold) for _ in range(2))
        self._demand = torch.zeros_like(self.cells)  # how many recent steps needed each slot
        self._steps = 0
        self._placement_lock = threading.Lock()  # held from `stage_placement` until its flip has run
        self._publish()

    def cell_tensor(self, cell: int) -> Tensor:
        return self._host[cell - self._first_host_cell] if cell >= self._first_host_cell else self.pool.data[cell]

    def load_expert(self, layer: int, slot: int, expert: ExpertWeights) -> None:
        self._write(self._first_staging_cell, expert)
        self.cell_tensor(self.cell_of[layer, slot]).copy_(self.cell_tensor(self._first_staging_cell))

    def compute(self, layer: int, x: Tensor, slots: Tensor, out: Tensor | None, lora: MoELoraBatch | None) -> Tensor:
        """Runs the resident experts while it fetches the cold ones that are needed, and then runs those."""
        needed = (slots.flatten() == self._local_slots[:, None]).any(1)
        self._demand[layer] += needed
        chosen = torch.where(needed[self._cold_slots[layer]], self._cold_cells[layer], -1)
        wait_for_fetch = self.backend.aside(
            lambda: self.backend.fetch(self._host, chosen, self.pool.data[self._first_staging_cell :])
        )
        out = super().compute(layer, x, slots, out, lora)
        wait_for_fetch()
        return self._run(self._staged_cells[layer], x, slots, out, lora)

    def reset_counts(self) -> None:
        super().reset_counts()
        self._demand.zero_()
        self._steps = 0

    def before_step(self) -> None:
        self._steps += 1
        if self._steps % RERANK_STEPS == 0 and self._placement_lock.acquire(blocking=False):
            self._rerank(self._demand.cpu().numpy().copy())
            self._demand //= 2
            self._placement_lock.release()

    def stage_placement(
        self, placement: ExpertPlacement, fill_cells: Callable[[np.ndarray], None]
    ) -> Callable[[], None]:
        self._placement_lock.acquire()
        flip = super().stage_placement(placement, fill_cells)

        def flip_and_unlock() -> None:
            flip()
            self._placement_lock.release()

        return flip_and_unlock

    def _rerank(self, demand: np.ndarray) -> None:
        """Swaps a layer's most needed cold expert with its least needed resident one, in the layers that gain most."""
        cold = self.cell_of >= self._first_host_cell
        cold_demand = np.where(cold, demand, -np.inf)
        hot_demand = np.where(cold, np.inf, demand)
        gains = cold_demand.max(1) - hot_demand.min(1)
        staging = self.cell_tensor(self._first_staging_cell)
        for layer in np.argsort(-gains)[:_MAX_SWAPS]:
            if gains[layer] > RERANK_STEPS / 8:
                slots = [cold_demand[layer].argmax(), hot_demand[layer].argmin()]
                on_host, on_device = map(self.cell_tensor, self.cell_of[layer, slots])
                staging.copy_(on_host)
                on_host.copy_(on_device)
                on_device.copy_(staging)
                self.cell_of[layer, slots] = self.cell_of[layer, slots[::-1]]
        self._publish()

    def _take_spare(self, like: int) -> int:
        cell = next(
            cell for cell in self.spare_cells if (cell >= self._first_host_cell) == (like >= self._first_host_cell)
        )
        self.spare_cells.remove(cell)
        return cell

    def _publish(self) -> None:
        cold = self.cell_of >= self._first_host_cell
        tables = [
            (self.cells, np.where(cold, -1, self.cell_of)),
            (self._staged_cells, np.where(cold, self._first_staging_cell + cold.cumsum(1) - 1, -1)),
            (self._cold_slots, cold.nonzero()[1]),
            (self._cold_cells, self.cell_of[cold] - self._first_host_cell),
        ]
        for table, values in tables:
            table.copy_(self.backend.upload(values.astype(np.int32)).view_as(table))
