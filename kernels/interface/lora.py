"""The LoRA operations, and the operands that describe a step's adapters to them.

On a device, an adapter is one flat *block* of numbers, loaded in a numbered *slot*. A *site* is a weight that adapters
can change. It has up to four *parts*, such as the queries, keys and values of a fused projection. For each part, a
block may hold two factors: A [rank, inputs], then B [width, rank]. For a MoE layer the pair repeats once for each
expert. Every size is padded to a multiple of `PAD_MULTIPLE`.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.interface.dense import Matrix
from shoal.kernels.interface.device import DeviceOps
from shoal.kernels.interface.moe import ExpertPool
from shoal.kernels.interface.shapes import MAX_LORA_RANK, PAD_MULTIPLE

MAX_LORA_PARTS = 4


@dataclass(frozen=True)
class LoraBatch:
    """The LoRA operands of one site for the tokens of one step. Each token's output grows by its adapter's B·A·x.

    The tensors keep their addresses while adapters are loaded and evicted, so a graph can refer to them.
    """

    rows: Tensor  # int32 [tokens]: each token's adapter slot, or -1
    table: Tensor  # int64 [slots, MAX_LORA_PARTS * 2]: each part's offset of A in the block, and its rank or 0
    addresses: Tensor  # int64 [slots]: the address of each slot's block
    blocks: Sequence[Tensor | None]  # each slot's block, or None for an empty slot
    inputs: int
    widths: tuple[int, ...]  # each part's number of outputs; the parts lie side by side in the result
    max_rank: int = MAX_LORA_RANK  # no adapter has a higher rank at this site

    @property
    def kernel_sizes(self) -> tuple[int, ...]:
        """Returns the sizes that kernels take: the padded inputs, then `MAX_LORA_PARTS` widths, 0 for unused parts."""
        padded_inputs = -(-self.inputs // PAD_MULTIPLE) * PAD_MULTIPLE
        unused_parts = [0] * (MAX_LORA_PARTS - len(self.widths))
        return padded_inputs, *self.widths, *unused_parts


@dataclass(frozen=True)
class MoELoraBatch:
    """The LoRA operands of a MoE layer's experts."""

    gate_up: LoraBatch
    down: LoraBatch
    experts: Tensor  # int32: the id of the expert in each of this rank's expert slots


class LoraOps(DeviceOps):
    """Applies LoRA adapters. A token with no adapter gets exactly the bits that it would without these operations."""

    def new_block(self, size: int) -> Tensor:
        """Allocates host memory [size] for one adapter's block, in the weights' dtype."""
        return torch.empty(size, dtype=self.dtype)

    def arrange_factor(self, factor: Tensor) -> Tensor:
        """Converts a factor [..., outputs, inputs] on the host to the backend's layout [..., outputs * inputs]."""
        return factor.flatten(-2)

    @abstractmethod
    def add_updates(self, out: Tensor, x: Tensor, updates: LoraBatch) -> None:
        """Adds B·A·x to float32 `out` [tokens, outputs], the base weight's product with `x` [tokens, inputs]."""

    @abstractmethod
    def add_token_updates(self, hidden: Tensor, tokens: Tensor, first: int, updates: LoraBatch) -> None:
        """Adds the adapters' change of the embedding to `hidden` [tokens, hidden_size].

        This is `add_updates` with an x that is one-hot at each of `tokens` [tokens] minus `first`. A token outside this
        rank's shard of the vocabulary adds nothing.
        """

    @abstractmethod
    def adapted_gated_linear(self, x: Tensor, matrix: Matrix, updates: LoraBatch) -> Tensor:
        """Returns `gated_linear`'s activation [tokens, outputs / 2], with B·A·x added before the gate."""

    @abstractmethod
    def adapted_experts(
        self,
        x: Tensor,
        slots: Tensor,
        pool: ExpertPool,
        cells: Tensor,
        first: int,
        out: Tensor | None,
        updates: MoELoraBatch,
    ) -> Tensor:
        """Returns the activation [tokens, top_k * width] of `experts`, with adapters on each expert's matrices."""
