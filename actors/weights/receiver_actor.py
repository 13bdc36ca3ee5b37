"""The Ray actor that holds the fleet's member of one broadcast group, and the files that it has received.

It is an actor of its own because torch and NCCL can hang or abort the whole process when a group fails. It is detached,
so that the group outlives a restart of the controller, and it ends itself once the controller has ended for good.
"""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

import ray

from shoal.actors.protocol.control import HEARTBEAT_SECONDS
from shoal.actors.protocol.controller_client import session_folder
from shoal.actors.protocol.controller_lifetime import has_controller
from shoal.actors.protocol.remote_methods import kill_actor, remote_method
from shoal.actors.storage.files import StoreLocation, UploadedFile, UploadInbox
from shoal.actors.weights.errors import TrainerGroupLostError
from shoal.api.protocol.training import InitUpdateGroupBody, UpdateFromDistributedBody
from shoal.api.protocol.vllm_training import PrimeRlGroupBody, VllmGroupBody
from shoal.configs.errors import RefusedError

if TYPE_CHECKING:
    from shoal.actors.weights.receiver import BroadcastReceiver, IncomingBucket

T = TypeVar("T")
ReceivedBucket = tuple[UploadedFile, bool]  # a bucket's file, and whether it is the last of its call

_JOIN_TIMEOUT_SECONDS = 480  # longer than the timeouts of the store and of gloo together. NCCL has none


class ReceiverActor:
    """Receives the buckets of a trainer's calls, one at a time. The controller gives each call an id."""

    def __init__(self, fleet: str, controller_id: str) -> None:
        self._inbox = UploadInbox(session_folder() / "inbox", ray.util.get_node_ip_address())
        self._receive_lock = asyncio.Lock()
        self._file_removers: dict[UploadedFile, contextlib.AsyncExitStack] = {}
        self._call_id = ""
        self._buckets: Iterator[IncomingBucket] = iter(())  # those that the latest call has yet to bring
        arguments = (ray.get_runtime_context().current_actor, fleet, controller_id)
        threading.Thread(target=_end_with_fleet, args=arguments, name="fleet-check", daemon=True).start()

    @remote_method
    async def join(self, body: InitUpdateGroupBody, visible_devices: str) -> None:
        """Joins the trainer's group, and returns once all its members have."""
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices
        async with asyncio.timeout(_JOIN_TIMEOUT_SECONDS):
            self._receiver = await asyncio.to_thread(_create_receiver, body)

    @remote_method
    async def receive_first(
        self, call_id: str, body: UpdateFromDistributedBody, store: StoreLocation, budget_bytes: int
    ) -> ReceivedBucket:
        """Receives a call's first bucket into a file, which stays until it is passed to `discard`."""
        async with self._receive_lock:
            await self._skip_rest()
            self._call_id = call_id
            self._buckets = self._receiver.buckets(body, budget_bytes)
            return await self._receive(store)

    @remote_method
    async def receive_next(self, call_id: str, store: StoreLocation) -> ReceivedBucket:
        """Receives a call's next bucket, as `receive_first` does."""
        async with self._receive_lock:
            if call_id != self._call_id:
                raise RefusedError("another call has begun to use the group")
            return await self._receive(store)

    @remote_method
    async def abandon(self, call_id: str) -> None:
        """Takes part in the rest of a call's broadcasts, so that the trainer is not left waiting in one."""
        async with self._receive_lock:
            if call_id == self._call_id:
                await self._skip_rest()

    @remote_method
    async def discard(self, upload: UploadedFile) -> None:
        """Removes a file that was received."""
        await self._file_removers.pop(upload).aclose()

    @remote_method
    async def forget_controller(self) -> None:
        """Gives up the call and the files that a controller left when it died."""
        async with self._receive_lock:
            await self._skip_rest()
            while self._file_removers:
                await self._file_removers.popitem()[1].aclose()

    @remote_method
    async def is_trainer_alive(self) -> bool:
        return await self._receiver.is_trainer_alive()

    @remote_method
    async def wait_for_trainer_exit(self) -> None:
        while await self._receiver.is_trainer_alive():
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _receive(self, store: StoreLocation) -> ReceivedBucket:
        async with contextlib.AsyncExitStack() as stack:
            path, upload = await stack.enter_async_context(self._inbox.new_file(store))
            bucket = await self._next_bucket()
            assert bucket
            await self._run(bucket.write, path)
            if bucket.is_last:
                await self._skip_rest()
            self._file_removers[upload] = stack.pop_all()
            return upload, bucket.is_last

    async def _skip_rest(self) -> None:
        while bucket := await self._next_bucket():
            await self._run(bucket.skip)
        self._receiver.release_gpu_memory()

    async def _next_bucket(self) -> "IncomingBucket | None":
        return await self._run(lambda: next(self._buckets, None))

    async def _run(self, work: Callable[..., T], *arguments: object) -> T:
        """Runs work that takes part in broadcasts, on a thread."""
        seconds = self._receiver.bucket_timeout_seconds
        try:
            return await asyncio.wait_for(asyncio.to_thread(work, *arguments), seconds)
        except TimeoutError:
            raise TrainerGroupLostError(f"a bucket's broadcasts did not come within {seconds} s") from None


def _create_receiver(body: InitUpdateGroupBody) -> "BroadcastReceiver":
    """Joins a group by the protocol that the body belongs to."""
    # These are imported here, so that the controller need not load torch.
    from shoal.actors.weights.receiver import ProcessGroupReceiver
    from shoal.actors.weights.stateless.receivers import PrimeRlReceiver, VllmReceiver

    if isinstance(body, VllmGroupBody):
        return VllmReceiver(body)
    if isinstance(body, PrimeRlGroupBody):
        return PrimeRlReceiver(body)
    return ProcessGroupReceiver(body)


def _end_with_fleet(actor: object, fleet: str, controller_id: str) -> None:
    while has_controller(fleet, controller_id):
        time.sleep(HEARTBEAT_SECONDS)
    kill_actor(actor)
