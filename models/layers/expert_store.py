"""One rank's expert weights, and the tables that say where every expert is.

A *slot* is a place for an expert in one layer on one rank. A *cell* is the memory for one expert's weights. All layers
share one pool of cells, with some to spare. An expert that is moving to this rank is written to a spare cell while
steps go on. Then the tables change, in place, and the cell that it replaces becomes spare.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.interface.lora import MoELoraBatch
from shoal.kernels.interface.shapes import SILU
from shoal.models.quantization.plan import QuantPlan
from shoal.models.shard import ExpertPlacement, ModelShard


class ExpertWeights(NamedTuple):
    """One expert's matrices as `Backend.fill_expert` takes them, and their biases."""

    gate_up: Tensor
    down: Tensor
    biases: tuple[Tensor, Tensor] | None = None


class ExpertStore:
    """Holds a rank's experts and runs them. A `layer` here counts the rank's MoE layers from zero."""

    def __init__(self, backend: Backend, shard: ModelShard, plan: QuantPlan, num_cells: int | None = None) -> None:
        assert shard.spec.moe
        self.backend = backend
        self.shard = shard
        self._num_experts = shard.spec.moe.num_experts
        num_layers = len(shard.moe_layers)
        num_used = len(shard.moe_layers) * shard.num_expert_slots
        self.placement = shard.initial_placement()[shard.moe_layers]
        shape = (num_cells or num_used + shard.num_spare_cells, shard.spec.expert_width, len(shard.expert_channels))
        biased = shard.spec.moe.has_biases
        up, down = self.layer_quants = plan.expert_quants(backend.quant_format_for, shard.spec, shard.expert_channels)
        activation = shard.spec.expert_activation
        if up.quant_format and down.quant_format:
            self.pool = backend.new_coded_experts(*shape, (up.quant_format, down.quant_format), activation, biased)
        elif biased:
            self.pool = backend.new_biased_experts(*shape, shard.spec.block.activation)
        elif activation == SILU:
            self.pool = backend.new_experts(*shape)
        else:
            self.pool = backend.new_coded_experts(*shape, None, activation, biased=False)
        self.first_slot = shard.expert_rank * shard.num_expert_slots
        self.cell_of = np.arange(num_used, dtype=np.int32).reshape(num_layers, shard.num_expert_slots)
        self.spare_cells = list(range(num_used, num_used + shard.num_spare_cells))
        self._wait_for_readers: Callable[[], object] = list  # waits for the steps that read the cells freed last
        # The tables that the kernels read and write on the device, each with a row for each layer:
        self.cells = backend.upload(self.cell_of.copy())
        self.copy_table = backend.upload(self._list_copies(self.placement))
        self.slot_experts = backend.upload(self.placement[:, shard.expert_rank].copy())
        self.token_counts = torch.zeros(num_layers, self._num_experts, dtype=torch.int64, device=backend.device)

    def local_experts(self, layer: int) -> list[int]:
        """Returns the expert in each of this rank's slots."""
        experts: list[int] = self.placement[layer, self.shard.expert_rank].tolist()
        return experts

    def cell_tensor(self, cell: int) -> Tensor:
        """Returns the memory of one cell."""
        return self.pool.data[cell]

    def load_expert(self, layer: int, slot: int, expert: ExpertWeights) -> None:
        """Writes an expert's weights to the cell of that slot."""
        self._write(int(self.cell_of[layer, slot]), expert)

    def compute(self, layer: int, x: Tensor, slots: Tensor, out: Tensor | None, lora: MoELoraBatch | None) -> Tensor:
        """Runs the tokens `x` through this rank's experts among their `slots`, as `Backend.experts` does."""
        return self._run(self.cells[layer], x, slots, out, lora)

    def reset_counts(self) -> None:
        """Zeroes the counts of tokens that were routed to each expert."""
        self.token_counts.zero_()

    def before_step(self) -> None:
        """Does any housekeeping between two steps. The base class has none."""

    def stage_placement(
        self, placement: ExpertPlacement, fill_cells: Callable[[np.ndarray], None]
    ) -> Callable[[], None]:
        """Prepares a new placement while steps go on, and returns the function that switches to it.

        `fill_cells` is given the cell that each slot will have, and must fill those that are new. The returned function
        must run between two steps, and before anything more is staged.
        """
        rank = self.shard.expert_rank
        cell_of = self.cell_of.copy()
        changed = placement[:, rank] != self.placement[:, rank]
        freed = self.cell_of[changed].tolist()
        cell_of[changed] = [self._take_spare(like=cell) for cell in freed]
        self._wait_for_readers()
        fill_cells(cell_of)
        copies = self._list_copies(placement)

        def flip() -> None:
            self.placement = placement
            self.cell_of = cell_of
            self.spare_cells += freed
            self.copy_table.copy_(self.backend.upload(copies))
            self.slot_experts.copy_(self.backend.upload(placement[:, rank].astype(np.int32)))
            self._publish()
            self._wait_for_readers = self.backend.download(self.cells[0])

        return flip

    def _write(self, cell: int, expert: ExpertWeights) -> None:
        self.backend.fill_expert(self.pool, cell, expert.gate_up, expert.down)
        if expert.biases:
            self.backend.fill_biases(self.pool, cell, *expert.biases)

    def _run(self, cells: Tensor, x: Tensor, slots: Tensor, out: Tensor | None, lora: MoELoraBatch | None) -> Tensor:
        args = (x, slots, self.pool, cells, self.first_slot, out)
        return self.backend.adapted_experts(*args, lora) if lora else self.backend.experts(*args)

    def _take_spare(self, like: int) -> int:
        """Removes and returns a spare cell that can stand in for the cell `like`."""
        return self.spare_cells.pop()

    def _publish(self) -> None:
        """Copies `cell_of` to the device's table."""
        self.cells.copy_(self.backend.upload(self.cell_of.copy()))

    def _list_copies(self, placement: ExpertPlacement) -> np.ndarray:
        """Returns the table that `Backend.place` takes: for each expert, its number of copies and then their slots.

        No rank holds an expert twice.
        """
        layers, ranks, slots = placement.shape
        copies = np.zeros((layers, self._num_experts, 1 + ranks), np.int32)
        layer = np.arange(layers)[:, None]
        # Each rank's round robin over the copies starts at its local copy, or at the next rank's.
        for rank in np.roll(np.arange(ranks), -self.shard.expert_rank):
            experts = placement[:, rank]
            copies[layer, experts, 0] += 1
            copies[layer, experts, copies[layer, experts, 0]] = rank * slots + np.arange(slots)
        return copies
