"""Measures KV beyond one replica, on SmolLM2-360M: hits from disk, a store's cost and cap, and a prefill pool."""

import argparse
import asyncio
import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import median, quantiles

from shoal.ops.bench.harness import workloads
from shoal.ops.bench.harness.fleet_client import FleetBenchClient, StreamTrace, background_streams, seeded_prompt
from shoal.ops.bench.harness.servers import BenchServer, run_server

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
VOCAB_SIZE = 49152
LONG_PROMPT_TOKENS = 4000
ROUNDS = 3
CAP_BYTES = 1 << 30
ARRIVALS = 2
LULL_SECONDS = 5
FLEETS = {
    "one replica of two threads": "--cpu-threads 2",
    "the same, with steps of 64 tokens": "--cpu-threads 2 --max-num-batched-tokens 64",
    "two replicas of one thread": "--cpu-threads 1 --replicas 2",
    "a prefill and a decode replica of one thread": "--cpu-threads 1 --prefill-replicas 1",
}


@contextlib.asynccontextmanager
async def _serving(flags: str = "") -> AsyncIterator[tuple[BenchServer, FleetBenchClient]]:
    """Starts and warms up a server, and yields it with a client."""
    with run_server(f"{sys.executable} -m shoal serve {MODEL} --port {{port}} {flags}") as server:
        await workloads.run_workload(server.url, workloads.WARMUP_WORKLOAD, VOCAB_SIZE)
        client = FleetBenchClient(server.url)
        async with client.session:
            yield server, client


async def _first_token(client: FleetBenchClient, tokens: list[int], length: int = 1) -> tuple[float, StreamTrace]:
    """Runs one request, and returns the seconds to its first token and its trace."""
    began = time.monotonic()
    trace = await client.stream(StreamTrace(), tokens, length)
    if not trace.is_complete:
        raise RuntimeError(f"a request failed: {trace}")
    return trace.times[0] - began, trace


def _evict_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("*/*"):
        with (
            contextlib.suppress(FileNotFoundError),
            path.open("rb") as file,
        ):  # a temporary file may just have been renamed
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _disk_use(folder: Path) -> int:
    """Returns the bytes that the folder takes on disk, as `du` counts them."""
    total = 0
    for path in list(folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


async def hits(folder: Path) -> None:
    """Times hits from disk after a restart, with the KV cache flushed and the files out of the page cache.

    Each hit is timed right beside a miss on a server with no store, since the machine's speed drifts. A hit must
    give the same logprobs as a miss.

    On two Zen 4 cores, a hit of 3,200 tokens read 132 MB, and its first token came 3.6 times sooner than a miss's (3.0
    at worst). One of 3,999 tokens read 165 MB, and came 56 times sooner (36 at worst). The last fifth of a prompt holds
    36% of its attention, so an 80% hit cannot be five times faster.
    """
    stored = [seeded_prompt(round_index, LONG_PROMPT_TOKENS) for round_index in range(ROUNDS)]
    flags = f"--kv-store file://{folder}"
    async with _serving(flags) as (_, client):
        first = [(await _first_token(client, tokens))[1] for tokens in stored]
    async with _serving() as (_, plain), _serving(flags) as (server, client):

        async def hit(tokens: list[int], computed: StreamTrace) -> float:
            (await client.session.post("/flush_cache")).raise_for_status()
            _evict_from_page_cache(folder)
            before = server.disk_read_bytes()
            seconds, trace = await _first_token(client, tokens)
            if trace.logprobs != computed.logprobs:
                raise RuntimeError("a hit changed a logprob")
            read_bytes = server.disk_read_bytes() - before
            print(f"  {trace.cached_tokens} tokens hit: {seconds:.2f} s, {read_bytes / 1e6:.0f} MB read")
            return seconds

        gains = []
        for round_index, tokens in enumerate(stored):
            partly = tokens[: LONG_PROMPT_TOKENS * 4 // 5] + seeded_prompt(
                ("end", round_index), LONG_PROMPT_TOKENS // 5
            )
            cold, computed = await _first_token(plain, partly)
            print(f"with no store, the first of {LONG_PROMPT_TOKENS} tokens takes {cold:.2f} s")
            gains.append((cold / await hit(partly, computed), cold / await hit(tokens, first[round_index])))
    for share, speedups in zip((80, 100), zip(*gains, strict=True), strict=True):
        print(f"at a hit of {share}%, it comes {median(speedups):.1f}x sooner; {min(speedups):.1f}x at worst")


async def cost(folder: Path) -> None:
    """Compares the chat rate with and without a store. Both servers stay up, so each pays for the other's idling.

    On two Ice Lake cores, three alternating rounds kept from 97.1% to 98.4% of the rate. The store wrote 2,923 MB in
    5.1 s.
    """
    async with _serving() as (plain, _), _serving(f"--kv-store file://{folder}") as (storing, client):
        shares = []
        for round_index in range(ROUNDS):
            rates = {}
            order = (plain, storing) if round_index % 2 else (storing, plain)
            for server in order:
                result = await workloads.run_workload(server.url, workloads.WORKLOADS["chat"], VOCAB_SIZE)
                rates[server] = result.tokens_per_second
                os.sync()  # or the other would pay for what is still to be written
            shares.append(rates[storing] / rates[plain])
            print(f"  chat: {rates[plain]:.1f} tokens/s; with a store, {rates[storing]:.1f}")
        busy_seconds = await client.read_metric("shoal_kv_store_seconds_sum")
    print(f"the store wrote {_disk_use(folder) / 1e6:.0f} MB in {busy_seconds:.1f} s")
    print(f"with it, the server keeps {median(shares):.1%} of its rate")


async def cap(folder: Path) -> None:
    """Measures how well the store keeps to its size limit while two replicas write to one folder.

    On two Skylake cores, under 320 streams, the folder took at most 99.9% of its limit in 6,373 counts.
    """
    chat = workloads.WORKLOADS["chat"]
    load = workloads.Workload(10 * chat.streams, 10 * chat.prompts, 1, chat.prompt_tokens, chat.output_tokens)
    async with _serving(f"--kv-store file://{folder}?size={CAP_BYTES} --replicas 2") as (server, client):
        running_load = asyncio.create_task(workloads.run_workload(server.url, load, VOCAB_SIZE))
        uses = []
        while not running_load.done():
            uses.append(await asyncio.to_thread(_disk_use, folder))
            await asyncio.sleep(0.2)
        rate = (await running_load).tokens_per_second
        written = await client.read_metric("shoal_kv_store_bytes_total")
    print(f"{load.streams} streams at {rate:.0f} tokens/s wrote {written / CAP_BYTES:.1f} times the cap")
    print(f"in {len(uses)} counts, the folder took at most {max(uses) / CAP_BYTES:.1%} of it")


async def gaps(_folder: Path) -> None:
    """Measures the gaps in short streams while long prompts arrive, on each of `FLEETS`.

    Each long prompt waits for the one before, so that a slow machine is not simply overloaded.

    In one run on two Zen 4 cores, these were the worst gap in ms, and the short streams' tokens per second:

        One replica of two threads                      1,841  67
        The same, with --max-num-batched-tokens 64        365  81
        Two replicas of one thread                      4,533  71
        A prefill and a decode replica of one thread      274  89
    """
    for name, flags in FLEETS.items():
        async with _serving(flags) as (_, client), background_streams(client, 8, "short") as traces:
            began = time.monotonic()
            waits = []
            for number in range(ARRIVALS):
                waits.append((await _first_token(client, seeded_prompt(number, LONG_PROMPT_TOKENS), 16))[0])
                await asyncio.sleep(LULL_SECONDS)
            seconds = time.monotonic() - began
        between = [1000 * (b - a) for trace in traces for a, b in itertools.pairwise(trace.times) if a > began]
        print(
            f"{name}: gaps of {median(between):.0f} ms, {quantiles(between, n=100)[-1]:.0f} at the 99th percentile and "
            f"{max(between):.0f} at worst; {len(between) / seconds:.0f} tokens/s; "
            f"a long prompt waits {median(waits):.1f} s"
        )


PARTS = (hits, cost, cap, gaps)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.kv", description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in PARTS])
    parser.add_argument("--disk", default="/var/tmp", help="a folder on the disk to measure; default: %(default)s")
    arguments = parser.parse_args()
    for part in PARTS:
        if arguments.only in (None, part.__name__):
            with tempfile.TemporaryDirectory(dir=arguments.disk) as folder:
                asyncio.run(part(Path(folder)))


if __name__ == "__main__":
    main()
