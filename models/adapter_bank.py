"""The adapters on one rank's device, and the table by which the kernels find their factors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import Backend
from shoal.kernels.shapes import GRAIN
from shoal.kernels.updates import MAX_PARTS, Updates
from shoal.models.checkpoint import Checkpoint, Cut
from shoal.models.headers import Header

_SITES_IN_A_LAYER = 20


@dataclass(frozen=True)
class Site:
    """A weight that adapters can change, as far as the rank holds it."""

    inputs: Cut
    parts: Sequence[tuple[str, Cut]]  # by the names in an adapter's file
    experts: int = 0
    gain: float = 1.0


@dataclass(frozen=True)
class Packed:
    """An adapter in host memory, as this rank's device takes it."""

    block: Tensor
    table: np.ndarray


class AdapterBank:
    """Any thread may pack an adapter, or change a slot that no step is using."""

    def __init__(self, ops: Backend, slots: int, layers: int) -> None:
        self._ops = ops
        self._sites: list[Site] = []
        shape = (_SITES_IN_A_LAYER * layers + 4, slots, 2 * MAX_PARTS)
        self._table = torch.zeros(shape, dtype=torch.int64, device=ops.device)
        self._addresses = torch.zeros(slots, dtype=torch.int64, device=ops.device)
        self._blocks: list[Tensor | None] = [None] * slots

    def add_site(self, site: Site) -> int:
        self._sites.append(site)
        return len(self._sites) - 1

    def updates(self, index: int, rows: Tensor) -> Updates:
        site = self._sites[index]
        widths = tuple(len(outputs) for _, outputs in site.parts)
        return Updates(rows, self._table[index], self._addresses, self._blocks, len(site.inputs.own), widths)

    def pack(self, headers: dict[str, Header]) -> Packed:
        file, pieces, size = Checkpoint(headers), [torch.empty(0, dtype=self._ops.dtype)], 0
        table = np.zeros((len(self._table), 2 * MAX_PARTS), np.int64)
        for index, site in enumerate(self._sites):
            for part, (name, outputs) in enumerate(site.parts):
                if header := headers.get(f"{name}.A"):
                    rank, stack = Cut.whole(header.shape[-2]), [Cut.whole(site.experts)] if site.experts else []
                    a = file.read(f"{name}.A", *stack, rank, site.inputs)
                    b = file.read(f"{name}.B", *stack, outputs, rank) * site.gain
                    pieces.append(torch.cat([self._arrange(a), self._arrange(b)], -1).flatten())
                    table[index, 2 * part : 2 * part + 2] = size, rank.size
                    size += len(pieces[-1])
        return Packed(torch.cat(pieces, out=self._ops.new_block(size)), table)

    def put(self, slot: int, adapter: Packed | None) -> None:
        block, table = None, np.zeros((len(self._table), 2 * MAX_PARTS), np.int64)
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
        padded = functional.pad(factor.to(self._ops.dtype), (0, -inputs % GRAIN, 0, -outputs % GRAIN))
        return self._ops.arrange_factor(padded)
