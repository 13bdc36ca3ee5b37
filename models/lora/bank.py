"""The LoRA adapters on one rank's device, and the table by which the kernels find their factors.

`LoraManager` charges an adapter's whole size to each rank's `--lora-memory-bytes`. That is too much where a rank holds
only a slice. It is too little for a fused matrix, as in Phi-3 and GLM, whose parts each hold a copy of the A factor.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import Backend
from shoal.kernels.interface.lora import MAX_LORA_PARTS, LoraBatch
from shoal.kernels.interface.shapes import MAX_LORA_RANK, PAD_MULTIPLE
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.loading.headers import TensorHeader

_MAX_SITES_PER_LAYER = 20
_MAX_SITES_OUTSIDE_LAYERS = 4  # the embedding and the head, with room for a family's own


@dataclass(frozen=True)
class LoraSite:
    """One rank's slice of a weight that adapters can change."""

    inputs: WeightSlice
    parts: Sequence[tuple[str, WeightSlice]]  # each module's name in an adapter's file, and this rank's output slice
    num_experts: int = 0  # 0 unless the weight is a stack of experts
    gain: float = 1.0  # the model's own scale on this weight's output, such as the embedding's; not alpha / r
    # If an adapter replaces the whole embedding or head, that is applied as a LoRA delta whose rank is the hidden size.
    # This is that rank, or 0 for other weights.
    full_lora_rank: int = 0


@dataclass(frozen=True)
class PackedLora:
    """An adapter in host memory, laid out as this rank's device takes it."""

    block: Tensor  # all its factors, end to end
    table: np.ndarray  # [sites, 2 * MAX_LORA_PARTS]: each part's offset in `block`, and its LoRA rank (0 if absent)


class LoraBank:
    """A fixed number of slots for adapters. Any thread may pack an adapter, or change a slot that no step is using."""

    def __init__(self, backend: Backend, slots: int, layers: int) -> None:
        self._backend = backend
        self._sites: list[LoraSite] = []
        shape = (_MAX_SITES_PER_LAYER * layers + _MAX_SITES_OUTSIDE_LAYERS, slots, 2 * MAX_LORA_PARTS)
        self._table = torch.zeros(shape, dtype=torch.int64, device=backend.device)
        self._addresses = torch.zeros(slots, dtype=torch.int64, device=backend.device)
        self._blocks: list[Tensor | None] = [None] * slots

    def add_site(self, site: LoraSite) -> int:
        """Registers a weight that adapters can change, and returns its index."""
        self._sites.append(site)
        return len(self._sites) - 1

    def lora_batch(self, index: int, lora_slots: Tensor) -> LoraBatch:
        """Returns the operands of the LoRA kernels for the site `index`, given each token's adapter slot."""
        site = self._sites[index]
        output_sizes = tuple(len(outputs) for _, outputs in site.parts)
        max_rank = max(MAX_LORA_RANK, site.full_lora_rank + -site.full_lora_rank % PAD_MULTIPLE)
        return LoraBatch(
            lora_slots, self._table[index], self._addresses, self._blocks, len(site.inputs.span), output_sizes, max_rank
        )

    def pack(self, headers: dict[str, TensorHeader]) -> PackedLora:
        """Reads this rank's slices of an adapter's file, and lays them out for the kernels."""
        file = Checkpoint(headers)
        pieces = [torch.empty(0, dtype=self._backend.dtype)]
        size = 0
        table = np.zeros((len(self._table), 2 * MAX_LORA_PARTS), np.int64)
        for index, site in enumerate(self._sites):
            for part, (name, outputs) in enumerate(site.parts):
                header = headers.get(f"{name}.A")
                if header:
                    lora_rank_slice = WeightSlice.full(header.shape[-2])
                    stack = [WeightSlice.full(site.num_experts)] if site.num_experts else []
                    a = file.read(f"{name}.A", *stack, lora_rank_slice, site.inputs)
                    b = file.read(f"{name}.B", *stack, outputs, lora_rank_slice) * site.gain
                    pieces.append(torch.cat([self._arrange(a), self._arrange(b)], -1).flatten())
                    table[index, 2 * part : 2 * part + 2] = size, len(lora_rank_slice)
                    size += len(pieces[-1])
        return PackedLora(torch.cat(pieces, out=self._backend.new_block(size)), table)

    def set_slot(self, slot: int, adapter: PackedLora | None) -> None:
        """Copies an adapter to the device and points the slot at it. None empties the slot."""
        block = None
        table = np.zeros((len(self._table), 2 * MAX_LORA_PARTS), np.int64)
        if adapter:
            block = adapter.block
            table = adapter.table
            if block.device != self._backend.device:
                block = on_device = torch.empty_like(block, device=self._backend.device)
                wait_for_copy = self._backend.aside(lambda: on_device.copy_(adapter.block))
                wait_for_copy()
        self._table[:, slot] = self._backend.upload(table)
        self._addresses[slot : slot + 1] = self._backend.upload(np.array([0 if block is None else block.data_ptr()]))
        self._blocks[slot] = block

    def _arrange(self, factor: Tensor) -> Tensor:
        """Pads both of a factor's dimensions to `PAD_MULTIPLE`, and converts it to the backend's dtype and layout."""
        *_, outputs, inputs = factor.shape
        padded = functional.pad(factor.to(self._backend.dtype), (0, -inputs % PAD_MULTIPLE, 0, -outputs % PAD_MULTIPLE))
        return self._backend.arrange_factor(padded)
