"""The parts of the verl rollout backend that need no verl: the server actor, and the push of a worker's weights."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any

from torch import Tensor

import shoal

NamedTensors = Iterable[tuple[str, Tensor]] | AsyncIterable[tuple[str, Tensor]]

_STEP_PREFIX = "step-"  # begins the label of the weights of one of verl's global steps
_STOP_REASONS = {"stop": "completed", "length": "length", "abort": "aborted"}
_MEMORY_TAGS = ("weights", "kv_cache")
_A_DAY = 86400  # a pause or a sleep lasts for a training step, and the fleet ends with the trainer anyway


class ShoalServer:
    """Owns a fleet on the GPUs of verl's workers, and takes the calls that verl makes to a rollout server."""

    def __init__(self, settings: dict[str, Any], response_length: int, sampling: dict[str, Any], sleeps: bool) -> None:
        """`settings` are those of `shoal.colocate`, and `sampling` has the defaults of each request."""
        self._settings = {"pause_timeout": _A_DAY, "hold_timeout": _A_DAY} | settings
        self._response_length = response_length
        self._sampling = sampling
        self._sleeps = sleeps
        self._rejects_requests = False
        self._starting: asyncio.Task[None] | None = None

    async def start(self, workers: list[Any]) -> str:
        """Starts the fleet, unless an earlier call has, and returns its URL."""
        self._starting = self._starting or asyncio.create_task(self._start(workers))
        await self._starting
        return self._fleet.url

    async def _start(self, workers: list[Any]) -> None:
        self._fleet = await asyncio.to_thread(shoal.colocate, actors=workers, **self._settings)
        self._client = shoal.AsyncClient(**await self.client_options())

    async def client_options(self) -> dict[str, Any]:
        """Returns the arguments of a client for the fleet."""
        return {"url": self._fleet.url, "api_key": self._fleet.api_key, "admin_key": self._fleet.admin_key}

    async def generate(
        self,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        request_id: str,
        session_id: str | None = None,  # not needed, since the fleet routes by cached prefix
        **media: Any,
    ) -> dict[str, Any]:
        """Samples one response, and returns the fields of verl's `TokenOutput`."""
        if given := [name for name, value in media.items() if value]:
            raise NotImplementedError(f"this backend takes only tokens, and was given {given[0]}")
        if self._rejects_requests:
            return {"token_ids": [], "stop_reason": "aborted", "extra_fields": await self._steps_of([])}
        options = self._sampling | sampling_params
        wants_logprobs = options.pop("logprobs", False)
        max_tokens = options.pop("max_tokens", None) or options.pop("max_new_tokens", None) or self._response_length
        max_tokens = max(1, min(max_tokens, self._settings["max_model_len"] - len(prompt_ids)))
        (rollout,) = await self._client.generate([prompt_ids], rid=request_id, max_tokens=max_tokens, **options)
        return {
            "token_ids": rollout.token_ids,
            "log_probs": rollout.logprobs if wants_logprobs else None,
            "stop_reason": _STOP_REASONS[rollout.finish_reason],
            "extra_fields": await self._steps_of(rollout.versions),
        }

    async def _steps_of(self, versions: list[str]) -> dict[str, int | None]:
        """Returns the global steps of the weights that generated the first token and the last."""
        labels = versions or [await self._client.weight_version()]
        first, last = (_parse_step(label) for label in (labels[0], labels[-1]))
        return {"global_steps": last, "min_global_steps": first, "max_global_steps": last}

    async def sleep(self) -> None:
        if self._sleeps:
            await self._client.sleep(_MEMORY_TAGS)

    async def wake_up(self, tags: list[str] | None = None) -> None:
        """Wakes the fleet. verl asks for the weights alone before an update, which Shoal takes while it sleeps."""
        if tags is None or "kv_cache" in tags:
            await self._client.wake(_MEMORY_TAGS)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Aborts the running requests. Until `resume_generation`, new ones wait, or with `reject_request` abort."""
        self._rejects_requests = reject_request
        await self._client.pause("abort")

    async def resume_generation(self) -> None:
        self._rejects_requests = False
        await self._client.resume()

    async def release_kv_cache(self) -> None:
        await self._client.sleep("kv_cache")

    async def resume_kv_cache(self) -> None:
        await self._client.wake("kv_cache")

    async def stop(self) -> None:
        await asyncio.to_thread(self._fleet.stop)


async def push_weights(
    client: shoal.AsyncClient | None, weights: NamedTensors, global_steps: int | None, transport: Any
) -> None:
    """Sends a worker's weights to the fleet. Every worker calls this, and only one has a `client`.

    Producing a tensor is a collective operation, so each worker goes through all of them, even after an error.
    """
    tensors = _float_tensors(weights)
    loop = asyncio.get_running_loop()

    async def next_pair() -> tuple[str, Tensor] | None:
        return await anext(tensors, None)

    def pull_from_loop() -> Iterator[tuple[str, Tensor]]:  # runs on the client's thread
        while pair := asyncio.run_coroutine_threadsafe(next_pair(), loop).result():
            yield pair

    try:
        if client:
            label = await client.weight_version() if global_steps is None else f"{_STEP_PREFIX}{global_steps}"
            await client.update_weights(pull_from_loop(), label, transport=transport)
    finally:
        async for _ in tensors:
            pass


async def _float_tensors(weights: NamedTensors) -> AsyncIterator[tuple[str, Tensor]]:
    """Yields the weights without the integer buffers, from a training engine's iterator or a checkpoint engine's."""
    if isinstance(weights, AsyncIterable):
        async for name, tensor in weights:
            if tensor.is_floating_point():
                yield name, tensor
    else:
        for name, tensor in weights:
            if tensor.is_floating_point():
                yield name, tensor


def _parse_step(label: str) -> int | None:
    return int(label.removeprefix(_STEP_PREFIX)) if label.startswith(_STEP_PREFIX) else None
