"""Manages the torch.distributed groups over which a model's trainers broadcast weights to the fleet.

The fleet has one member in each group. That member runs in a separate Ray actor, because torch can hang or abort the
whole process when a group fails.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator
from enum import StrEnum
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from shoal.actors.policies.group_placement import GroupHost, choose_group_host
from shoal.actors.protocol.control import HEARTBEAT_SECONDS, Heartbeat
from shoal.actors.protocol.controller_client import session_folder
from shoal.actors.protocol.remote_methods import kill_actor, remote_method
from shoal.actors.ray_internals import HEAD_NODE_RESOURCES
from shoal.actors.storage.files import StoreLocation, UploadedFile, UploadInbox
from shoal.actors.weights.errors import TrainerGroupLostError
from shoal.api.errors import quote_for_error
from shoal.api.protocol.training import InitUpdateGroupBody, UpdateFromDistributedBody
from shoal.configs.errors import RefusedError, ShoalError
from shoal.engine.background_tasks import BackgroundTasks

MAX_GROUPS = 64


class GroupEnd(StrEnum):
    """Why a trainer's group ended. Each value completes the sentence "the group ..."."""

    LOST = "was lost"
    DESTROYED = "was destroyed"
    REPLACED = "was made anew"


class _ReceiverActor:
    """The Ray actor that holds the fleet's member of one group, and the files that it has received."""

    @remote_method
    async def join(self, body: InitUpdateGroupBody, visible_devices: str) -> None:
        """Joins the trainer's group, and returns once all its members have."""
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices
        from shoal.actors.weights.receiver import BroadcastReceiver  # here, so that the controller need not load torch

        self._receiver = await asyncio.to_thread(BroadcastReceiver, body)
        self._inbox = UploadInbox(session_folder() / "inbox", ray.util.get_node_ip_address())
        self._receive_lock = asyncio.Lock()
        self._file_removers: dict[UploadedFile, contextlib.AsyncExitStack] = {}

    @remote_method
    async def receive(self, body: UpdateFromDistributedBody, store: StoreLocation, budget_bytes: int) -> UploadedFile:
        """Receives one bucket of tensors into a file, which stays until it is passed to `discard`."""
        async with self._receive_lock, contextlib.AsyncExitStack() as stack:
            path, upload = await stack.enter_async_context(self._inbox.new_file(store))
            await asyncio.to_thread(self._receiver.receive, body, path, budget_bytes)
            self._file_removers[upload] = stack.pop_all()
            return upload

    @remote_method
    async def discard(self, upload: UploadedFile) -> None:
        """Removes a file that `receive` returned."""
        await self._file_removers.pop(upload).aclose()

    @remote_method
    async def is_trainer_alive(self) -> bool:
        return await self._receiver.is_trainer_alive()

    @remote_method
    async def wait_for_trainer_exit(self) -> None:
        while await self._receiver.is_trainer_alive():
            await asyncio.sleep(HEARTBEAT_SECONDS)


class _ReceiverHandle:
    """Creates a `_ReceiverActor`, and makes typed calls to it. The calls raise Ray's errors."""

    def __init__(self, placement_options: dict[str, Any]) -> None:
        actor_class: Any = ray.remote(_ReceiverActor)
        self._actor: _ReceiverActor = actor_class.options(num_cpus=0, **placement_options).remote()

    async def join(self, body: InitUpdateGroupBody, visible_devices: str) -> None:
        await self._actor.join.remote(body, visible_devices)

    async def receive(self, body: UpdateFromDistributedBody, store: StoreLocation, budget_bytes: int) -> UploadedFile:
        return await self._actor.receive.remote(body, store, budget_bytes)

    def discard_in_background(self, upload: UploadedFile) -> None:
        self._actor.discard.remote(upload)

    async def is_trainer_alive(self) -> bool:
        return await self._actor.is_trainer_alive.remote()

    async def wait_for_trainer_exit(self) -> None:
        await self._actor.wait_for_trainer_exit.remote()

    def kill(self) -> None:
        kill_actor(self._actor)


class TrainerGroups:
    """The open broadcast groups of one model, by name. It lives in the controller."""

    def __init__(self, on_closed: Callable[[str, GroupEnd], None]) -> None:
        """Takes a callback, which is called with the name of each group that ends and the reason."""
        self._on_closed = on_closed
        self._receivers: dict[str, _ReceiverHandle] = {}
        self._watchers = BackgroundTasks()

    async def open(self, body: InitUpdateGroupBody, replicas: list[Heartbeat]) -> None:
        """Joins a trainer's group, in place of any earlier group of that name.

        The member runs on the node of one of `replicas`, and under NCCL shares the GPU of its first rank. If there is
        no such replica, the member of a gloo group runs on Ray's head.
        """
        name = body.group_name
        needs_gpu = body.backend == "nccl"
        hosts = [_as_group_host(replica) for replica in replicas]
        host = choose_group_host(hosts, needs_gpu, body.master_address, ray.util.get_node_ip_address())
        if needs_gpu and not host:
            raise RefusedError("the nccl backend needs a replica that is ready on a GPU; use gloo")
        visible_devices = (host.gpus or "") if host and needs_gpu else ""
        placement_options: dict[str, Any] = {"resources": HEAD_NODE_RESOURCES}
        if host:
            placement_options = {"label_selector": {"ray.io/node-id": host.node_id}}

        self.close(name, GroupEnd.REPLACED)
        if len(self._receivers) >= MAX_GROUPS:
            raise RefusedError(f"the model has {MAX_GROUPS} groups already; destroy one")
        receiver = _ReceiverHandle(placement_options)
        self._receivers[name] = receiver
        with self._translate_errors(name, receiver):
            await receiver.join(body, visible_devices)
        self._watchers.start(self._close_when_trainer_exits(name, receiver))

    def names(self) -> list[str]:
        return list(self._receivers)

    def close(self, name: str, reason: GroupEnd) -> bool:
        """Ends a group, and returns whether there was one of that name."""
        receiver = self._receivers.pop(name, None)
        if receiver is None:
            return False
        receiver.kill()
        self._on_closed(name, reason)
        return True

    @contextlib.asynccontextmanager
    async def receive(
        self, body: UpdateFromDistributedBody, store: StoreLocation, budget_bytes: int
    ) -> AsyncIterator[UploadedFile]:
        """Receives the bucket that `body` announces, and yields it as a file, which is removed on exit."""
        name = body.group_name
        receiver = self._receivers.get(name)
        if receiver is None:
            raise RefusedError(f"there is no group {quote_for_error(name)}; make it with /init_weights_update_group")
        with self._translate_errors(name, receiver):
            upload = await receiver.receive(body, store, budget_bytes)
        try:
            yield upload
        finally:
            receiver.discard_in_background(upload)

    async def close_if_dead(self, name: str) -> None:
        """Closes the group if its trainer has gone."""
        if receiver := self._receivers.get(name):
            with contextlib.suppress(TrainerGroupLostError), self._translate_errors(name, receiver):
                if not await receiver.is_trainer_alive():
                    self._close_as_lost(name, receiver)

    async def _close_when_trainer_exits(self, name: str, receiver: _ReceiverHandle) -> None:
        with contextlib.suppress(TrainerGroupLostError), self._translate_errors(name, receiver):
            await receiver.wait_for_trainer_exit()
        self._close_as_lost(name, receiver)

    def _close_as_lost(self, name: str, receiver: _ReceiverHandle) -> None:
        """Closes the receiver's group, unless a newer group has taken its name."""
        if self._receivers.get(name) is receiver:
            self.close(name, GroupEnd.LOST)

    @contextlib.contextmanager
    def _translate_errors(self, name: str, receiver: _ReceiverHandle) -> Iterator[None]:
        """Turns Ray's errors from calls to a receiver into ShoalErrors.

        The group stays open after an error that concerns only one bucket. Any other error closes it, and is raised as a
        TrainerGroupLostError.
        """
        try:
            yield
        except RayError as error:
            cause: Exception
            if not isinstance(error, RayTaskError):
                cause = TrainerGroupLostError(f"the group {quote_for_error(name)} has ended")
            elif isinstance(error.cause, ShoalError):
                cause = error.cause
            else:
                cause = TrainerGroupLostError(repr(error.cause))
            if isinstance(cause, TrainerGroupLostError):
                self._close_as_lost(name, receiver)
            raise cause from None


def _as_group_host(replica: Heartbeat) -> GroupHost:
    rank = replica.ranks[0]
    gpus = replica.visible_devices if (replica.numerics or "").startswith("cuda") else None
    return GroupHost(rank.node, rank.node_id, replica.state != "ready", gpus)
