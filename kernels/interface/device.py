"""The part of a backend that manages the device: memory, copies to and from the host, threads and graph capture."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from shoal.configs.engine import CPU_KV_MEMORY_DIVISOR, DEFAULT_MAX_NUM_BATCHED_TOKENS
from shoal.kernels.batch import Batch, Capacity, HostBatch

ForwardFn: TypeAlias = Callable[[Batch[Tensor]], Tensor]  # a forward pass over a batch that is on the device
ReplayFn: TypeAlias = Callable[[HostBatch], Tensor]  # a captured forward pass, which uploads its batch itself


@dataclass(frozen=True)
class Room:
    """The memory available to the KV cache, in bytes."""

    usual: int  # the default size
    most: int  # the largest size that a user may ask for


class DeviceOps(ABC):
    """A device's properties, memory and execution. The other parts of `Backend` derive from it."""

    device: torch.device
    dtype: torch.dtype  # of the weights and the KV cache
    page_size: int  # tokens in a KV page
    invariant = False  # batch invariance: a token's bits depend on nothing else in its batch
    why_not_invariant = "this device has no batch-invariant kernels"  # shown to users if `invariant` is false
    asynchronous = False  # calls return before the device has run them, so steps are worth overlapping
    collectives = "gloo"  # the torch.distributed backend that joins these devices
    default_max_num_batched_tokens = DEFAULT_MAX_NUM_BATCHED_TOKENS
    captures_torch = False  # `capture` accepts a forward pass that makes torch calls between the operations
    captures_adapters = False  # `capture` accepts a forward pass that uses the LoRA operations
    in_graph = False  # the current pass has fixed shapes, the same on every rank, and must not read from the device

    # Memory

    @abstractmethod
    def free_memory(self) -> int:
        """Returns how many more bytes the weights and the KV cache could take."""

    def kv_room(self, rehearse: Callable[[], object]) -> Room:
        """Returns the memory available to the KV cache. It is called once the weights are loaded.

        `rehearse` is the warm-up: it runs the largest step, for a device that must measure or compile first. The
        memory that the warm-up took stays allocated for as long as its result is referenced.
        """
        free = self.free_memory()
        return Room(free // CPU_KV_MEMORY_DIVISOR, free)

    def new_zeros(self, *shape: int) -> Tensor:
        """Allocates zeros in the weights' dtype. Like a KV cache, they can be passed to `release`."""
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def prefault(self, zeros: Tensor) -> None:  # noqa: B027
        """Touches the first pages [pages, ...] of a new cache, if the device takes memory only at a first write."""

    def release(self, tensors: list[Tensor]) -> Callable[[], None]:
        """Frees the memory of matrices, expert pools or caches, and returns a function that allocates it again.

        The contents are lost and the addresses may change, so forward passes must then be captured again.
        """
        storages = [tensor.untyped_storage() for tensor in tensors]
        sizes = [(storage, storage.nbytes()) for storage in storages if storage.resizable()]
        for storage, _ in sizes:
            storage.resize_(0)

        def restore() -> None:
            for storage, size in sizes:
                storage.resize_(size)
            for tensor in tensors:
                tensor.zero_()

        return restore

    # Copies between the host and the device

    def upload(self, values: np.ndarray) -> Tensor:
        """Copies an array to the device without waiting. The caller must not change `values` afterwards."""
        return torch.from_numpy(values).to(self.device)

    def upload_into(self, buffer: Tensor, values: np.ndarray) -> None:
        """Copies a flat array, as `upload` does, to the start of a flat buffer that a graph reads."""
        buffer[: len(values)].copy_(self.upload(values))

    def download(self, tensor: Tensor) -> Callable[[], list[Any]]:
        """Starts a copy to the host, and returns a function that waits for it and returns the values as lists.

        That function does not wait for work that was queued after the copy.
        """
        return tensor.tolist

    def download_array(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Starts a copy as `download` does, but the result is an array of the same shape, which suits large tensors."""
        return tensor.to("cpu", copy=True).numpy

    # Offloading

    def aside(self, work: Callable[[], object]) -> Callable[[], None]:
        """Runs the copies that `work` issues on a side stream, once everything queued so far is done.

        Later operations overlap with the copies until the returned function is called, and wait for them after that.
        """
        work()
        return lambda: None

    def host_like(self, tensor: Tensor, rows: int) -> Tensor:
        """Allocates host memory [rows, *tensor.shape[1:]] that the device can read without the host's help."""
        return torch.empty(rows, *tensor.shape[1:], dtype=tensor.dtype)

    def fetch(self, source: Tensor, chosen: Tensor, out: Tensor) -> None:
        """Copies `source[chosen[i]]` to `out[i]`, skipping negative indices.

        `source` [rows, size] comes from `host_like`. `chosen` [count] and `out` [count, size] are on the device.
        """
        for out_row, source_row in enumerate(chosen.tolist()):
            if source_row >= 0:
                out[out_row].copy_(source[source_row])

    # Execution

    @abstractmethod
    def capture(self, forward: ForwardFn, capacity: Capacity) -> ReplayFn:
        """Returns a function that repeats `forward` cheaply on any batch up to `capacity`.

        Each result [outputs, features] is valid only until the next call.
        """

    def prepare(self, host: HostBatch, batch: Batch[Tensor], static: Capacity | None) -> None:  # noqa: B027
        """Does the host's work for a forward pass, such as planning attention, outside any graph.

        `batch` is the device's copy of `host`. If `static` is given, the pass is a graph, so its launches must suit
        every batch with this many tokens, up to that capacity.
        """

    def assign_host_cores(self, index: int, count: int) -> str | None:
        """Takes the share of the host's cores for engine `index` of `count`. Returns a warning to show, if any."""
        return None

    def progress(self) -> float:
        """Returns a number that keeps changing while a step advances, for detecting hangs. Any thread may call it.

        The default always changes, so no step is ever judged to be hung.
        """
        return time.monotonic()
