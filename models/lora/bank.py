"""The adapters on one rank's device, and the table by which the kernels find their factors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import Backend
from shoal.kernels.interface.lora import MAX_LORA_PARTS, LoraBatch
from shoal.kernels.interface.shapes import PAD_MULTIPLE
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.loading.headers import TensorHeader

_SITES_IN_A_LAYER = 20


@dataclass(frozen=True)
class LoraSite:
    """A weight that adapters can change, as far as the rank holds it."""

    inputs: WeightSlice
    parts: Sequence[tuple[str, WeightSlice]]  # by the names in an adapter's file
    num_experts: int = 0
    gain: float = 1.0


@dataclass(frozen=True)
class PackedLora:
    """An adapter in host memory, as this rank's device takes it."""

    block: Tensor
    table: np.ndarray


class LoraBank:
    """Any thread may pack an adapter, or change a slot that no step is using."""

    def __init__(self, ops: Backend, slots: int, layers: int) -> None:
        self._ops = ops
        self._sites: list[LoraSite] = []
        shape = (_SITES_IN_A_LAYER * layers + 4, slots, 2 * MAX_LORA_PARTS)
        self._table = torch.zeros(shape, dtype=torch.int64, device=ops.device)
        self._addresses = torch.zeros(slots, dtype=torch.int64, device=ops.device)
        self._blocks: list[Tensor | None] = [None] * slots

    def add_site(self, site: LoraSite) -> int:
        self._sites.append(site)
        return len(self._sites) - 1

    def lora_batch(self, index: int, rows: Tensor) -> LoraBatch:
        site = self._sites[index]
        widths = tuple(len(outputs) for _, outputs in site.parts)
        return LoraBatch(rows, self._table[index], self._addresses, self._blocks, len(site.inputs.span), widths)

    def pack(self, headers: dict[str, TensorHeader]) -> PackedLora:
        file, pieces, size = Checkpoint(headers), [torch.empty(0, dtype=self._ops.dtype)], 0
        table = np.zeros((len(self._table), 2 * MAX_LORA_PARTS), np.int64)
        for index, site in enumerate(self._sites):
            for part, (name, outputs) in enumerate(site.parts):
                if header := headers.get(f"{name}.A"):
                    rank, stack = (
                        WeightSlice.full(header.shape[-2]),
                        [WeightSlice.full(site.num_experts)] if site.num_experts else [],
                    )
                    a = file.read(f"{name}.A", *stack, rank, site.inputs)
                    b = file.read(f"{name}.B", *stack, outputs, rank) * site.gain
                    pieces.append(torch.cat([self._arrange(a), self._arrange(b)], -1).flatten())
                    table[index, 2 * part : 2 * part + 2] = size, rank.full_size
                    size += len(pieces[-1])
        return PackedLora(torch.cat(pieces, out=self._ops.new_block(size)), table)

    def set_slot(self, slot: int, adapter: PackedLora | None) -> None:
        block, table = None, np.zeros((len(self._table), 2 * MAX_LORA_PARTS), np.int64)
        if adapter:
            block, table = adapter.block, adapter.table
            if block.device != self._ops.device:
                block = landing = torch.empty_like(block, device=self._ops.device)
                self._ops.aside(lambda: landing.copy_(adapter.block))()
        self._table[:, slot] = self._ops.upload(table)
        self._addresses[slot : slot + 1] = self._ops.upload(np.array([0 if block is None else block.data_ptr()]))
        self._blocks[slot] = block

    def _arrange(self, factor: Tensor) -> Tensor:
        *_, outputs, inputs = factor.shape
        padded = functional.pad(factor.to(self._ops.dtype), (0, -inputs % PAD_MULTIPLE, 0, -outputs % PAD_MULTIPLE))
        return self._ops.arrange_factor(padded)
