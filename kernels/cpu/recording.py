"""A forward pass recorded once, at full capacity, and replayed on any smaller batch."""

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.batch import Batch, Capacity, HostBatch
from shoal.kernels.cpu.memory import ScratchAllocator
from shoal.kernels.cpu.native import NativeProgram


class RecordedForward:
    """Operations read their row count at replay from the length of one of the batch's fields.

    A result has as many rows as the tensor that it is made `like`, which leads back to a field.
    """

    def __init__(self, program: NativeProgram) -> None:
        self.program = program
        self._scratch = ScratchAllocator()
        self._inputs: list[np.ndarray] = []
        self._lengths = np.zeros(len(Batch.__slots__), np.int32)
        self._field_of: dict[int, int | None] = {}  # by address

    def new_batch(self, capacity: Capacity) -> Batch[Tensor]:
        batch = capacity.field_lengths().map(lambda size: self._scratch.tensor((size,), torch.int32))
        self._inputs = [field.numpy() for field in batch.fields()]
        self._field_of |= {field.data_ptr(): i for i, field in enumerate(batch.fields())}
        return batch

    def new_tensor(self, like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        tensor = self._scratch.tensor((len(like), width), dtype)
        self._field_of[tensor.data_ptr()] = self._field_of.get(like.data_ptr())
        return tensor

    def row_count_address(self, tensor: Tensor) -> int | None:
        """The address of the tensor's row count, or None for a tensor of fixed size."""
        field = self._field_of.get(tensor.data_ptr())
        return None if field is None else int(self._lengths[field:].ctypes.data)

    def load(self, batch: HostBatch) -> None:
        for i, values in enumerate(batch.fields()):
            self._inputs[i][: len(values)] = values  # raises if the batch is over capacity
            self._lengths[i] = len(values)
