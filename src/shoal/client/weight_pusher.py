"""Runs a weight update from begin to commit, in one process or in all the processes of a sharded trainer."""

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
from shoal.client.direct_upload import DirectUpload
from shoal.client.handle_sender import send_buckets_by_handle
from shoal.client.http_client import ClientError, FleetHttpClient, Json
from shoal.client.tensor_pieces import TensorPiece, get_named_tensors, group_into_buckets, iter_tensor_pieces

T = TypeVar("T")

_BROADCAST_TRANSPORTS = ("gloo", "nccl")


class TrainerRanks:
    """The trainer's processes that push an update together. With no group, it is this process alone."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.is_leader = group is None or dist.get_rank(group) == 0

    def run_and_gather(self, work: Callable[[], T], only_leader: bool = False) -> list[T]:
        """Runs `work` in every process, or only in the leader, and returns all the results to each process.

        If it fails in any process, every process raises.
        """
        if self._group is None:
            return [work()]
        outcomes: list[Any] = [None] * dist.get_world_size(self._group)
        try:
            results = [work()] if self.is_leader or not only_leader else []
        except Exception as error:
            dist.all_gather_object(outcomes, (str(error), getattr(error, "status", None)), self._group)
            raise
        dist.all_gather_object(outcomes, results, self._group)
        for outcome in outcomes:
            # A process that failed sent a tuple of its message and status, and one that succeeded sent a list.
            if isinstance(outcome, tuple):
                raise ClientError(*outcome)
        return [result for outcome in outcomes for result in outcome]


class WeightPusher:
    """Pushes weight updates to a fleet.

    Between updates it keeps the broadcast group, two buffers, and the copy of the weights that deltas are taken from.
    """

    def __init__(self, http: FleetHttpClient) -> None:
        self._http = http
        self._group: TrainerBroadcastGroup | None = None
        self._buffers: list[BucketBuffer] = []
        # A direct upload is not encrypted, so `auto` does not choose it for a fleet that is behind TLS.
        self._tries_direct = http.url.startswith("http:")
        self._baseline: DeltaBaseline = {}
        # The fleet's name for the manifest of the weights that the baseline copies, or None if that is unknown.
        self._baseline_manifest: str | None = None

    def push(
        self,
        weights: object,
        update_options: Json,
        transport: str,
        delta: bool,
        bucket_bytes: int,
        group: dist.ProcessGroup | None,
    ) -> tuple[str, str, int, int]:
        """Runs one update. Returns its version, the transport used, the bytes sent, and the bytes of the tensors."""
        named, sharded = get_named_tensors(weights)
        ranks = TrainerRanks(group or (dist.group.WORLD if sharded else None))
        if not self._buffers:
            self._buffers = [BucketBuffer(shared=hasattr(os, "memfd_create")) for _ in range(2)]
        wants_direct = transport == "direct" or (transport == "auto" and self._tries_direct)
        begun = self._begin(ranks, update_options | {"direct": wants_direct})
        transaction = begun["transaction"]
        # "base" names the fleet's current manifest. Deltas are valid only if that is still the one that this pusher
        # last committed. With an empty baseline, every tensor is sent whole.
        if not (delta and self._baseline_manifest and self._baseline_manifest == begun["base"]):
            self._baseline.clear()
        self._baseline_manifest = None
        direct = self._choose_direct_upload(begun, ranks, is_required=transport == "direct")
        if direct:
            transport = "direct"
        elif transport in ("auto", "direct"):
            is_same_host = begun["shared_memory"] and _is_loopback(self._http.host)
            transport = "shared_memory" if is_same_host else "http"
        use_broadcast = transport in _BROADCAST_TRANSPORTS
        dtype = getattr(torch, begun["dtype"])
        pieces = iter_tensor_pieces(named, dtype, begun["tied"], ranks.is_leader, gather=use_broadcast)

        def send_all() -> tuple[int, int]:
            try:
                if use_broadcast and ranks.is_leader:
                    self._ensure_group(transport, begun["groups"])
                borrowed = not isinstance(named, list)
                buckets = group_into_buckets(pieces, bucket_bytes, borrowed, direct.node_for if direct else lambda _: 0)
                if transport == "cuda_ipc":
                    num_bytes = send_buckets_by_handle(self._http, buckets, transaction)
                    return num_bytes, num_bytes
                return self._send_buckets(buckets, transaction, transport, delta, direct)
            finally:
                # Producing a piece may be a collective operation. Even after an error, this process goes through the
                # remaining pieces, or the other processes would wait for it for ever.
                if sharded:
                    for _ in pieces:
                        pass

        try:
            sizes = ranks.run_and_gather(send_all)
            (ended,) = ranks.run_and_gather(
                lambda: self._http.post("/end_weight_update", transaction=transaction), only_leader=True
            )
        except BaseException:
            self.close()
            with contextlib.suppress(ClientError):
                self._http.post("/cancel_weight_update", transaction=transaction)
            raise
        # The fleet's reply has no version if no bucket was sent.
        if "weight_version" not in ended:
            raise ValueError("there are no tensors to send")
        self._baseline_manifest = ended["base"]
        bytes_sent = sum(size for size, _ in sizes)
        tensor_bytes = sum(size for _, size in sizes)
        return ended["weight_version"], transport, bytes_sent, tensor_bytes

    def close(self) -> None:
        """Leaves the broadcast group, and drops the buffers and the baseline."""
        group = self._group
        self._group = None
        self._baseline_manifest = None
        self._baseline = {}
        self._buffers = []
        if group:
            group.close()

    def _begin(self, ranks: TrainerRanks, update_options: Json) -> Any:
        """Opens the transaction from the leader, and returns the fleet's reply in every process."""
        probe = self._buffers[0].name or None  # the reply says whether the gateway can open this buffer

        def post() -> Any:
            return self._http.post("/begin_weight_update", exclusive=True, shared_memory=probe, **update_options)

        return ranks.run_and_gather(post, only_leader=True)[0]

    def _choose_direct_upload(self, begun: Any, ranks: TrainerRanks, is_required: bool) -> DirectUpload | None:
        """Returns the way to the nodes that the fleet has named, or None to send through the gateway."""
        if not begun["direct"]:
            return None
        direct = DirectUpload(self._http, begun["transaction"], begun["direct"])
        # All the processes must agree, or the pieces of one tensor could be staged on different nodes.
        if is_required or all(ranks.run_and_gather(direct.is_reachable)):
            return direct
        self._tries_direct = False  # since finding that out again would take time
        return None

    def _ensure_group(self, backend: str, fleet_groups: list[str]) -> None:
        """Keeps the broadcast group if it has that backend and the fleet still knows it, or else makes a new one."""
        if self._group and (self._group.backend != backend or self._group.name not in fleet_groups):
            self._group.close()
            self._group = None
        self._group = self._group or TrainerBroadcastGroup(self._http, backend)

    def _send_buckets(
        self,
        buckets: Iterator[list[TensorPiece]],
        transaction: str,
        transport: str,
        delta: bool,
        direct: DirectUpload | None,
    ) -> tuple[int, int]:
        """Sends the buckets, and returns the bytes sent and the bytes of their tensors.

        Except in a broadcast, one bucket is packed while the one before it is in flight.
        """
        use_broadcast = transport in _BROADCAST_TRANSPORTS

        def deliver(packed: PackedBucket, buffer: BucketBuffer) -> None:
            if direct:
                direct.send(packed)
            elif transport == "shared_memory":
                location = {"name": buffer.name, "size": len(packed.file)}
                self._http.post("/update_weights_from_shared_memory", transaction=transaction, **location)
            else:
                self._http.upload("/update_weights_from_tensor", packed.file.data, transaction=transaction)

        bytes_sent = tensor_bytes = 0
        with ThreadPoolExecutor(2) as pool:
            in_flight: dict[BucketBuffer, Future[None]] = {}
            for bucket, buffer in zip(buckets, itertools.cycle(self._buffers[:1] if use_broadcast else self._buffers)):
                if buffer in in_flight:
                    in_flight.pop(buffer).result()
                packed = pack_bucket(bucket, buffer, self._baseline if delta else None)
                bytes_sent += len(packed.file)
                tensor_bytes += sum(piece.num_bytes for piece in bucket)
                if use_broadcast and self._group:
                    self._group.send(packed, transaction)
                else:
                    in_flight[buffer] = pool.submit(deliver, packed, buffer)
            for delivery in in_flight.values():
                delivery.result()
        return bytes_sent, tensor_bytes


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
