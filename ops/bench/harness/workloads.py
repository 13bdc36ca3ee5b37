"""Four closed-loop workloads, streamed over HTTP from any OpenAI-compatible server."""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp


@dataclass(frozen=True)
class Workload:
    """A closed-loop load: each of `streams` clients sends its next request when its last one ends."""

    streams: int
    prompts: int
    samples: int  # separate requests for each prompt
    prompt_tokens: int
    output_tokens: int
    temperature: float = 0.0

    @property
    def counted_tokens(self) -> int:
        """The tokens that a rate counts: the output's, or the prompts' if each output is a single token."""
        return self.prompts * self.samples * (self.output_tokens if self.output_tokens > 1 else self.prompt_tokens)


WORKLOADS = {
    "solo": Workload(streams=1, prompts=4, samples=1, prompt_tokens=32, output_tokens=128),
    "prefill": Workload(streams=1, prompts=4, samples=1, prompt_tokens=2048, output_tokens=1),
    "chat": Workload(streams=32, prompts=64, samples=1, prompt_tokens=256, output_tokens=128),
    "rollout": Workload(streams=64, prompts=8, samples=8, prompt_tokens=512, output_tokens=128, temperature=1.0),
}
WARMUP_WORKLOAD = Workload(streams=4, prompts=4, samples=1, prompt_tokens=64, output_tokens=8, temperature=1.0)


@dataclass(frozen=True)
class WorkloadResult:
    """The timings of one run of a workload."""

    tokens_per_second: float
    first_token_ms: float  # the median
    seconds: float


def random_prompts(workload: Workload, vocab_size: int) -> list[list[int]]:
    """Returns prompts of random ids, so that nothing is cached but what a prompt's samples have in common."""
    ordinary = range(vocab_size // 50, vocab_size * 4 // 5)  # special tokens lie at the two ends
    return [random.choices(ordinary, k=workload.prompt_tokens) for _ in range(workload.prompts)]


async def run_workload(url: str, workload: Workload, vocab_size: int, adapters: Sequence[str] = ()) -> WorkloadResult:
    """Runs the workload on fresh random prompts."""
    return await send_prompts(url, workload, random_prompts(workload, vocab_size), adapters)


async def send_prompts(
    url: str, workload: Workload, prompts: list[list[int]], adapters: Sequence[str] = ()
) -> WorkloadResult:
    """Runs the workload on the given prompts. The `adapters`, if any, are dealt to the streams in turn."""
    pending = iter([prompt for prompt in prompts for _ in range(workload.samples)])
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=1800)) as session:
        async with session.get("/v1/models") as listing:
            model = (await listing.json())["data"][0]["id"]

        async def stream(number: int) -> list[float]:
            name = adapters[number % len(adapters)] if adapters else model
            return [await _complete(session, name, prompt, workload) for prompt in pending]

        began = time.perf_counter()
        waits = await asyncio.gather(*map(stream, range(workload.streams)))
        seconds = time.perf_counter() - began
    first_token = statistics.median(wait for stream_waits in waits for wait in stream_waits)
    return WorkloadResult(workload.counted_tokens / seconds, 1000 * first_token, seconds)


async def _complete(session: aiohttp.ClientSession, model: str, prompt: list[int], workload: Workload) -> float:
    """Streams one completion, and returns the seconds to its first token. Too few tokens fail the run."""
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": workload.output_tokens,
        "temperature": workload.temperature,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    began = time.perf_counter()
    arrivals = []
    generated = None
    async with session.post("/v1/completions", json=body) as reply:
        if not reply.ok:
            raise RuntimeError(f"the server answered {reply.status}: {await reply.text()}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                if usage := json.loads(line.removeprefix(b"data: ")).get("usage"):
                    generated = usage["completion_tokens"]
    if generated != workload.output_tokens:
        raise RuntimeError(f"the server made {generated} tokens of the {workload.output_tokens} asked for")
    return arrivals[0] - began
