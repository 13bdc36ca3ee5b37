"""A bucket of tensors that are still in a trainer's memory, as plain data."""

import math
from pathlib import Path
from typing import Annotated

import msgspec

from shoal.models.loading.headers import ITEM_BYTES

_NUM_IPC_COUNTERS = 10_000  # in one of torch's files of reference counters

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
Dimensions = Annotated[tuple[Count, ...], msgspec.Meta(max_length=8)]
SharedFileName = Annotated[str, msgspec.Meta(pattern=r"\A/torch_[0-9_]{1,64}\Z")]  # under /dev/shm
OpaqueHandle = Annotated[bytes, msgspec.Meta(max_length=1 << 16)]


class HostStorage(msgspec.Struct, frozen=True):
    """A torch storage in shared memory."""

    shared_file: SharedFileName
    size_bytes: Count


class CudaStorage(msgspec.Struct, frozen=True):
    """A torch storage on a GPU. The trainer cannot free it until its reference counter has been released."""

    shared_file: SharedFileName  # holds the reference counter
    counter_index: Annotated[int, msgspec.Meta(ge=0, lt=_NUM_IPC_COUNTERS)]
    size_bytes: Count
    gpu: Count | Annotated[str, msgspec.Meta(max_length=64)]  # its index on the node, or its UUID
    memory_handle: OpaqueHandle  # of the allocation that the storage lies in
    offset_bytes: Count  # within that allocation
    event_handle: OpaqueHandle  # of the event after which the storage holds its values
    waits_for_event: bool


SharedStorage = HostStorage | CudaStorage


def shared_path(storage: SharedStorage) -> Path:
    """Returns the path of a storage's file, which exists only on the trainer's node."""
    return Path("/dev/shm" + storage.shared_file)


class TensorHandle(msgspec.Struct, frozen=True):
    """Where one tensor lies in a storage."""

    storage: SharedStorage
    dtype: str  # safetensors' name for it
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    offset_bytes: int

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def end_bytes(self) -> int:
        """The position in the storage after the tensor's last element."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset_bytes + (last + 1) * ITEM_BYTES[self.dtype]


class HandleBucket(msgspec.Struct):
    """The tensors of one call. A trainer may send a copy of a tensor from each of its GPUs, and any one will do."""

    copies: dict[str, list[TensorHandle]] = msgspec.field(default_factory=dict)  # by the tensor's name
    storages: set[SharedStorage] = msgspec.field(default_factory=set)  # each must be released, whether read or not
    notes: str | None = None  # a `BucketMetadata`, as JSON
