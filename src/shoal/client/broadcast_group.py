"""The trainer's end of a torch.distributed group with the fleet.

Joining a group and broadcasting both block until the other side does the same, and NCCL's first broadcast cannot be
interrupted. So the trainer posts its HTTP request first, and calls torch only once the fleet has set a key in the
group's store: `ARRIVED_KEY` to join, and `RECEIVING_KEY` (`shoal/receiving`) for each bucket.
"""

import contextlib
import functools
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed import distributed_c10d

from shoal.actors.weights.broadcast import (
    ARRIVED_KEY,
    JOIN_TIMEOUT_SECONDS,
    RECEIVING_KEY,
    join_group,
    local_address_for,
)
from shoal.client.bucket_packing import PackedBucket
from shoal.client.http_client import ClientError, FleetHttpClient
from shoal.engine.distributed.channel import listen
from shoal.models.loading.headers import FLOAT_TYPES

_POLL_SECONDS = 0.002
_GRACE_SECONDS = 2  # once an HTTP request or its torch call has failed, how long the other may take to end


class TrainerBroadcastGroup:
    """Broadcasts buckets to the fleet. After a `send` that raises, it can only be closed."""

    def __init__(self, http: FleetHttpClient, backend: str) -> None:
        if not dist.is_backend_available(backend):
            raise ValueError(f"this build of torch has no {backend}")
        self.name = f"shoal-{secrets.token_hex(8)}"
        self.backend = backend
        self._http = http
        self._broadcast: Future[None] | None = None

        address = local_address_for(http.host)
        listener = listen(address)  # bound by us, since torch would bind every interface
        port = listener.getsockname()[1]
        timeout = timedelta(seconds=JOIN_TIMEOUT_SECONDS)
        # Nothing else refers to the server, so dropping it stops it, which ends every wait on the store at both ends.
        self._server: dist.Store | None = dist.TCPStore(
            address, port, 2, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        try:
            self._store = dist.TCPStore(address, port, 2, False, timeout)
            self._group = self._join(address, port)
        except BaseException:
            self._server = None
            raise

    def send(self, packed: PackedBucket, transaction: str) -> None:
        """Broadcasts one bucket, and returns when the fleet has staged it. A refusal raises ClientError."""
        data = torch.from_numpy(packed.data).to("cuda" if self.backend == "nccl" else "cpu")
        self._store.delete_key(RECEIVING_KEY)
        request = self._start_request(
            "/update_weights_from_distributed",
            names=list(packed.entries),
            dtypes=[FLOAT_TYPES.get(dtype, "uint8") for dtype, _ in packed.entries.values()],
            shapes=[shape for _, shape in packed.entries.values()],
            notes=packed.metadata_json,
            load_format="flattened_bucket",
            transaction=transaction,
        )
        self._wait_for_key(RECEIVING_KEY, request)

        # The fleet's worker can still die before it broadcasts, so this thread stays free to see the request fail.
        self._broadcast = _start_thread(functools.partial(_broadcast, self._group, data))
        wait([request, self._broadcast], return_when=FIRST_EXCEPTION)
        _raise_refusal(request)
        self._broadcast.result()

    def close(self) -> None:
        """Ends the group on both sides."""
        with contextlib.suppress(ClientError):
            self._http.post("/destroy_weights_update_group", group_name=self.name)
        # To destroy an NCCL group would wait for a broadcast that the fleet never joined.
        distributed_c10d._abort_process_group(self._group)
        self._server = None
        if self._broadcast:
            wait([self._broadcast], _GRACE_SECONDS)

    def _join(self, address: str, port: int) -> dist.ProcessGroup:
        """Asks the fleet to join as rank 1, and joins as rank 0."""

        def stop_server_if_refused(request: Future[Any]) -> None:
            if request.exception():
                self._server = None

        rendezvous = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": 2}
        request = self._start_request("/init_weights_update_group", backend=self.backend, **rendezvous)
        self._wait_for_key(ARRIVED_KEY, request)
        request.add_done_callback(stop_server_if_refused)
        try:
            group = join_group(self._store, self.name, 0, 2, self.backend, address)
        except RuntimeError:
            _raise_refusal(request)
            raise
        try:
            request.result()
        except BaseException:
            distributed_c10d._abort_process_group(group)
            raise
        return group

    def _start_request(self, path: str, **fields: Any) -> Future[Any]:
        """Posts to a route on another thread, and returns the future of its reply."""
        return _start_thread(functools.partial(self._http.post, path, group_name=self.name, **fields))

    def _wait_for_key(self, key: str, request: Future[Any]) -> None:
        """Waits until the fleet has set that key in the store, or has answered. A refusal raises ClientError."""
        while not (request.done() or self._store.check([key])):
            wait([request], _POLL_SECONDS)
        if request.done():
            request.result()


def _broadcast(group: dist.ProcessGroup, data: Tensor) -> None:
    with torch.cuda.device_of(data):  # a new thread starts on the first GPU
        group.broadcast(data, 0).wait()


def _raise_refusal(request: Future[Any]) -> None:
    """Raises the request's error if it has one soon, since that says more than torch's closed connection."""
    wait([request], _GRACE_SECONDS)
    if request.done():
        request.result()


def _start_thread(work: Callable[[], Any]) -> Future[Any]:
    """Runs work on a daemon thread. An executor's thread would keep the process from exiting if it never returned."""
    outcome = Future[Any]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="shoal-group", daemon=True).start()
    return outcome
