"""Measures a fleet as it changes: gaps in streams, waking from zero, cache hits, and overload."""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import psutil

from shoal.cluster.embedded import private_environment
from shoal.ops.bench.harness import servers
from shoal.ops.bench.harness.fleet_client import FleetBenchClient, StreamTrace, poll_until, seeded_prompt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS, PROMPT, OUTPUT = 32, 32, 200
_POOL = 256 << 20
_RANK_BYTES = 1000 << 20  # enough for one, with that pool

Disruption = Callable[[dict[str, Any]], Awaitable[object]]  # given the busiest replica


@contextlib.asynccontextmanager
async def _fleet(*flags: object) -> AsyncIterator[FleetBenchClient]:
    command = [sys.executable, "-m", "shoal", "serve", MODEL, "--kv-cache-memory-bytes", _POOL, *flags]
    with servers.run_server(shlex.join(map(str, [*command, "--port", "{port}"]))) as server:
        client = FleetBenchClient(server.url)
        async with client.session:
            await client.resize((await client.model_status())["desired_replicas"])
            yield client


async def upsets() -> None:
    """Two replicas on two Ray nodes of this machine. Each upset comes when every stream has 16 tokens."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ.update(private_environment(Path(folder)), RAY_TMPDIR=folder)
        from ray.cluster_utils import Cluster

        node: dict[str, Any] = {
            "num_cpus": 0,
            "memory": 3 * _RANK_BYTES,
            "object_store_memory": 80 << 20,
            "resources": {"TPU": 0},
        }
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False, "memory": 1 << 20})
        workers = [cluster.add_node(**node) for _ in range(2)]
        try:
            async with _fleet("--replicas", 2, "--ray-address", cluster.address) as client:
                await _upsets(client, cluster, workers, node)
        finally:
            cluster.shutdown()


async def _upsets(client: FleetBenchClient, cluster: Any, workers: list[Any], node: dict[str, Any]) -> None:
    def blow(number: int, rank: int = 0) -> Disruption:
        return lambda victim: asyncio.to_thread(os.kill, victim["pids"][rank], number)

    async def kill_controller(_: object) -> None:
        next(p for p in psutil.Process().children(recursive=True) if p.cmdline()[:1] == ["ray::Controller"]).kill()

    async def lose_node(victim: dict[str, Any]) -> None:
        lost = next(worker for worker in workers if worker.node_id == victim["ranks"][0]["node_id"])
        await asyncio.to_thread(cluster.remove_node, lost, allow_graceful=False)

    one_rank: dict[str, Disruption] = {
        "scale-down": lambda _: client.post_admin("scale", {"replicas": 1}),
        "scale-up": lambda _: client.post_admin("scale", {"replicas": 3}),
        "kill -9 of a replica": blow(signal.SIGKILL),
        "a frozen replica": blow(signal.SIGSTOP),
        "kill -9 of the controller": kill_controller,
        "the loss of a node": lose_node,
    }
    await _compare(client, one_rank)
    cluster.add_node(**node)
    await client.resize(2, tensor_parallel_size=2)
    await _compare(client, {"kill -9 of one rank of two": blow(signal.SIGKILL, rank=1)})


async def _compare(client: FleetBenchClient, cases: dict[str, Disruption]) -> None:
    quiet: list[object] = []
    for name, upset in ({"nothing": lambda _: asyncio.sleep(0)} | cases).items():
        await client.resize(2)
        traces, salt = (
            [StreamTrace() for _ in range(STREAMS)],
            str(random.random()),
        )  # so that no run finds another's pages
        streams = [client.stream(t, seeded_prompt(i, PROMPT), OUTPUT, i, cache_salt=salt) for i, t in enumerate(traces)]
        running = asyncio.gather(*streams)
        while min(len(trace.tokens) for trace in traces) < 16 and not running.done():
            await asyncio.sleep(0.05)
        victim = max((await client.model_status())["replicas"], key=lambda replica: replica["running"])
        began, held = time.monotonic(), victim["running"] * (PROMPT + sum(len(t.tokens) for t in traces) // STREAMS)
        await upset(victim)
        await running
        results: list[object] = [(trace.tokens, trace.logprobs) for trace in traces]
        quiet = quiet or results
        gaps = sorted(trace.longest_gap(began) for trace in traces)
        print(
            f"{name}: {sum(t.is_complete for t in traces)} whole, {sum(a == b for a, b in zip(results, quiet, strict=True))} "
            f"identical; the longest gap was {gaps[-1]:.2f} s, and among the {victim['running']} longest the least "
            f"was {gaps[-victim['running']]:.2f} s; the busiest replica held {held} tokens",
            flush=True,
        )


async def burst() -> None:
    """48 calls at once, to a fleet that sleeps. Nothing but the limits and the delay is set."""
    async with _fleet("--min-replicas", 0, "--max-replicas", 3, "--scale-down-delay", 5) as client:

        async def asleep() -> bool:
            return not (await client.model_status())["replicas"]

        for run in range(3):
            await poll_until(asleep)
            traces, began, sizes = [StreamTrace() for _ in range(48)], time.monotonic(), [0]
            running = asyncio.gather(
                *(client.stream(t, seeded_prompt((run, i), 128), 64) for i, t in enumerate(traces))
            )
            decided, most = 0.0, 0
            while not running.done() or sizes[-1]:
                model = await client.model_status()
                most = max(most, sum(replica["state"] == "ready" for replica in model["replicas"]))
                if model["desired_replicas"] != sizes[-1]:
                    sizes.append(model["desired_replicas"])
                    decided = decided or time.monotonic()
                await asyncio.sleep(0.5 if decided else 0.05)
            first = min(trace.times[0] for trace in traces)
            print(
                f"sizes {sizes}, {most} ready at once; {sum(t.is_complete for t in traces)} of 48 whole; the decision came "
                f"after {decided - began:.2f} s, and the first token {first - decided:.1f} s after that",
                flush=True,
            )


async def cache() -> None:
    """36 conversations of 6 turns, 12 calls at a time, in a shuffled order. A turn adds 48 tokens and gets 16."""
    for replicas, routing in ((1, "cache"), (3, "cache"), (3, "round-robin")):
        pool = ["--kv-cache-memory-bytes", 384 // replicas << 20, "--max-model-len", 1024]
        async with _fleet("--replicas", replicas, "--routing", routing, *pool) as client:
            began = time.monotonic()
            hits = await _chat(client)
            print(
                f"{replicas} by {routing}: {hits:.1%} of prompt tokens hit, in {time.monotonic() - began:.0f} s",
                flush=True,
            )


async def _chat(client: FleetBenchClient) -> float:
    waiting = [(talk, 0, seeded_prompt("system", 64)) for talk in range(36)]
    dice, hits, asked = random.Random(0), 0, 0

    async def user() -> None:
        nonlocal hits, asked
        while waiting:
            talk, turn, history = waiting.pop(dice.randrange(len(waiting)))
            tokens = history + seeded_prompt((talk, turn), 48)
            trace = await client.stream(StreamTrace(), tokens, 16)
            hits, asked = hits + trace.cached_tokens, asked + len(tokens)
            if turn < 5:
                waiting.append((talk, turn + 1, tokens + trace.tokens))

    await asyncio.gather(*(user() for _ in range(12)))
    return hits / asked


async def overload() -> None:
    """Calls of 64 tokens in and 64 out arrive at random, at three times what two one-thread replicas can do."""
    limits = ["--cpu-threads", 1, "--max-num-seqs", 16, "--max-queued-requests", 96]
    async with _fleet("--replicas", 1, *limits) as client:
        one = await _capacity(client, "one")
        await client.resize(2)
        two = await _capacity(client, "two")
        print(f"capacity: {one:.0f} tokens/s for one replica, {two:.0f} for two", flush=True)

        dice, traces, calls, began = random.Random(0), [], [], time.monotonic()
        killed, due = 0.0, began

        async def replaced(victim: str) -> float:
            async def whole() -> bool:
                return (
                    sum(r["state"] == "ready" and r["id"] != victim for r in (await client.model_status())["replicas"])
                    == 2
                )

            await poll_until(whole)
            return time.monotonic()

        while (due := due + dice.expovariate(3 * two / 64)) < began + 80:
            await asyncio.sleep(due - time.monotonic())
            traces.append(StreamTrace())
            calls.append(asyncio.create_task(client.stream(traces[-1], seeded_prompt(len(traces), 64), 64)))
            if not killed and due > began + 40:
                victim = (await client.model_status())["replicas"][0]
                os.kill(victim["pids"][0], signal.SIGKILL)
                killed, replacing = time.monotonic(), asyncio.create_task(replaced(victim["id"]))
        await asyncio.gather(*calls)
        admitted = [trace for trace in traces if trace.status != 429]
        print(
            f"{len(traces)} calls, {len(admitted)} admitted, {sum(trace.is_complete for trace in admitted)} of those whole"
        )
        print(f"before the kill: {_rate(traces, began + 10, killed) / two:.0%} of two replicas' capacity")
        back = await replacing
        print(
            f"for the {back - killed:.1f} s with one replica: {_rate(traces, killed, back) / one:.0%} of its capacity"
        )
        print(f"with its replacement: {_rate(traces, back, began + 80) / two:.0%} of two replicas'")
        print(f"the longest gap in a stream was {max(trace.longest_gap(began) for trace in admitted):.1f} s")


async def _capacity(client: FleetBenchClient, name: str) -> float:
    """Over 40 s, with a queue that is never empty. The first calls differ in length, so that they fall out of step."""
    traces, numbers, began = [], itertools.count(), time.monotonic()

    async def user(length: int) -> None:
        while True:
            traces.append(StreamTrace())
            await client.stream(traces[-1], seeded_prompt((name, next(numbers)), 64), length)
            length = 64

    users = asyncio.gather(*(user(1 + 7 * i % 64) for i in range(48)))
    await asyncio.sleep(50)
    users.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await users
    return _rate(traces, began + 10, began + 50)


def _rate(traces: list[StreamTrace], start: float, stop: float) -> float:
    return sum(start <= at < stop for trace in traces for at in trace.times) / (stop - start)


SCENES = {scene.__name__: scene for scene in (upsets, burst, cache, overload)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.fleet", description=__doc__)
    parser.add_argument("scene", choices=SCENES)
    asyncio.run(SCENES[parser.parse_args().scene]())


if __name__ == "__main__":
    main()
