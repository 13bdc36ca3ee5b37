"""A model's trainers' groups. Each has an actor of its own, since torch can hang or abort with a group."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from enum import StrEnum
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from shoal.actors.protocol.control import HEARTBEAT_SECONDS, Heartbeat
from shoal.actors.protocol.controller_client import HEAD_NODE_RESOURCES, AnyActorHandle, session_folder
from shoal.actors.storage.files import StoreLocation, UploadedFile, UploadInbox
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


class TrainerGroupLostError(RefusedError):
    """The group is of no more use."""


class _ReceiverActor:
    async def join(self, body: InitUpdateGroupBody, visible_devices: str) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices
        from shoal.actors.weights.receiver import BroadcastReceiver  # here, so that the controller need not load torch

        self._receiver = await asyncio.to_thread(BroadcastReceiver, body)
        self._inbox, self._in_turn = (
            UploadInbox(session_folder() / "inbox", ray.util.get_node_ip_address()),
            asyncio.Lock(),
        )
        self._uploads: dict[UploadedFile, contextlib.AsyncExitStack] = {}

    async def receive(self, body: UpdateFromDistributedBody, store: StoreLocation, budget: int) -> UploadedFile:
        async with self._in_turn, contextlib.AsyncExitStack() as stack:
            path, upload = await stack.enter_async_context(self._inbox.new_file(store))
            await asyncio.to_thread(self._receiver.receive, body, path, budget)
            self._uploads[upload] = stack.pop_all()
            return upload

    async def discard(self, upload: UploadedFile) -> None:
        await self._uploads.pop(upload).aclose()

    async def is_alive(self) -> bool:
        return await self._receiver.is_alive()

    async def outlive(self) -> None:
        while await self.is_alive():
            await asyncio.sleep(HEARTBEAT_SECONDS)


class TrainerGroups:
    def __init__(self, on_closed: Callable[[str, GroupEnd], None]) -> None:
        """`gone` is told each group that ends, and why."""
        self._gone = on_closed
        self._actors: dict[str, AnyActorHandle] = {}
        self._watchers = BackgroundTasks()

    async def open(self, body: InitUpdateGroupBody, replicas: list[Heartbeat]) -> None:
        """A member of an NCCL group shares the GPU of a replica's first rank."""
        name, devices = body.group_name, ""
        where: dict[str, Any] = {"resources": HEAD_NODE_RESOURCES}
        if body.backend == "nccl":
            if not (host := next((r for r in replicas if (r.numerics or "").startswith("cuda")), None)):
                raise RefusedError("the nccl backend needs a replica that is ready on a GPU; use gloo")
            devices, where = host.visible_devices, {"label_selector": {"ray.io/node-id": host.ranks[0].node_id}}
        self.close(name, GroupEnd.REPLACED)
        if len(self._actors) >= MAX_GROUPS:
            raise RefusedError(f"the model has {MAX_GROUPS} groups already; destroy one")
        actors: Any = ray.remote(_ReceiverActor)
        self._actors[name] = actor = actors.options(num_cpus=0, **where).remote()
        await self._call(name, actor, "join", body, devices)
        self._watchers.start(self._watch(name, actor))

    def names(self) -> list[str]:
        return list(self._actors)

    def close(self, name: str, why: GroupEnd) -> bool:
        if actor := self._actors.pop(name, None):
            ray.kill(actor)
            self._gone(name, why)
        return actor is not None

    @contextlib.asynccontextmanager
    async def receive(
        self, body: UpdateFromDistributedBody, store: StoreLocation, budget: int
    ) -> AsyncIterator[UploadedFile]:
        if not (actor := self._actors.get(name := body.group_name)):
            raise RefusedError(f"there is no group {quote_for_error(name)}; make it with /init_weights_update_group")
        upload = await self._call(name, actor, "receive", body, store, budget)
        try:
            yield upload
        finally:
            actor.discard.remote(upload)

    async def close_if_dead(self, name: str) -> None:
        """Closes the group if its trainer has gone."""
        if actor := self._actors.get(name):
            with contextlib.suppress(TrainerGroupLostError):
                if not await self._call(name, actor, "is_alive"):
                    self._lose(name, actor)

    async def _watch(self, name: str, actor: AnyActorHandle) -> None:
        with contextlib.suppress(TrainerGroupLostError):
            await self._call(name, actor, "outlive")
        self._lose(name, actor)

    def _lose(self, name: str, actor: AnyActorHandle) -> None:
        if self._actors.get(name) is actor:
            self.close(name, GroupEnd.LOST)

    async def _call(self, name: str, actor: AnyActorHandle, method: str, *arguments: object) -> Any:
        try:
            return await getattr(actor, method).remote(*arguments)
        except RayError as error:
            cause = (
                error.cause
                if isinstance(error, RayTaskError)
                else TrainerGroupLostError(f"the group {quote_for_error(name)} has ended")
            )
            if isinstance(cause, TrainerGroupLostError) or not isinstance(cause, ShoalError):
                self._lose(name, actor)
            raise (cause if isinstance(cause, ShoalError) else TrainerGroupLostError(repr(cause))) from None
