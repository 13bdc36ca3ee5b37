"""One update, from its beginning to its commit, in one process or in all those of a sharded trainer."""

import contextlib
import ipaddress
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import distributed as dist

from shoal.client.broadcast_group import TrainerBroadcastGroup
from shoal.client.bucket_packing import BucketBuffer, DeltaBaseline, PackedBucket, pack_bucket
from shoal.client.http_client import ClientError, FleetHttpClient, Json
from shoal.client.tensor_pieces import TensorPiece, get_named_tensors, group_into_buckets, iter_tensor_pieces

T = TypeVar("T")


class TrainerRanks:
    """The processes that push together."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group, self.is_leader = group, group is None or dist.get_rank(group) == 0

    def run_and_gather(self, work: Callable[[], T], only_leader: bool = False) -> list[T]:
        """Every result, or else every process raises."""
        if self._group is None:
            return [work()]
        outcomes: list[Any] = [None] * dist.get_world_size(self._group)
        try:
            own = [work()] if self.is_leader or not only_leader else []
        except Exception as error:
            dist.all_gather_object(outcomes, (str(error), getattr(error, "status", None)), self._group)
            raise
        dist.all_gather_object(outcomes, own, self._group)
        for outcome in outcomes:
            if isinstance(outcome, tuple):
                raise ClientError(*outcome)
        return [result for outcome in outcomes for result in outcome]


class WeightPusher:
    """Keeps what lasts from one update to the next: the group, two buffers, and the copy that deltas are taken from."""

    def __init__(self, caller: FleetHttpClient) -> None:
        self._caller = caller
        self._group: TrainerBroadcastGroup | None = None
        self._buffers: list[BucketBuffer] = []
        self._sent: DeltaBaseline = {}
        self._base: str | None = None  # the version that the copy is of

    def push(
        self, weights: object, terms: Json, transport: str, delta: bool, limit: int, group: dist.ProcessGroup | None
    ) -> tuple[str, str, int, int]:
        """Gives the version, the transport, and the bytes that were sent and that they stand for."""
        named, sharded = get_named_tensors(weights)
        team, caller = TrainerRanks(group or (dist.group.WORLD if sharded else None)), self._caller
        if not self._buffers:
            self._buffers = [BucketBuffer(shared=hasattr(os, "memfd_create")) for _ in range(2)]
        probe = self._buffers[0].name or None
        (begun,) = team.run_and_gather(
            lambda: caller.post("/begin_weight_update", exclusive=True, shared_memory=probe, **terms), only_leader=True
        )
        transaction, broadcasts = begun["transaction"], transport in ("gloo", "nccl")
        if not (delta and self._base and self._base == begun["base"]):
            self._sent.clear()
        self._base = None
        shares = transport == "shared_memory" or (
            transport == "auto" and begun["shared_memory"] and _is_loopback(caller.host)
        )
        pieces = iter_tensor_pieces(
            named, getattr(torch, begun["dtype"]), begun["tied"], team.is_leader, gather=broadcasts
        )

        def send_all() -> tuple[int, int]:
            try:
                if broadcasts and team.is_leader:
                    self._connect(transport, begun["groups"])
                buckets = group_into_buckets(pieces, limit, borrowed=not isinstance(named, list))
                return self._send(buckets, transaction, shares, broadcasts, delta)
            finally:
                for _ in pieces if sharded else ():  # the others may be gathering a tensor with us
                    pass

        try:
            sizes = team.run_and_gather(send_all)
            (ended,) = team.run_and_gather(
                lambda: caller.post("/end_weight_update", transaction=transaction), only_leader=True
            )
        except BaseException:
            self.close()
            with contextlib.suppress(ClientError):
                caller.post("/cancel_weight_update", transaction=transaction)
            raise
        if "weight_version" not in ended:
            raise ValueError("there are no tensors to send")
        self._base = ended["base"]
        used = transport if broadcasts else "shared_memory" if shares else "http"
        return ended["weight_version"], used, sum(sent for sent, _ in sizes), sum(whole for _, whole in sizes)

    def close(self) -> None:
        group, self._group, self._base, self._sent, self._buffers = self._group, None, None, {}, []
        if group:
            group.close()

    def _connect(self, backend: str, known: list[str]) -> None:
        if self._group and (self._group.backend != backend or self._group.name not in known):
            self._group.close()
            self._group = None
        self._group = self._group or TrainerBroadcastGroup(self._caller, backend)

    def _send(
        self, buckets: Iterator[list[TensorPiece]], transaction: str, shares: bool, broadcasts: bool, delta: bool
    ) -> tuple[int, int]:
        """One bucket is packed while the one before travels."""

        def deliver(packed: PackedBucket, buffer: BucketBuffer) -> None:
            if shares:
                where = {"name": buffer.name, "size": len(packed.file)}
                self._caller.post("/update_weights_from_shared_memory", transaction=transaction, **where)
            else:
                self._caller.upload("/update_weights_from_tensor", packed.file.data, transaction=transaction)

        sent = whole = 0
        with ThreadPoolExecutor(2) as pool:
            travelling: dict[BucketBuffer, Future[None]] = {}
            for bucket, buffer in zip(buckets, itertools.cycle(self._buffers[:1] if broadcasts else self._buffers)):
                if buffer in travelling:
                    travelling.pop(buffer).result()
                packed = pack_bucket(bucket, buffer, self._sent if delta else None)
                sent, whole = sent + len(packed.file), whole + sum(piece.num_bytes for piece in bucket)
                if broadcasts and self._group:
                    self._group.send(packed, transaction)
                else:
                    travelling[buffer] = pool.submit(deliver, packed, buffer)
            for delivery in travelling.values():
                delivery.result()
        return sent, whole


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
