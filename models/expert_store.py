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
from shoal.kernels.updates import ExpertUpdates
from shoal.models.quantized.plan import Plan
from shoal.models.shard import Placement, Shard


class Expert(NamedTuple):
    gate_up: Tensor
    down: Tensor
    biases: tuple[Tensor, Tensor] | None = None


class ExpertStore:
    """Its layers are the rank's sparse ones, numbered from zero."""

    def __init__(self, ops: Backend, shard: Shard, plan: Plan, cells: int | None = None) -> None:
        assert shard.spec.mixture
        self.ops, self.shard, self._experts = ops, shard, shard.spec.mixture.experts
        layers, used = len(shard.sparse), len(shard.sparse) * shard.slots
        self.placement = shard.first_placement()[shard.sparse]
        shape = (cells or used + shard.spare_cells, shard.spec.width, len(shard.expert_inner))
        biased = shard.spec.mixture.woven
        up, down = self.holdings = plan.hold_experts(shard.spec, shard.expert_inner)
        if up.coding and down.coding:
            self.pool = ops.new_coded_experts(*shape, (up.coding, down.coding), shard.spec.block.gate, biased)
        else:
            self.pool = ops.new_biased_experts(*shape, shard.spec.block.gate) if biased else ops.new_experts(*shape)
        self.first_slot = shard.expert_rank * shard.slots
        self.cell_of = np.arange(used, dtype=np.int32).reshape(layers, shard.slots)
        self.spare = list(range(used, used + shard.spare_cells))
        self._last_readers: Callable[[], object] = list  # waits for the steps that read the cells freed last
        # What the operations read, by layer:
        self.cells = ops.upload(self.cell_of.copy())
        self.copies = ops.upload(self._list_copies(self.placement))
        self.experts = ops.upload(self.placement[:, shard.expert_rank].copy())
        self.counts = torch.zeros(layers, self._experts, dtype=torch.int64, device=ops.device)

    def held(self, layer: int) -> list[int]:
        experts: list[int] = self.placement[layer, self.shard.expert_rank].tolist()
        return experts

    def memory(self, cell: int) -> Tensor:
        return self.pool.data[cell]

    def fill(self, layer: int, slot: int, expert: Expert) -> None:
        self._write(int(self.cell_of[layer, slot]), expert)

    def compute(
        self, layer: int, x: Tensor, slots: Tensor, out: Tensor | None, updates: ExpertUpdates | None
    ) -> Tensor:
        return self._run(self.cells[layer], x, slots, out, updates)

    def begin(self) -> None:
        """Forgets the rows so far."""
        self.counts.zero_()

    def tend(self) -> None:
        """Housekeeping between two steps."""

    def stage(self, placement: Placement, bring: Callable[[np.ndarray], None]) -> Callable[[], None]:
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
            self.spare += freed
            self.copies.copy_(self.ops.upload(copies))
            self.experts.copy_(self.ops.upload(placement[:, rank].astype(np.int32)))
            self._publish()
            self._last_readers = self.ops.download(self.cells[0])

        return flip

    def _write(self, cell: int, expert: Expert) -> None:
        self.ops.fill_expert(self.pool, cell, expert.gate_up, expert.down)
        if expert.biases:
            self.ops.fill_biases(self.pool, cell, *expert.biases)

    def _run(
        self, cells: Tensor, x: Tensor, slots: Tensor, out: Tensor | None, updates: ExpertUpdates | None
    ) -> Tensor:
        plain = (x, slots, self.pool, cells, self.first_slot, out)
        return self.ops.adapted_experts(*plain, updates) if updates else self.ops.experts(*plain)

    def _take_spare(self, like: int) -> int:
        return self.spare.pop()

    def _publish(self) -> None:
        self.cells.copy_(self.ops.upload(self.cell_of.copy()))

    def _list_copies(self, placement: Placement) -> np.ndarray:
        """As `Backend.place` takes them. No rank holds an expert twice."""
        layers, ranks, slots = placement.shape
        copies, layer = np.zeros((layers, self._experts, 1 + ranks), np.int32), np.arange(layers)[:, None]
        # Each rank starts its turns at its own copy, or the next one after it.
        for rank in np.roll(np.arange(ranks), -self.shard.expert_rank):
            experts = placement[:, rank]
            copies[layer, experts, 0] += 1
            copies[layer, experts, copies[layer, experts, 0]] = rank * slots + np.arange(slots)
        return copies
