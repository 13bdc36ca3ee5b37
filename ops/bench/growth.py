"""Time and memory at the usual load and at ten times that, in each of four ways.

The model is by default a small seeded one, so that its arithmetic cannot hide what the rest of the path costs.
The server seats ten times the usual streams, and queues the rest. Flags that are not listed here go to `shoal serve`.
"""

import argparse
import asyncio
import random
import resource
import shlex
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.models.config import ModelConfig, read_model_config
from shoal.ops.bench.harness import roofline, workloads
from shoal.ops.bench.harness.servers import BenchServer, run_server
from shoal.ops.bench.harness.workloads import WARMUP_WORKLOAD, WORKLOADS, Workload
from shoal.ops.http_client import http_request, read_metric
from shoal.ops.seeded.large import seeded_checkpoint

TIMES = (1, 5, 10)  # memory has a large fixed part, so it takes three to see how it grows
SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 1, "vocab_size": 4096, "max_position_embeddings": 32768}

_LEAST_SECONDS = 4
_USUAL = {"streams": 32, "prompt": 2048, "queue": 800, "prefixes": 2000}
_LOADS: dict[str, Callable[[int], Workload]] = {
    "streams": lambda size: replace(WORKLOADS["chat"], streams=size, prompts=2 * size),
    "prompt": lambda size: replace(WORKLOADS["prefill"], prompts=1, prompt_tokens=size),
    "queue": lambda size: Workload(streams=size, prompts=size, samples=1, prompt_tokens=64, output_tokens=16),
    "prefixes": lambda size: Workload(streams=32, prompts=size, samples=1, prompt_tokens=65, output_tokens=2),
}


@dataclass(frozen=True)
class GrowthMeasurement:
    operations: float
    seconds: float
    memory: int  # private bytes at the peak


async def _send(server: BenchServer, card: ModelConfig, load: Workload, prompts: list[list[int]]) -> GrowthMeasurement:
    sending, peak = asyncio.create_task(workloads.send_prompts(server.url, load, prompts)), 0
    while not (await asyncio.wait([sending], timeout=0.5))[0]:
        peak = max(peak, server.private_memory_bytes())
    return GrowthMeasurement(
        roofline.workload_flops(card.spec, load), sending.result().seconds, max(peak, server.private_memory_bytes())
    )


async def _measure(
    server: BenchServer, card: ModelConfig, way: str, usual: int, times: int
) -> dict[str, GrowthMeasurement]:
    """From an empty cache. A short load is repeated, and has its mean time."""
    load = _LOADS[way](usual * times)
    rounds: list[GrowthMeasurement] = []
    while sum(own.seconds for own in rounds) < _LEAST_SECONDS:
        with http_request(f"{server.url}/flush_cache", None, {}):
            prompts = workloads.random_prompts(load, card.vocab_size)
        rounds.append(await _send(server, card, load, prompts))
    costs = {way: replace(rounds[-1], seconds=statistics.fmean(own.seconds for own in rounds))}
    if way == "prefixes":  # the same work, however many there are
        before = _cached_tokens(server)
        costs["hits"] = await _send(server, card, replace(load, prompts=usual), random.sample(prompts, usual))
        if (cached := _cached_tokens(server) - before) < usual * (load.prompt_tokens - 1):
            raise RuntimeError(f"only {cached:.0f} tokens of {usual} prompts were still cached")
    return costs


def _cached_tokens(server: BenchServer) -> float:
    return read_metric(server.url, None, "vllm:prefix_cache_hits_total")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.growth", description=__doc__)
    parser.add_argument("--model", help="its context and KV pool must hold ten times the usual sizes")
    parser.add_argument("--ways", nargs="+", choices=_LOADS, default=list(_LOADS))
    for way, size in _USUAL.items():
        parser.add_argument(f"--usual-{way}", dest=way, type=int, default=size, metavar="N", help=f"default: {size}")
    options, flags = parser.parse_known_args()
    usual = {way: getattr(options, way) for way in _USUAL}
    if min(usual.values()) < 1:
        parser.error("a usual size must be 1 or more")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1], most))
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            seeded_checkpoint(Path(folder), SMALL, "cpu")
        card = read_model_config(EngineConfig(model=(model := options.model or folder)))
        room = ["--max-num-seqs", str(usual["streams"] * TIMES[-1]), "--max-queued-requests", "1000000"]
        command = [sys.executable, "-m", "shoal", "serve", model, *room, *flags, "--port", "{port}"]
        for way in options.ways:
            with run_server(shlex.join(command)) as server:
                asyncio.run(workloads.run_workload(server.url, WARMUP_WORKLOAD, card.vocab_size))
                sizes = [asyncio.run(_measure(server, card, way, usual[way], times)) for times in TIMES]
            for name, first in sizes[0].items():
                for times, own in zip(TIMES, (size[name] for size in sizes), strict=True):
                    print(
                        f"{name} x{times}: {own.operations / first.operations:.1f}x the work, {own.seconds:.2f} s, "
                        f"{own.seconds / first.seconds:.1f}x the time, {own.memory / 1e6:.0f} MB",
                        flush=True,
                    )


if __name__ == "__main__":
    try:
        main()
    except (StartupError, RuntimeError, OSError) as error:
        sys.exit(f"error: {error}")
