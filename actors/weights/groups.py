"""Manages the groups over which a model's trainers broadcast weights to the fleet.

The fleet has one member in each group, which runs in a `ReceiverActor`. A restarted controller finds those actors again
by their names.
"""

import contextlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from enum import StrEnum
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from shoal.actors.controller.target_state import short_hash
from shoal.actors.policies.group_placement import GroupHost, choose_group_host
from shoal.actors.protocol.control import Heartbeat
from shoal.actors.protocol.remote_methods import FLEET_NAMESPACE, find_actor, kill_actor
from shoal.actors.ray_internals import HEAD_NODE_RESOURCES
from shoal.actors.storage.files import StoreLocation, UploadedFile
from shoal.actors.weights.errors import TrainerGroupLostError
from shoal.actors.weights.receiver_actor import ReceiverActor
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


class TrainerGroups:
    """The open broadcast groups of one model, by name. It lives in the controller."""

    def __init__(self, model: str, on_closed: Callable[[str, GroupEnd], None]) -> None:
        """`on_closed` is called with the name of each group that ends, and the reason."""
        self._model = model
        self._on_closed = on_closed
        self._receivers: dict[str, ReceiverActor] = {}
        self._watchers = BackgroundTasks()
        if _is_restarted_actor():
            self._adopt_receivers()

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
        receiver = self._start_receiver(name, placement_options)
        self._receivers[name] = receiver
        with self._translate_errors(name, receiver):
            await receiver.join.remote(body, visible_devices)
        self._watchers.start(self._close_when_trainer_exits(name, receiver))

    def names(self) -> list[str]:
        return list(self._receivers)

    def close(self, name: str, reason: GroupEnd) -> bool:
        """Ends a group, and returns whether there was one of that name."""
        receiver = self._receivers.pop(name, None)
        if receiver is None:
            return False
        kill_actor(receiver)
        self._on_closed(name, reason)
        return True

    @contextlib.asynccontextmanager
    async def receive(
        self, body: UpdateFromDistributedBody, store: StoreLocation, budget_bytes: int
    ) -> AsyncIterator[AsyncIterator[UploadedFile]]:
        """Gives the one or more buckets that `body` announces, each as a file that is removed when the next is taken.

        If the block ends early, the rest is still received, so that the group stays in step.
        """
        name = body.group_name
        receiver = self._receivers.get(name)
        if receiver is None:
            raise RefusedError(f"there is no group {quote_for_error(name)}; make it with {body.INIT_ROUTE}")
        async with contextlib.aclosing(self._receive_buckets(receiver, body, store, budget_bytes)) as uploads:
            yield uploads

    async def close_if_dead(self, name: str) -> None:
        """Closes the group if its trainer has gone."""
        if receiver := self._receivers.get(name):
            with contextlib.suppress(TrainerGroupLostError), self._translate_errors(name, receiver):
                if not await receiver.is_trainer_alive.remote():
                    self._close_as_lost(name, receiver)

    async def _receive_buckets(
        self, receiver: ReceiverActor, body: UpdateFromDistributedBody, store: StoreLocation, budget_bytes: int
    ) -> AsyncGenerator[UploadedFile]:
        """Yields a call's buckets. Each arrives while the caller stages the one before."""
        name = body.group_name
        call_id = secrets.token_hex(8)
        arriving = receiver.receive_first.remote(call_id, body, store, budget_bytes)
        is_last = False
        try:
            while not is_last:
                with self._translate_errors(name, receiver):
                    upload, is_last = await arriving
                if not is_last:
                    arriving = receiver.receive_next.remote(call_id, store)
                try:
                    yield upload
                finally:
                    receiver.discard.remote(upload)
        finally:
            if not is_last:
                with contextlib.suppress(ShoalError), self._translate_errors(name, receiver):
                    unwanted, _ = await arriving
                    receiver.discard.remote(unwanted)
                with contextlib.suppress(ShoalError), self._translate_errors(name, receiver):
                    await receiver.abandon.remote(call_id)

    def _actor_name_prefix(self) -> str:
        """Returns how the names of the model's receivers begin. The controller keeps its id when it restarts."""
        return f"trainer-group:{ray.get_runtime_context().get_actor_id()}:{short_hash(self._model)}:"

    def _start_receiver(self, name: str, placement_options: dict[str, Any]) -> ReceiverActor:
        context = ray.get_runtime_context()
        actor_class: Any = ray.remote(ReceiverActor)
        receiver: ReceiverActor = actor_class.options(
            # The random part is needed because an actor that was just killed may still hold its name.
            name=f"{self._actor_name_prefix()}{secrets.token_hex(4)}:{name}",
            namespace=FLEET_NAMESPACE,
            lifetime="detached",
            num_cpus=0,
            **placement_options,
        ).remote(context.get_actor_name(), context.get_actor_id())
        return receiver

    def _adopt_receivers(self) -> None:
        """Takes over the groups that were open when the controller died."""
        prefix = self._actor_name_prefix()
        actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
        for actor_name in (actor["name"] for actor in actors if actor["name"].startswith(prefix)):
            if receiver := find_actor(actor_name):
                name = actor_name.removeprefix(prefix).partition(":")[2]
                self._receivers[name] = receiver
                self._watchers.start(self._reset_adopted(name, receiver, receiver.forget_controller.remote()))
                self._watchers.start(self._close_when_trainer_exits(name, receiver))

    async def _reset_adopted(self, name: str, receiver: ReceiverActor, resetting: Awaitable[None]) -> None:
        with contextlib.suppress(ShoalError), self._translate_errors(name, receiver):
            await resetting

    async def _close_when_trainer_exits(self, name: str, receiver: ReceiverActor) -> None:
        with contextlib.suppress(TrainerGroupLostError), self._translate_errors(name, receiver):
            await receiver.wait_for_trainer_exit.remote()
        self._close_as_lost(name, receiver)

    def _close_as_lost(self, name: str, receiver: ReceiverActor) -> None:
        """Closes the receiver's group, unless a newer group has taken its name."""
        if self._receivers.get(name) is receiver:
            self.close(name, GroupEnd.LOST)

    @contextlib.contextmanager
    def _translate_errors(self, name: str, receiver: ReceiverActor) -> Iterator[None]:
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


def _is_restarted_actor() -> bool:
    if not ray.is_initialized():
        return False
    context = ray.get_runtime_context()
    return bool(context.get_actor_id() and context.was_current_actor_reconstructed)


def _as_group_host(replica: Heartbeat) -> GroupHost:
    rank = replica.ranks[0]
    gpus = replica.visible_devices if (replica.numerics or "").startswith("cuda") else None
    return GroupHost(rank.node, rank.node_id, replica.state != "ready", gpus)
