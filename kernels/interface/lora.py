"""What operations are told of the adapters in a step.

An adapter on a device is one *block* of numbers, in a numbered *slot*. A *site* is a weight that adapters can change,
and has up to four *parts*, such as queries, keys and values. For each part a block may hold two factors: A
[rank, inputs], then B [width, rank]. For experts they repeat, once for each. Every size is padded to the grain.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from shoal.kernels.interface.shapes import PAD_MULTIPLE

MAX_LORA_PARTS = 4


@dataclass(frozen=True)
class LoraBatch:
    """One site's, for the rows at hand. A row's result grows by B·A·x. The tensors stay where they are while
    adapters come and go, so a graph can hold them."""

    rows: Tensor  # int32: each row's slot, or -1
    table: Tensor  # int64 [slots, MAX_PARTS * 2]: where a part's A begins in the block, and its rank or 0
    addresses: Tensor  # int64: of each slot's block
    blocks: Sequence[Tensor | None]
    inputs: int
    widths: tuple[int, ...]  # of the parts, which lie side by side in the result

    @property
    def kernel_sizes(self) -> tuple[int, ...]:
        """As the kernels take them: the padded inputs, and a width for every possible part."""
        return -(-self.inputs // PAD_MULTIPLE) * PAD_MULTIPLE, *self.widths, *[0] * (MAX_LORA_PARTS - len(self.widths))


@dataclass(frozen=True)
class MoELoraBatch:
    gate_up: LoraBatch
    down: LoraBatch
    experts: Tensor  # int32: which expert is in each of this rank's slots for them
