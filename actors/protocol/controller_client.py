"""Helpers with which a fleet's other processes call its controller, which may be restarting at any time."""

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError

from shoal.actors.protocol.control import HEARTBEAT_SECONDS, RoutingTable
from shoal.actors.protocol.remote_methods import RemoteMethod
from shoal.configs.errors import ShoalError

if TYPE_CHECKING:  # ranks import this module, and need none of the HTTP bodies that the interface names
    from shoal.actors.protocol.controller_api import ControllerClient

CONTROLLER_TIMEOUT_SECONDS = 5

AnyActorHandle = ActorHandle[Any]
T = TypeVar("T")
Value = TypeVar("Value")
Answer = TypeVar("Answer")


async def result_or_none(call: Awaitable[T]) -> T | None:
    """Returns the result of a call to the controller, or None if there is none soon. Requests never depend on one."""
    try:
        async with asyncio.timeout(CONTROLLER_TIMEOUT_SECONDS):
            return await call
    except (RayError, TimeoutError):
        return None


async def is_head_reachable() -> bool:
    """Returns whether Ray's head, which is where the controller runs, can be reached from this process."""
    try:
        async with asyncio.timeout(CONTROLLER_TIMEOUT_SECONDS):
            await asyncio.to_thread(ray.nodes)
    except (RayError, TimeoutError):
        return False
    return True


async def watch_routing_table(controller: "ControllerClient") -> AsyncIterator[RoutingTable]:
    """Yields the routing table at once, and again whenever it changes or the long poll times out."""
    version = None
    while True:
        try:
            routing_table: RoutingTable = await controller.get_routing_table.remote(version)
        except RayError:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            continue
        version = routing_table.version
        yield routing_table


class LongPollClient(Generic[Value, Answer]):
    """One subscriber of one of a model's long-poll channels. `LongPollHost` is the controller's end."""

    def __init__(
        self,
        poll: RemoteMethod[[str, str, int | None, Answer | None], tuple[int, Value]],
        model: str,
        subscriber_id: str,
    ) -> None:
        """`poll` is the controller's method for the channel, such as `controller.poll_replica_target`."""
        self._poll = poll
        self._model = model
        self._subscriber_id = subscriber_id
        self._serial: int | None = None  # the serial of the last value that was returned

    async def next_value(self, answer: Answer | None = None) -> Value:
        """Tells the controller that the last value has been applied, with an answer, and waits for the next value."""
        while True:
            try:
                serial, value = await self._poll.remote(self._model, self._subscriber_id, self._serial, answer)
            except RayError:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                continue
            if serial != self._serial:
                self._serial = serial
                return value


def describe_startup_error(error: Exception) -> str:
    """Returns why a process could not start, for the operator. Serve would only log it."""
    return str(error) if isinstance(error, ShoalError) else "".join(traceback.format_exception(error))


def unwrap_task_error(error: RayTaskError) -> Exception:
    """Returns the ShoalError that an actor raised. Any other error stays wrapped, with Ray's traceback."""
    return error.cause if isinstance(error.cause, ShoalError) else error


def session_folder() -> Path:
    """Returns the fleet's folder on this node, beside Ray's logs. Only its owner can enter it."""
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "shoal")
    with contextlib.suppress(OSError):  # on a full disk, whoever writes there reports it
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)  # an earlier release may have made it
    return folder
