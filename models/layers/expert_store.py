"""One rank's experts, and the tables that say where every expert is.

All layers share one pool of cells, with some to spare. An expert that is coming here is written to a spare
cell while steps go on. Then the tables change, in place, and the cell that it replaces becomes spare.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.interface.lora import MoELoraBatch
from shoal.models.quantization.plan import QuantPlan
from shoal.models.shard import ExpertPlacement, ModelShard


class ExpertWeights(NamedTuple):
    gate_up: Tensor
    down: Tensor
    biases: tuple[Tensor, Tensor] | None = None


class ExpertStore:
    """Its layers are the rank's sparse ones, numbered from zero."""

    def __init__(self, ops: Backend, shard: ModelShard, plan: QuantPlan, cells: int | None = None) -> None:
        assert shard.spec.moe
        self.backend, self.shard, self._experts = ops, shard, shard.spec.moe.num_experts
        layers, used = len(shard.moe_layers), len(shard.moe_layers) * shard.num_expert_slots
        self.placement = shard.initial_placement()[shard.moe_layers]
        shape = (cells or used + shard.num_spare_cells, shard.spec.hidden_size, len(shard.expert_channels))
        biased = shard.spec.moe.interleaved
        up, down = self.layer_quants = plan.expert_quants(shard.spec, shard.expert_channels)
        if up.quant_format and down.quant_format:
            self.pool = ops.new_coded_experts(
                *shape, (up.quant_format, down.quant_format), shard.spec.block.activation, biased
            )
        else:
            self.pool = (
                ops.new_biased_experts(*shape, shard.spec.block.activation) if biased else ops.new_experts(*shape)
            )
        self.first_slot = shard.expert_rank * shard.num_expert_slots
        self.cell_of = np.arange(used, dtype=np.int32).reshape(layers, shard.num_expert_slots)
        self.spare_cells = list(range(used, used + shard.num_spare_cells))
        self._last_readers: Callable[[], object] = list  # waits for the steps that read the cells freed last
        # What the operations read, by layer:
        self.cells = ops.upload(self.cell_of.copy())
        self.copy_table = ops.upload(self._list_copies(self.placement))
        self.slot_experts = ops.upload(self.placement[:, shard.expert_rank].copy())
        self.token_counts = torch.zeros(layers, self._experts, dtype=torch.int64, device=ops.device)

    def local_experts(self, layer: int) -> list[int]:
        experts: list[int] = self.placement[layer, self.shard.expert_rank].tolist()
        return experts

    def cell_tensor(self, cell: int) -> Tensor:
        return self.pool.data[cell]

    def load_expert(self, layer: int, slot: int, expert: ExpertWeights) -> None:
        self._write(int(self.cell_of[layer, slot]), expert)

    def compute(self, layer: int, x: Tensor, slots: Tensor, out: Tensor | None, updates: MoELoraBatch | None) -> Tensor:
        return self._run(self.cells[layer], x, slots, out, updates)

    def reset_counts(self) -> None:
        """Forgets the rows so far."""
        self.token_counts.zero_()

    def before_step(self) -> None:
        """Housekeeping between two steps."""

    def stage_placement(self, placement: ExpertPlacement, bring: Callable[[np.ndarray], None]) -> Callable[[], None]:
        """Beside the steps. `bring` is given the cell that each slot will have, and fills those that are new.

        Returns the flip, which is for between two steps. It must have run before anything more is staged.
        """
        rank, cell_of = self.shard.expert_rank, self.cell_of.copy()
        changed = placement[:, rank] != self.placement[:, rank]
        freed = self.cell_of[changed].tolist()
        cell_of[changed] = [self._take_spare(like=cell) for cell in freed]
        self._last_readers()
        bring(cell_of)
        copies = self._list_copies(placement)

        def flip() -> None:
            self.placement, self.cell_of = placement, cell_of
            self.spare_cells += freed
            self.copy_table.copy_(self.backend.upload(copies))
            self.slot_experts.copy_(self.backend.upload(placement[:, rank].astype(np.int32)))
            self._publish()
            self._last_readers = self.backend.download(self.cells[0])

        return flip

    def _write(self, cell: int, expert: ExpertWeights) -> None:
        self.backend.fill_expert(self.pool, cell, expert.gate_up, expert.down)
        if expert.biases:
            self.backend.fill_biases(self.pool, cell, *expert.biases)

    def _run(self, cells: Tensor, x: Tensor, slots: Tensor, out: Tensor | None, updates: MoELoraBatch | None) -> Tensor:
        plain = (x, slots, self.pool, cells, self.first_slot, out)
        return self.backend.adapted_experts(*plain, updates) if updates else self.backend.experts(*plain)

    def _take_spare(self, like: int) -> int:
        return self.spare_cells.pop()

    def _publish(self) -> None:
        self.cells.copy_(self.backend.upload(self.cell_of.copy()))

    def _list_copies(self, placement: ExpertPlacement) -> np.ndarray:
        """As `Backend.place` takes them. No rank holds an expert twice."""
        layers, ranks, slots = placement.shape
        copies, layer = np.zeros((layers, self._experts, 1 + ranks), np.int32), np.arange(layers)[:, None]
        # Each rank starts its turns at its own copy, or the next one after it.
        for rank in np.roll(np.arange(ranks), -self.shard.expert_rank):
            experts = placement[:, rank]
            copies[layer, experts, 0] += 1
            copies[layer, experts, copies[layer, experts, 0]] = rank * slots + np.arange(slots)
        return copies
