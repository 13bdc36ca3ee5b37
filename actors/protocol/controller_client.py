"""How a fleet's other processes reach its controller, which may be restarting at any time."""

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError

from shoal.actors.protocol.control import HEARTBEAT_SECONDS, RoutingTable
from shoal.configs.errors import ShoalError

CONTROLLER_TIMEOUT_SECONDS = 5
HEAD_NODE_RESOURCES = {"node:__internal_head__": 0.001}  # as an actor's resources

AnyActorHandle = ActorHandle[Any]


async def try_call_controller(controller: AnyActorHandle, method: str, *arguments: object) -> Any:
    """The answer, or None if there is none soon. Requests do not need the controller."""
    try:
        async with asyncio.timeout(CONTROLLER_TIMEOUT_SECONDS):
            return await getattr(controller, method).remote(*arguments)
    except (RayError, TimeoutError):
        return None


async def is_head_reachable() -> bool:
    """Says whether Ray's head, which is where the controller runs, can be reached from this process."""
    try:
        async with asyncio.timeout(CONTROLLER_TIMEOUT_SECONDS):
            await asyncio.to_thread(ray.nodes)
    except (RayError, TimeoutError):
        return False
    return True


async def watch_routing_table(controller: AnyActorHandle) -> AsyncIterator[RoutingTable]:
    """The roster, each time that it changes."""
    version = None
    while True:
        try:
            roster = await controller.get_routing_table.remote(version)
        except RayError:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            continue
        version = roster.version
        yield roster


class LongPollClient:
    """One follower of one of a model's boards, named as for `Desk.board`."""

    def __init__(self, controller: AnyActorHandle, model: str, channel: str, subscriber_id: str) -> None:
        self._controller, self._seat = controller, (model, channel, subscriber_id)
        self._done: int | None = None

    async def next_value(self, answer: object = None) -> Any:
        """Says that the last value has been carried out, and waits for another."""
        while True:
            try:
                serial, value = await self._controller.long_poll.remote(*self._seat, self._done, answer)
            except RayError:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                continue
            if serial != self._done:
                self._done = serial
                return value


def describe_startup_error(error: Exception) -> str:
    """Why a process could not start, for the operator. Serve would only log it."""
    return str(error) if isinstance(error, ShoalError) else "".join(traceback.format_exception(error))


def unwrap_task_error(error: RayTaskError) -> Exception:
    """A refusal as the actor raised it. Anything else keeps Ray's traceback."""
    return error.cause if isinstance(error.cause, ShoalError) else error


def session_folder() -> Path:
    """Returns the fleet's folder on this node, beside Ray's logs. Only its owner can enter it."""
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "shoal")
    with contextlib.suppress(OSError):  # on a full disk, whoever writes there reports it
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)  # an earlier release may have made it
    return folder
