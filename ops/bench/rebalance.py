"""Rebalances experts under load, and reports the gain on fresh traffic, the longest pause and the planner's speed.

The traffic is skewed by being all of one kind: pieces of Python's own standard library.

It rebalances while four streams run, and then sends pieces of other files. A rank's load is computed from the token
counts of its experts, whose copies take equal turns.

On two Zen 3 cores, the move at least halved the excess load in 23 of 24 layers. The longest gap in a stream was 1.9
steps during the move, and 2.6 in a run with no move.

On the same cores, planning 256 experts in each of 58 layers on 64 ranks, with a synthetic load, took 0.48 s.
"""

import argparse
import asyncio
import itertools
import json
import random
import shlex
import statistics
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from shoal.actors.policies.expert_placement import ExpertLoad, imbalance, plan_placement, rank_loads
from shoal.ops.bench.harness import servers

PROMPTS = 32
PROMPT_CHARACTERS = 800
OUTPUT_TOKENS = 32
STREAMS = 4
STREAM_TOKENS = 200  # while experts move


def code_pieces() -> Iterator[str]:
    """Yields pieces of the standard library's source, each from a different file."""
    rng = random.Random(0)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for path in rng.sample(files, len(files)):
        text = path.read_text(errors="replace")
        if len(text) > 4 * PROMPT_CHARACTERS:
            start = rng.randrange(len(text) - PROMPT_CHARACTERS)
            yield text[start : start + PROMPT_CHARACTERS]


class RebalanceBenchmark:
    """Measures one manual rebalance on a running server."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._pieces = code_pieces()

    async def run(self) -> None:
        """Builds up a skewed load, rebalances while streams run, and prints the pauses and the gain."""
        await self._fresh_load()
        before = np.array((await self._experts())["placement"])
        prompts = [piece[:100] for piece in itertools.islice(self._pieces, STREAMS)]
        baseline = await asyncio.gather(*(self._stream(prompt, STREAM_TOKENS) for prompt in prompts))

        streams = asyncio.gather(*(self._stream(prompt, STREAM_TOKENS) for prompt in prompts))
        while (await self._replica())["running"] < STREAMS:
            await asyncio.sleep(0.1)
        began = time.perf_counter()
        async with self._session.post("/admin/rebalance", json={}) as reply:
            print("/admin/rebalance:", await reply.text())
        ended = time.perf_counter()
        moving = await streams
        experts = await self._experts()
        if ended > min(times[-1] for times, _ in moving):
            raise RuntimeError("the streams ended before the move did")
        if [logprobs for _, logprobs in moving] != [logprobs for _, logprobs in baseline]:
            raise RuntimeError("the streams differ from their quiet run")

        baseline_gaps = [later - sooner for times, _ in baseline for sooner, later in itertools.pairwise(times[2:])]
        gaps = [b - a for times, _ in moving for a, b in itertools.pairwise(times[2:]) if b > began and a < ended]
        step = statistics.median(baseline_gaps)
        print(f"it took {ended - began:.1f} s, and {STREAMS} streams kept every bit")
        print(
            f"a step takes {step * 1000:.0f} ms; the longest flip took {experts['longest_pause_seconds'] * 1000:.2f} ms"
        )
        print(
            f"a stream's longest gap: {max(gaps) / step:.2f} steps while moving, "
            f"{max(baseline_gaps) / step:.2f} when quiet"
        )

        load = await self._fresh_load()
        after = np.array(experts["placement"])
        old, new = (ranks.max(1) / ranks.mean(1) - 1 for ranks in (rank_loads(load, p) for p in (before, after)))
        print(f"imbalance on fresh traffic: {imbalance(load, before):.3f} unmoved, {imbalance(load, after):.3f} moved")
        print(f"the excess is halved or better in {(new <= old / 2).sum()} of {len(old)} layers")

    async def _fresh_load(self) -> ExpertLoad:
        """Sends new prompts, and returns the tokens that they routed to each expert, as [layers, experts]."""
        before = await self._counts()
        await asyncio.gather(*(self._stream(piece, OUTPUT_TOKENS) for piece in itertools.islice(self._pieces, PROMPTS)))
        return await self._counts() - before

    async def _counts(self) -> ExpertLoad:
        await asyncio.sleep(1)  # for the heartbeats
        counts = np.zeros(np.shape((await self._experts())["load"]))
        async with self._session.get("/metrics") as reply:
            for family in text_string_to_metric_families(await reply.text()):
                if family.name != "shoal_expert_tokens":
                    continue
                for sample in family.samples:
                    counts[int(sample.labels["layer"]), int(sample.labels["expert"])] = sample.value
        return counts

    async def _replica(self) -> Any:
        async with self._session.get("/admin/status") as reply:
            return (await reply.json())["models"][0]["replicas"][0]

    async def _experts(self) -> Any:
        return (await self._replica())["experts"]

    async def _stream(self, prompt: str, tokens: int) -> tuple[list[float], list[float]]:
        """Streams a completion, and returns the time at which each chunk arrived and every token's logprob."""
        body = {"prompt": prompt, "max_tokens": tokens, "seed": 0, "logprobs": 0, "ignore_eos": True, "stream": True}
        times = []
        logprobs = []
        async with self._session.post("/v1/completions", json=body) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter())
                    logprobs += json.loads(line.removeprefix(b"data: "))["choices"][0]["logprobs"]["token_logprobs"]
        if len(logprobs) != tokens:
            raise RuntimeError(f"a stream had {len(logprobs)} tokens of the {tokens} asked for")
        return times, logprobs


def time_planner() -> None:
    """Times the placement planner at DeepSeek-V3's size, on eight hosts, with a made-up load."""
    layers = 58
    experts = 256
    ranks = 64
    slots = 5
    load = np.random.default_rng(0).lognormal(7, 1, (layers, experts))
    layer_placement = (np.arange(ranks)[:, None] * experts // ranks + np.arange(slots)) % experts
    current = np.tile(layer_placement.astype(np.int32), (layers, 1, 1))
    hosts = np.tile((np.arange(ranks) // 8).astype(np.int32), (layers, 1))
    began = time.perf_counter()
    planned = plan_placement(load, current, hosts)
    print(
        f"planned {experts} experts x {layers} layers on {ranks} ranks in {time.perf_counter() - began:.2f} s: "
        f"imbalance {imbalance(load, current):.2f} to {imbalance(load, planned):.2f}, "
        f"moving {(planned != current).mean():.0%} of the slots"
    )


async def _run(url: str) -> None:
    timeout = aiohttp.ClientTimeout(total=1800)
    async with aiohttp.ClientSession(url, timeout=timeout, raise_for_status=True) as session:
        await RebalanceBenchmark(session).run()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.rebalance", description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--layout", default="--tensor-parallel-size 4 --redundant-experts 4", help="%(default)s")
    options = parser.parse_args()
    time_planner()
    serve = [sys.executable, "-m", "shoal", "serve", options.model, "--port", "{port}", "--max-model-len", "4096"]
    with servers.run_server(
        f"{shlex.join(serve)} --enable-expert-parallel --rebalance manual {options.layout}"
    ) as server:
        asyncio.run(_run(server.url))


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, OSError, aiohttp.ClientError) as error:
        sys.exit(f"error: {error}")
