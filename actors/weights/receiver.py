"""The fleet's one member of a trainer's group. It writes what is broadcast to a file, for the store."""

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
from shoal.actors.weights.groups import TrainerGroupLostError
from shoal.api.errors import quote_for_error
from shoal.api.protocol.training import InitUpdateGroupBody, UpdateFromDistributedBody
from shoal.api.protocol.weight_buckets import BUCKET_METADATA_KEY
from shoal.configs.errors import RefusedError, first_line, make_fleet_error
from shoal.models.loading.headers import FLOAT_TYPES, encode_header

_TYPES = {getattr(torch, name): short for short, name in FLOAT_TYPES.items()} | {torch.uint8: "U8"}


class BroadcastReceiver:
    def __init__(self, body: InitUpdateGroupBody) -> None:
        """Blocks until all the members have come."""
        host, timeout = body.master_address.strip("[]"), timedelta(seconds=JOIN_TIMEOUT_SECONDS)
        try:
            # Whatever can fail here alone comes before the trainer is told to join.
            self._buffer = torch.empty(0, dtype=torch.uint8, device="cuda" if body.backend == "nccl" else "cpu")
            address = local_address_for(host)
            self._store = dist.TCPStore(host, body.master_port, body.world_size, is_master=False, timeout=timeout)
            self._store.set(ARRIVED_KEY, "")
            self._group = join_group(
                self._store, body.group_name, body.rank_offset, body.world_size, body.backend, address
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise TrainerGroupLostError(
                f"could not join the group at {quote_for_error(host)}:{body.master_port}: {first_line(error)}"
            ) from None

    async def is_alive(self) -> bool:
        with contextlib.suppress(RuntimeError):
            await asyncio.to_thread(self._store.num_keys)
            return True
        return False

    def receive(self, body: UpdateFromDistributedBody, path: Path, budget: int) -> None:
        """It takes all that the trainer sends even if it must refuse some, so that the group stays in step."""
        dtypes = [getattr(torch, name.removeprefix("torch."), None) for name in body.dtypes]
        if unknown := [name for name, d in zip(body.dtypes, dtypes, strict=True) if not isinstance(d, torch.dtype)]:
            raise TrainerGroupLostError(f"there is no dtype {quote_for_error(unknown[0])}")
        kinds = [(d, math.prod(s) * d.itemsize) for d, s in zip(dtypes, body.shapes, strict=True) if d]
        if (total := sum(size for _, size in kinds)) > budget:
            raise TrainerGroupLostError(f"the bucket's {total} bytes are over the budget of {budget}")
        arrivals = (self._take(*kind) for kind in ([(torch.uint8, total)] if body.load_format else kinds))
        try:
            if len(set(body.names)) < len(body.names):
                raise RefusedError("the bucket names a tensor twice")
            entries = {}
            for name, shape, (dtype, _) in zip(body.names, body.shapes, kinds, strict=True):
                if dtype not in _TYPES:
                    raise RefusedError(f"{quote_for_error(name)} has type {dtype}, which is not supported")
                entries[name] = _TYPES[dtype], tuple(shape)
            start = encode_header(entries, {BUCKET_METADATA_KEY: body.notes} if body.notes else None)
            with create_file(path, len(start) + total) as file:
                file.write(start)
                file.writelines(arrivals)
        except OSError as error:
            raise make_fleet_error(f"the bucket could not be stored: {error}") from None
        finally:
            for _ in arrivals:
                pass
            if self._buffer.is_cuda:  # the GPU is a replica's
                self._buffer = self._buffer.new_empty(0)
                torch.cuda.empty_cache()

    def _take(self, dtype: torch.dtype, size: int) -> memoryview:
        try:
            if size > len(self._buffer):
                self._buffer = self._buffer.new_empty(size)
            self._store.set(RECEIVING_KEY, "")
            self._group.broadcast(self._buffer[:size].view(dtype), 0).wait()
            return self._buffer[:size].cpu().numpy().data
        except RuntimeError as error:
            raise TrainerGroupLostError(f"the broadcast failed: {first_line(error)}") from None
