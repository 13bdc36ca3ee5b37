"""`shoal.AsyncClient`."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import aiohttp

from shoal.client.rollouts import Rollout, iter_generate_bodies, parse_rollout
from shoal.client.sync_client import Client

P = ParamSpec("P")
T = TypeVar("T")


def _in_a_thread(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    async def call(self: "AsyncClient", /, *arguments: P.args, **options: P.kwargs) -> T:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        stream = cuda.current_stream() if cuda and cuda.is_initialized() else None

        def work() -> T:
            if cuda and stream:  # a thread has a device and a stream of its own
                cuda.set_device(stream.device)
                cuda.set_stream(stream)
            return method(self._client, *arguments, **options)

        return await asyncio.to_thread(work)

    call.__doc__ = method.__doc__
    return call


class AsyncClient:
    """`Client`, with coroutines. Any number of rollouts can be under way, and cancelling one aborts it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._client = Client(*arguments, **options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def generate(self, prompts: Any, **options: Any) -> list[Rollout]:
        caller, rollouts = self._client._user, list[Rollout]()
        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(caller.timeout)) as session:
                for body in iter_generate_bodies(prompts, options):
                    headers = caller.headers() | {"Content-Type": "application/json"}
                    async with session.post(
                        f"{caller.url}/generate", data=caller.encode_body(body), headers=headers
                    ) as reply:
                        rollouts += map(parse_rollout, caller.decode_response(reply.status, await reply.read()))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise caller.make_connection_error(error) from None
        return rollouts

    update_weights = _in_a_thread(Client.update_weights)
    update_adapter = _in_a_thread(Client.update_adapter)
    unload_adapter = _in_a_thread(Client.unload_adapter)
    rollback = _in_a_thread(Client.rollback)
    weight_version = _in_a_thread(Client.weight_version)
    pause = _in_a_thread(Client.pause)
    resume = _in_a_thread(Client.resume)
    abort = _in_a_thread(Client.abort)
    sleep = _in_a_thread(Client.sleep)
    wake = _in_a_thread(Client.wake)
    close = _in_a_thread(Client.close)
