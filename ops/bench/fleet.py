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
STREAMS = 32
PROMPT_TOKENS = 32
OUTPUT_TOKENS = 200
_KV_POOL_BYTES = 256 << 20
_RANK_BYTES = 1000 << 20  # enough memory for one rank with that pool

Disruption = Callable[[dict[str, Any]], Awaitable[object]]  # given the busiest replica


@contextlib.asynccontextmanager
async def _fleet(*flags: object) -> AsyncIterator[FleetBenchClient]:
    """Starts a fleet with those flags, and yields a client once all its replicas are ready."""
    command = [sys.executable, "-m", "shoal", "serve", MODEL, "--kv-cache-memory-bytes", _KV_POOL_BYTES, *flags]
    with servers.run_server(shlex.join(map(str, [*command, "--port", "{port}"]))) as server:
        client = FleetBenchClient(server.url)
        async with client.session:
            await client.resize((await client.model_status())["desired_replicas"])
            yield client


async def upsets() -> None:
    """Disrupts two replicas on two Ray nodes of this machine, each time when every stream has 16 tokens."""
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
                await _run_disruptions(client, cluster, workers, node)
        finally:
            cluster.shutdown()


async def _run_disruptions(client: FleetBenchClient, cluster: Any, workers: list[Any], node: dict[str, Any]) -> None:
    def send_signal(number: int, rank: int = 0) -> Disruption:
        return lambda victim: asyncio.to_thread(os.kill, victim["pids"][rank], number)

    async def kill_controller(_: object) -> None:
        next(p for p in psutil.Process().children(recursive=True) if p.cmdline()[:1] == ["ray::Controller"]).kill()

    async def lose_node(victim: dict[str, Any]) -> None:
        lost = next(worker for worker in workers if worker.node_id == victim["ranks"][0]["node_id"])
        await asyncio.to_thread(cluster.remove_node, lost, allow_graceful=False)

    one_rank: dict[str, Disruption] = {
        "scale-down": lambda _: client.post_admin("scale", {"replicas": 1}),
        "scale-up": lambda _: client.post_admin("scale", {"replicas": 3}),
        "kill -9 of a replica": send_signal(signal.SIGKILL),
        "a frozen replica": send_signal(signal.SIGSTOP),
        "kill -9 of the controller": kill_controller,
        "the loss of a node": lose_node,
    }
    await _compare(client, one_rank)
    cluster.add_node(**node)
    await client.resize(2, tensor_parallel_size=2)
    await _compare(client, {"kill -9 of one rank of two": send_signal(signal.SIGKILL, rank=1)})


async def _compare(client: FleetBenchClient, cases: dict[str, Disruption]) -> None:
    """Runs the same streams undisturbed and then under each disruption, and prints how they differ."""
    baseline: list[object] = []
    for name, disrupt in ({"nothing": lambda _: asyncio.sleep(0)} | cases).items():
        await client.resize(2)
        traces = [StreamTrace() for _ in range(STREAMS)]
        salt = str(random.random())  # so that no run finds another's pages
        streams = [
            client.stream(t, seeded_prompt(i, PROMPT_TOKENS), OUTPUT_TOKENS, i, cache_salt=salt)
            for i, t in enumerate(traces)
        ]
        running = asyncio.gather(*streams)
        while min(len(trace.tokens) for trace in traces) < 16 and not running.done():
            await asyncio.sleep(0.05)
        victim = max((await client.model_status())["replicas"], key=lambda replica: replica["running"])
        began = time.monotonic()
        held = victim["running"] * (PROMPT_TOKENS + sum(len(t.tokens) for t in traces) // STREAMS)
        await disrupt(victim)
        await running
        results: list[object] = [(trace.tokens, trace.logprobs) for trace in traces]
        baseline = baseline or results
        gaps = sorted(trace.longest_gap(began) for trace in traces)
        complete = sum(trace.is_complete for trace in traces)
        identical = sum(result == expected for result, expected in zip(results, baseline, strict=True))
        print(
            f"{name}: {complete} whole, {identical} "
            f"identical; the longest gap was {gaps[-1]:.2f} s, and among the {victim['running']} longest the least "
            f"was {gaps[-victim['running']]:.2f} s; the busiest replica held {held} tokens",
            flush=True,
        )


async def burst() -> None:
    """Sends 48 requests at once to a fleet scaled to zero. Only the autoscaler's limits and delay are set.

    In three runs on two Zen 3 cores, the first token came 7.4, 8.1 and 9.5 s after the decision to scale up.
    """
    async with _fleet("--min-replicas", 0, "--max-replicas", 3, "--scale-down-delay", 5) as client:

        async def asleep() -> bool:
            return not (await client.model_status())["replicas"]

        for run in range(3):
            await poll_until(asleep)
            traces = [StreamTrace() for _ in range(48)]
            began = time.monotonic()
            sizes = [0]
            running = asyncio.gather(
                *(client.stream(t, seeded_prompt((run, i), 128), 64) for i, t in enumerate(traces))
            )
            decided = 0.0
            most_ready = 0
            while not running.done() or sizes[-1]:
                model = await client.model_status()
                most_ready = max(most_ready, sum(replica["state"] == "ready" for replica in model["replicas"]))
                if model["desired_replicas"] != sizes[-1]:
                    sizes.append(model["desired_replicas"])
                    decided = decided or time.monotonic()
                await asyncio.sleep(0.5 if decided else 0.05)
            first = min(trace.times[0] for trace in traces)
            complete = sum(trace.is_complete for trace in traces)
            print(
                f"sizes {sizes}, {most_ready} ready at once; {complete} of 48 whole; the decision came "
                f"after {decided - began:.2f} s, and the first token {first - decided:.1f} s after that",
                flush=True,
            )


async def cache() -> None:
    """Compares prefix cache hits on one replica, and on three under cache-aware and round-robin routing."""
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
    """Runs 36 conversations of 6 turns, and returns the share of prompt tokens that were cached.

    12 requests run at a time, in a shuffled order. A turn adds 48 tokens and generates 16.
    """
    waiting = [(conversation, 0, seeded_prompt("system", 64)) for conversation in range(36)]
    rng = random.Random(0)
    hits = 0
    prompt_tokens = 0

    async def user() -> None:
        nonlocal hits, prompt_tokens
        while waiting:
            conversation, turn, history = waiting.pop(rng.randrange(len(waiting)))
            tokens = history + seeded_prompt((conversation, turn), 48)
            trace = await client.stream(StreamTrace(), tokens, 16)
            hits += trace.cached_tokens
            prompt_tokens += len(tokens)
            if turn < 5:
                waiting.append((conversation, turn + 1, tokens + trace.tokens))

    await asyncio.gather(*(user() for _ in range(12)))
    return hits / prompt_tokens


async def overload() -> None:
    """Overloads two one-thread replicas threefold, and kills one of them halfway.

    Requests of 64 tokens in and 64 out arrive at random.

    On two Zen 3 cores, one replica made 159 tokens a second. The survivor was alone for 7 s, and before and after that
    the two ran at 99% and 101% of their capacity.
    """
    limits = ["--cpu-threads", 1, "--max-num-seqs", 16, "--max-queued-requests", 96]
    async with _fleet("--replicas", 1, *limits) as client:
        one_capacity = await _capacity(client, "one")
        await client.resize(2)
        two_capacity = await _capacity(client, "two")
        print(f"capacity: {one_capacity:.0f} tokens/s for one replica, {two_capacity:.0f} for two", flush=True)

        rng = random.Random(0)
        traces = []
        calls = []
        began = time.monotonic()
        killed_at = 0.0
        due = began

        due += rng.expovariate(3 * two_capacity / 64)
        while due < began + 80:
            await asyncio.sleep(due - time.monotonic())
            traces.append(StreamTrace())
            calls.append(asyncio.create_task(client.stream(traces[-1], seeded_prompt(len(traces), 64), 64)))
            if not killed_at and due > began + 40:
                victim = (await client.model_status())["replicas"][0]
                os.kill(victim["pids"][0], signal.SIGKILL)
                killed_at = time.monotonic()
                replacing = asyncio.create_task(_wait_for_replacement(client, victim["id"]))
            due += rng.expovariate(3 * two_capacity / 64)
        await asyncio.gather(*calls)
        admitted = [trace for trace in traces if trace.status != 429]
        complete = sum(trace.is_complete for trace in admitted)
        print(f"{len(traces)} calls, {len(admitted)} admitted, {complete} of those whole")
        share = _rate(traces, began + 10, killed_at) / two_capacity
        print(f"before the kill: {share:.0%} of two replicas' capacity")
        replaced_at = await replacing
        share = _rate(traces, killed_at, replaced_at) / one_capacity
        print(f"for the {replaced_at - killed_at:.1f} s with one replica: {share:.0%} of its capacity")
        share = _rate(traces, replaced_at, began + 80) / two_capacity
        print(f"with its replacement: {share:.0%} of two replicas'")
        print(f"the longest gap in a stream was {max(trace.longest_gap(began) for trace in admitted):.1f} s")


async def _wait_for_replacement(client: FleetBenchClient, victim_id: str) -> float:
    """Waits until two replicas other than the victim are ready, and returns the time."""

    async def is_replaced() -> bool:
        replicas = (await client.model_status())["replicas"]
        return sum(replica["state"] == "ready" and replica["id"] != victim_id for replica in replicas) == 2

    await poll_until(is_replaced)
    return time.monotonic()


async def _capacity(client: FleetBenchClient, name: str) -> float:
    """Returns the tokens per second over 40 s, with a queue that is never empty.

    The first requests differ in length, so that the streams fall out of step.
    """
    traces = []
    numbers = itertools.count()
    began = time.monotonic()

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
    """Returns the tokens per second that arrived between two times."""
    return sum(start <= at < stop for trace in traces for at in trace.times) / (stop - start)


SCENARIOS = {scene.__name__: scene for scene in (upsets, burst, cache, overload)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.fleet", description=__doc__)
    parser.add_argument("scene", choices=SCENARIOS)
    asyncio.run(SCENARIOS[parser.parse_args().scene]())


if __name__ == "__main__":
    main()
