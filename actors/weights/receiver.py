"""The fleet's member of a trainer's broadcast group. It writes each bucket of tensors to a file for the store."""

import asyncio
import contextlib
import math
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
from shoal.models.loading.headers import FLOAT_TYPES, encode_header

# The name in a safetensors header of each dtype that a bucket may hold. Deltas travel as uint8.
_SAFETENSORS_DTYPES = {getattr(torch, torch_name): name for name, torch_name in FLOAT_TYPES.items()}
_SAFETENSORS_DTYPES[torch.uint8] = "U8"


class BroadcastReceiver:
    """Receives what rank 0 of a trainer's group broadcasts. It raises TrainerGroupLostError if the group is broken."""

    def __init__(self, body: InitUpdateGroupBody) -> None:
        """Joins the group, and blocks until all its members have."""
        host = body.master_address.strip("[]")
        timeout = timedelta(seconds=JOIN_TIMEOUT_SECONDS)
        try:
            # Whatever can fail on this side alone comes before ARRIVED_KEY, which tells the trainer to join.
            self._buffer = torch.empty(0, dtype=torch.uint8, device="cuda" if body.backend == "nccl" else "cpu")
            local_address = local_address_for(host)
            self._store = dist.TCPStore(host, body.master_port, body.world_size, is_master=False, timeout=timeout)
            self._store.set(ARRIVED_KEY, "")
            self._group = join_group(
                self._store, body.group_name, body.rank_offset, body.world_size, body.backend, local_address
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise TrainerGroupLostError(
                f"could not join the group at {quote_for_error(host)}:{body.master_port}: {first_line(error)}"
            ) from None

    async def is_trainer_alive(self) -> bool:
        """Returns whether the trainer's TCP store still answers."""
        with contextlib.suppress(RuntimeError):
            await asyncio.to_thread(self._store.num_keys)
            return True
        return False

    def receive(self, body: UpdateFromDistributedBody, path: Path, budget_bytes: int) -> None:
        """Receives the tensors that `body` lists, and writes them to `path` as a safetensors file.

        If it refuses the bucket or cannot store it, it still takes part in every broadcast, so that the group stays in
        step. An unknown dtype or a bucket over the budget makes that impossible, and ends the group.
        """
        dtypes = [_parse_dtype(name) for name in body.dtypes]
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in zip(dtypes, body.shapes, strict=True)]
        total_bytes = sum(sizes)
        if total_bytes > budget_bytes:
            raise TrainerGroupLostError(f"the bucket's {total_bytes} bytes are over the budget of {budget_bytes}")

        # A `load_format` means a flattened bucket, which comes in one broadcast of bytes. Any other bucket comes in one
        # broadcast for each tensor.
        broadcasts = [(torch.uint8, total_bytes)] if body.load_format else list(zip(dtypes, sizes, strict=True))
        payloads = (self._receive_broadcast(dtype, size_bytes) for dtype, size_bytes in broadcasts)
        try:
            header = _encode_bucket_header(body, dtypes)
            with create_file(path, len(header) + total_bytes) as file:
                file.write(header)
                file.writelines(payloads)
        except OSError as error:
            raise make_fleet_error(f"the bucket could not be stored: {error}", error) from None
        finally:
            for _ in payloads:  # the broadcasts that are left after an error
                pass
            if self._buffer.is_cuda:  # the GPU belongs to a replica, so nothing stays allocated on it
                self._buffer = self._buffer.new_empty(0)
                torch.cuda.empty_cache()

    def _receive_broadcast(self, dtype: torch.dtype, size_bytes: int) -> memoryview:
        """Takes part in one broadcast, and returns its bytes, which are valid until the next call."""
        try:
            if size_bytes > len(self._buffer):
                self._buffer = self._buffer.new_empty(size_bytes)
            self._store.set(RECEIVING_KEY, "")
            self._group.broadcast(self._buffer[:size_bytes].view(dtype), 0).wait()
            return self._buffer[:size_bytes].cpu().numpy().data
        except RuntimeError as error:
            raise TrainerGroupLostError(f"the broadcast failed: {first_line(error)}") from None


def _parse_dtype(name: str) -> torch.dtype:
    """Returns the dtype that a trainer names, with or without the prefix "torch."."""
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise TrainerGroupLostError(f"there is no dtype {quote_for_error(name)}")
    return dtype


def _encode_bucket_header(body: UpdateFromDistributedBody, dtypes: list[torch.dtype]) -> bytes:
    """Returns the safetensors header for a bucket. Raises RefusedError if such a file cannot hold the bucket."""
    if len(set(body.names)) < len(body.names):
        raise RefusedError("the bucket names a tensor twice")
    entries = {}
    for name, shape, dtype in zip(body.names, body.shapes, dtypes, strict=True):
        if dtype not in _SAFETENSORS_DTYPES:
            raise RefusedError(f"{quote_for_error(name)} has type {dtype}, which is not supported")
        entries[name] = (_SAFETENSORS_DTYPES[dtype], tuple(shape))
    return encode_header(entries, {BUCKET_METADATA_KEY: body.notes} if body.notes else None)
