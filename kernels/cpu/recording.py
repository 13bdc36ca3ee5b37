"""The CPU's counterpart of a CUDA graph: a forward pass recorded once at full capacity, and replayed on any batch."""

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.batch import Batch, Capacity, HostBatch
from shoal.kernels.cpu.memory import ScratchAllocator
from shoal.kernels.cpu.native import NativeProgram


class RecordedForward:
    """A native program, with the buffers that it reads and writes.

    A replay needs no padding, because each operation reads its row count from the current length of one of the batch's
    fields. A result has as many rows as the tensor that it was made `like`, and so on back to a field.
    """

    def __init__(self, program: NativeProgram) -> None:
        self.program = program
        self._scratch = ScratchAllocator()
        self._inputs: list[np.ndarray] = []
        self._lengths = np.zeros(len(Batch.__slots__), np.int32)
        self._field_of: dict[int, int | None] = {}  # a tensor's address -> the field that gives its row count

    def new_batch(self, capacity: Capacity) -> Batch[Tensor]:
        """Allocates the input buffers on which the pass is recorded."""
        batch = capacity.field_lengths().map(lambda size: self._scratch.tensor((size,), torch.int32))
        self._inputs = [field.numpy() for field in batch.fields()]
        self._field_of |= {field.data_ptr(): i for i, field in enumerate(batch.fields())}
        return batch

    def new_tensor(self, like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """Allocates a result [len(like), width] whose row count follows that of `like` in every replay."""
        tensor = self._scratch.tensor((len(like), width), dtype)
        self._field_of[tensor.data_ptr()] = self._field_of.get(like.data_ptr())
        return tensor

    def row_count_address(self, tensor: Tensor) -> int | None:
        """Returns the address of the tensor's row count, or None for a tensor of fixed size."""
        field = self._field_of.get(tensor.data_ptr())
        return None if field is None else int(self._lengths[field:].ctypes.data)

    def load(self, batch: HostBatch) -> None:
        """Copies a batch to the input buffers, for the next replay."""
        for i, values in enumerate(batch.fields()):
            self._inputs[i][: len(values)] = values  # raises if the batch is over capacity
            self._lengths[i] = len(values)
