"""A benchmark's client of a changing fleet. It records the time of every token, and calls the admin routes."""

import asyncio
import contextlib
import json
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families


@dataclass
class StreamTrace:
    """The tokens that one streamed completion has returned so far, and when each arrived."""

    status: int = 0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # when each token arrived, by time.monotonic()
    cached_tokens: int = 0
    is_complete: bool = False

    def longest_gap(self, since: float) -> float:
        """Returns the longest wait between two tokens, in seconds, among the waits that ended after `since`."""
        return max((b - a for a, b in zip(self.times, self.times[1:], strict=False) if b > since), default=0.0)


def seeded_prompt(seed: object, length: int) -> list[int]:
    """Returns random token ids that depend only on the seed's text."""
    return random.Random(str(seed)).choices(range(1000, 30_000), k=length)


class FleetBenchClient:
    """An HTTP client of a fleet that serves one model. The caller closes `session`."""

    def __init__(self, url: str) -> None:
        timeout = aiohttp.ClientTimeout(total=1800)
        self.session = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=timeout)

    async def stream(
        self, trace: StreamTrace, tokens: list[int], length: int, seed: int = 0, **fields: object
    ) -> StreamTrace:
        """Streams a completion of `length` tokens into `trace`, which can be read meanwhile, and returns it."""
        body = {"prompt": tokens, "max_tokens": length, "seed": seed, "logprobs": 0, "ignore_eos": True} | fields
        body |= {"stream": True, "return_token_ids": True, "stream_options": {"include_usage": True}}
        async with self.session.post("/v1/completions", json=body) as reply:
            trace.status = reply.status
            async for line in reply.content:
                chunk = json.loads(line[6:]) if line.startswith(b"data: {") else {}
                for choice in chunk.get("choices", []):
                    trace.tokens += choice["token_ids"]
                    trace.logprobs += choice["logprobs"]["token_logprobs"]
                    trace.times += [time.monotonic()] * len(choice["token_ids"])
                if usage := chunk.get("usage"):
                    trace.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
                    trace.is_complete = len(trace.tokens) == length
        return trace

    async def post_admin(self, route: str, body: dict[str, Any]) -> None:
        async with self.session.post(f"/admin/{route}", json=body) as reply:
            if not reply.ok:
                raise RuntimeError(f"/admin/{route} answered {reply.status}: {await reply.text()}")

    async def model_status(self) -> dict[str, Any]:
        """Returns the model's entry in /admin/status, retrying until the controller answers."""
        while True:
            async with self.session.get("/admin/status") as reply:
                if reply.ok:  # else the controller is restarting
                    model: dict[str, Any] = (await reply.json())["models"][0]
                    return model

    async def read_metric(self, name: str) -> float:
        """Returns a metric's value, summed over its labels."""
        async with self.session.get("/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    async def resize(self, replicas: int, **settings: object) -> None:
        """Sets the number of replicas and any other settings, and waits until the fleet has settled."""

        async def settled() -> bool:
            model = await self.model_status()
            states = [replica["state"] for replica in model["replicas"]]
            return states == ["ready"] * replicas and not (replicas and model["changing"])

        await self.post_admin("configure", {"settings": {"replicas": replicas} | settings})
        await poll_until(settled)


@contextlib.asynccontextmanager
async def background_streams(client: FleetBenchClient, streams: int, name: object) -> AsyncIterator[list[StreamTrace]]:
    """Keeps streams decoding during the block, and yields their traces.

    Each use starts new streams, so that their steps take about as long in every measurement.
    """
    traces = [StreamTrace() for _ in range(streams)]
    calls = asyncio.gather(
        *(client.stream(trace, seeded_prompt((name, i), 64), 4000) for i, trace in enumerate(traces))
    )
    try:
        while not all(len(trace.times) > 8 for trace in traces):
            await asyncio.sleep(0.1)
        yield traces
    finally:
        calls.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await calls


async def poll_until(condition: Callable[[], Awaitable[bool]], pause: float = 0.25) -> None:
    async with asyncio.timeout(900):
        while not await condition():
            await asyncio.sleep(pause)
