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

from shoal.actors.messages import HEARTBEAT_SECONDS, Roster
from shoal.configs.errors import ShoalError

ANSWER_SECONDS = 5
ON_THE_HEAD = {"node:__internal_head__": 0.001}  # as an actor's resources

Handle = ActorHandle[Any]


async def tell(controller: Handle, method: str, *arguments: object) -> Any:
    """The answer, or None if there is none soon. Requests do not need the controller."""
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            return await getattr(controller, method).remote(*arguments)
    except (RayError, TimeoutError):
        return None


async def head_answers() -> bool:
    """Says whether Ray's head, which is where the controller runs, can be reached from this process."""
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            await asyncio.to_thread(ray.nodes)
    except (RayError, TimeoutError):
        return False
    return True


async def watch(controller: Handle) -> AsyncIterator[Roster]:
    """The roster, each time that it changes."""
    version = None
    while True:
        try:
            roster = await controller.roster.remote(version)
        except RayError:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            continue
        version = roster.version
        yield roster


class Listener:
    """One follower of one of a model's boards, named as for `Desk.board`."""

    def __init__(self, controller: Handle, model: str, board: str, who: str) -> None:
        self._controller, self._seat = controller, (model, board, who)
        self._done: int | None = None

    async def next(self, answer: object = None) -> Any:
        """Says that the last value has been carried out, and waits for another."""
        while True:
            try:
                serial, value = await self._controller.follow.remote(*self._seat, self._done, answer)
            except RayError:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                continue
            if serial != self._done:
                self._done = serial
                return value


def explain(error: Exception) -> str:
    """Why a process could not start, for the operator. Serve would only log it."""
    return str(error) if isinstance(error, ShoalError) else "".join(traceback.format_exception(error))


def unwrapped(error: RayTaskError) -> Exception:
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
