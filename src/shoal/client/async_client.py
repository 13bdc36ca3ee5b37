"""`shoal.AsyncClient`, the trainer's client for asyncio programs.

Rollouts are sent with aiohttp, since httpx takes nearly twice the CPU time for hundreds of concurrent requests. Their
headers, bodies and errors come from `http_client`, and every other method is `Client`'s, run on a thread.
"""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import aiohttp

from shoal.client.http_client import JSON_CONTENT_TYPE, ClientError, build_headers, describe_no_answer
from shoal.client.rollouts import Rollout, RolloutBatch
from shoal.client.sync_client import Client

P = ParamSpec("P")
T = TypeVar("T")


def _run_in_thread(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    """Returns a coroutine method that runs a method of `Client` on a thread, with the caller's CUDA stream."""

    async def call(self: "AsyncClient", /, *arguments: P.args, **options: P.kwargs) -> T:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        stream = cuda.current_stream() if cuda and cuda.is_initialized() else None

        def work() -> T:
            if cuda and stream:  # each thread has its own current device and stream
                cuda.set_device(stream.device)
                cuda.set_stream(stream)
            return method(self._client, *arguments, **options)

        return await asyncio.to_thread(work)

    call.__doc__ = method.__doc__
    return call


class AsyncClient:
    """Offers the methods of `Client` as coroutines.

    Any number of rollouts can be under way, and cancelling one aborts it.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._client = Client(*arguments, **options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def generate(self, prompts: Any, **options: Any) -> list[Rollout]:
        """Returns `n` rollouts for each prompt, in order. A prompt is a text or token ids."""
        return await self._run_batch(RolloutBatch.from_prompts(prompts, options))

    async def chat(self, messages: Any, **options: Any) -> list[Rollout]:
        """Returns `n` rollouts for a list of messages, or for each of several, under the model's chat template."""
        return await self._run_batch(RolloutBatch.from_chats(messages, options))

    async def _run_batch(self, batch: RolloutBatch) -> list[Rollout]:
        http = self._client._inference_http
        headers = build_headers(http.key, JSON_CONTENT_TYPE)
        rollouts: list[Rollout] = []
        try:
            # Each call has its own session, so no connection pool limits how many run at once.
            async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(http.timeout)) as session:
                for body in batch.iter_bodies():
                    async with session.post(f"{http.url}/generate", data=http.encode_body(body)) as response:
                        results = http.decode_reply(response.status, await response.read())
                    rollouts += map(batch.parse, results)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ClientError(describe_no_answer(http.url, error)) from None
        return rollouts

    update_weights = _run_in_thread(Client.update_weights)
    update_adapter = _run_in_thread(Client.update_adapter)
    unload_adapter = _run_in_thread(Client.unload_adapter)
    rollback = _run_in_thread(Client.rollback)
    wait_until_durable = _run_in_thread(Client.wait_until_durable)
    weight_version = _run_in_thread(Client.weight_version)
    pause = _run_in_thread(Client.pause)
    resume = _run_in_thread(Client.resume)
    abort = _run_in_thread(Client.abort)
    sleep = _run_in_thread(Client.sleep)
    wake = _run_in_thread(Client.wake)
    close = _run_in_thread(Client.close)
