"""The fleet's member of a trainer's broadcast group. It writes each bucket of tensors to a file for the store."""

import asyncio
import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed as dist

from shoal.actors.storage.files import create_file
from shoal.actors.weights.broadcast import (
    ARRIVED_KEY,
    JOIN_TIMEOUT_SECONDS,
    RECEIVING_KEY,
    join_group,
    local_address_for,
)
from shoal.actors.weights.errors import TrainerGroupLostError
from shoal.api.errors import quote_for_error
from shoal.api.protocol.training import InitUpdateGroupBody, UpdateFromDistributedBody
from shoal.api.protocol.weight_buckets import BUCKET_METADATA_KEY
from shoal.configs.errors import RefusedError, first_line, make_fleet_error
from shoal.models.loading.headers import FLOAT_TYPES, INDEX_TYPES, encode_header

# The name in a safetensors header of each dtype that a bucket may hold. Deltas travel as uint8.
_SAFETENSORS_DTYPES = {getattr(torch, torch_name): name for name, torch_name in (FLOAT_TYPES | INDEX_TYPES).items()}
_SAFETENSORS_DTYPES[torch.uint8] = "U8"


@dataclass(frozen=True)
class IncomingTensor:
    """A tensor that a trainer has announced."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class IncomingBucket:
    """Tensors whose broadcasts are yet to be received. It must be written or skipped before the next is taken."""

    tensors: list[IncomingTensor]
    payloads: Iterator[memoryview]  # their bytes in order. Reading from this takes part in the broadcasts
    is_last: bool = True  # of the trainer's call
    notes: str | None = None  # a `BucketMetadata`, as JSON

    def write(self, path: Path) -> None:
        """Receives the tensors, and writes them to `path` as a safetensors file.

        If it refuses the bucket or cannot store it, it still takes part in every broadcast, so that the group stays in
        step.
        """
        try:
            header = self._encode_header()
            with create_file(path, len(header) + sum(tensor.size_bytes for tensor in self.tensors)) as file:
                file.write(header)
                file.writelines(self.payloads)
        except OSError as error:
            raise make_fleet_error(f"the bucket could not be stored: {error}", error) from None
        finally:
            self.skip()

    def skip(self) -> None:
        """Takes part in the broadcasts that are left, and keeps nothing of them."""
        for _ in self.payloads:
            pass

    def _encode_header(self) -> bytes:
        """Returns the safetensors header. Raises RefusedError if such a file cannot hold the bucket."""
        entries = {}
        for tensor in self.tensors:
            if tensor.name in entries:
                raise RefusedError("the bucket names a tensor twice")
            if tensor.dtype not in _SAFETENSORS_DTYPES:
                raise RefusedError(f"{quote_for_error(tensor.name)} has type {tensor.dtype}, which is not supported")
            entries[tensor.name] = (_SAFETENSORS_DTYPES[tensor.dtype], tensor.shape)
        return encode_header(entries, {BUCKET_METADATA_KEY: self.notes} if self.notes else None)


class BroadcastReceiver(ABC):
    """Receives what a trainer broadcasts. It raises TrainerGroupLostError if the group is broken.

    Each subclass knows one protocol. Its constructor joins the group, and blocks until all the members have.
    """

    bucket_timeout_seconds: float | None = None  # None if the group's broadcasts time out by themselves
    _store: dist.TCPStore | None = None  # the trainer's, if the group has one
    _buffer: torch.Tensor  # bytes, on the device that the group's broadcasts reach

    @abstractmethod
    def buckets(self, body: UpdateFromDistributedBody, budget_bytes: int) -> Iterator[IncomingBucket]:
        """Yields the one or more buckets that a trainer's call brings.

        An unknown dtype or more bytes than the budget make it impossible to stay in step, and so end the group.
        """

    @abstractmethod
    def _broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """Fills a tensor from the rank `source`, or has the GPU's current stream do so."""

    async def is_trainer_alive(self) -> bool:
        """Returns False if the trainer's TCP store no longer answers."""
        try:
            if self._store is not None:
                await asyncio.to_thread(self._store.num_keys)
        except RuntimeError:
            return False
        return True

    def release_gpu_memory(self) -> None:
        """Frees the buffer if it is on a GPU, which belongs to a replica."""
        if self._buffer.is_cuda:
            self._buffer = self._buffer.new_empty(0)
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _joining(self, body: InitUpdateGroupBody) -> Iterator[None]:
        """Turns any failure to join into a TrainerGroupLostError."""
        try:
            yield
        except (OSError, RuntimeError, ValueError) as error:
            host = body.master_address.strip("[]")
            where = f" at {quote_for_error(host)}:{body.master_port}" if host else ""
            raise TrainerGroupLostError(f"could not join the group{where}: {first_line(error)}") from None

    def _connect(self, body: InitUpdateGroupBody) -> dist.TCPStore:
        """Connects to the trainer's store, and returns it."""
        host = body.master_address.strip("[]")
        local_address_for(host)  # an unknown name fails here at once, while torch would retry it
        timeout = timedelta(seconds=JOIN_TIMEOUT_SECONDS)
        self._store = dist.TCPStore(host, body.master_port, body.world_size, is_master=False, timeout=timeout)
        return self._store

    def _receive_broadcast(self, dtype: torch.dtype, size_bytes: int, source: int = 0) -> memoryview:
        """Takes part in one broadcast, and returns its bytes, which are valid until the next call."""
        try:
            if size_bytes > len(self._buffer):
                self._buffer = self._buffer.new_empty(0)  # so that the old and the new are never held together
                self._buffer = self._buffer.new_empty(size_bytes)
            self._broadcast(self._buffer[:size_bytes].view(dtype), source)
            return self._buffer[:size_bytes].cpu().numpy().data
        except RuntimeError as error:
            raise TrainerGroupLostError(f"the broadcast failed: {first_line(error)}") from None


class ProcessGroupReceiver(BroadcastReceiver):
    """A member of a torch.distributed group, as SGLang's trainers and `shoal.Client` make it."""

    def __init__(self, body: InitUpdateGroupBody) -> None:
        with self._joining(body):
            # Whatever can fail on this side alone comes before ARRIVED_KEY, which tells the trainer to join.
            self._buffer = torch.empty(0, dtype=torch.uint8, device="cuda" if body.backend == "nccl" else "cpu")
            store = self._connect(body)
            store.set(ARRIVED_KEY, "")
            self._group = join_group(
                store, body.group_name, body.rank_offset, body.world_size, body.backend, local_address_for(store.host)
            )

    def buckets(self, body: UpdateFromDistributedBody, budget_bytes: int) -> Iterator[IncomingBucket]:
        tensors = list_tensors(body)
        total_bytes = sum(tensor.size_bytes for tensor in tensors)
        check_budget(total_bytes, budget_bytes)
        # A `load_format` means a flattened bucket, which comes in one broadcast of bytes. Any other bucket comes in one
        # broadcast for each tensor.
        broadcasts = [(tensor.dtype, tensor.size_bytes) for tensor in tensors]
        if body.load_format:
            broadcasts = [(torch.uint8, total_bytes)]
        payloads = (self._receive_broadcast(dtype, size_bytes) for dtype, size_bytes in broadcasts)
        yield IncomingBucket(tensors, payloads, notes=body.notes)

    def _broadcast(self, tensor: torch.Tensor, source: int) -> None:
        assert self._store is not None
        self._store.set(RECEIVING_KEY, "")
        self._group.broadcast(tensor, source).wait()


def list_tensors(body: UpdateFromDistributedBody) -> list[IncomingTensor]:
    """Returns the tensors that a call announces."""
    listed = zip(body.names, body.dtypes, body.shapes, strict=True)
    return [IncomingTensor(name, parse_dtype(dtype), tuple(shape)) for name, dtype, shape in listed]


def check_budget(total_bytes: int, budget_bytes: int) -> None:
    """Ends the group if a call brings more bytes than an update may have."""
    if total_bytes > budget_bytes:
        raise TrainerGroupLostError(f"the bucket's {total_bytes} bytes are over the budget of {budget_bytes}")


def parse_dtype(name: str) -> torch.dtype:
    """Returns the dtype that a trainer names, with or without the prefix "torch."."""
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise TrainerGroupLostError(f"there is no dtype {quote_for_error(name)}")
    return dtype
