"""Measures time and memory at the usual load and at ten times that, in each of four ways.

The model is by default a small seeded one, so that its arithmetic cannot hide what the rest of the path costs.
The server runs up to ten times the usual streams, and queues the rest. Flags that are not listed here go to
`shoal serve`.

Work is counted in floating-point operations, without the softmax, and memory is the peak of the server's private
bytes. On the default 3M model, on two Zen 3 cores, ten times the streams, queue and prefixes took 9.8, 10.8 and
10.3 times as long (repeats range from 9.5 to 11.6), and a prompt with 53.6 times the work took 58.8 times as
long. A queued request there takes about 70 KB, and a cached prefix 36 KB.

In that run, the 3M model's peak MB at 1, 5 and 10 times the load were 1,388, 1,437 and 1,512 for 320 streams; 1,423,
1,652 and 1,943 for 8,000 requests at once; 1,431, 1,722 and 2,073 for 20,000 prefixes; and 1,387, 1,390 and 1,392 for a
prompt of 20,480 tokens. 2,000 hits among those prefixes took 1.0 times as long, with 1,434, 1,724 and 2,079 MB. The
replica and the gateway spent at most 5% more CPU time on a request at ten times the load.

The manual's rows for SmolLM2-135M add `--model NAME --ways streams queue prefixes --usual-queue 320 --usual-prefixes
200 --kv-cache-memory-bytes 8GiB`, a pool that no load fills. Granite's adds `--model NAME --ways prompt --max-model-len
32768`. At five times the load, those five rows peaked at 4,519, 4,237, 3,216, 3,216 and 6,349 MB. KV that fits in the
memory touched at start-up adds nothing to the peak.

The longest prompts take 8 to 10% more time than their counted work, because of the softmax. The cost of a token and of
a pair of tokens does not grow: fitted to Granite's 13.8 s for 2,048 tokens and 107.3 s for 10,240, they predict 310 s
for 20,480, which took 308.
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

LOAD_FACTORS = (1, 5, 10)  # memory has a large fixed part, so it takes three to see how it grows
SMALL_SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL_SHAPE |= {"num_key_value_heads": 1, "vocab_size": 4096, "max_position_embeddings": 32768}

_MIN_SECONDS = 4
_USUAL = {"streams": 32, "prompt": 2048, "queue": 800, "prefixes": 2000}
_LOADS: dict[str, Callable[[int], Workload]] = {
    "streams": lambda size: replace(WORKLOADS["chat"], streams=size, prompts=2 * size),
    "prompt": lambda size: replace(WORKLOADS["prefill"], prompts=1, prompt_tokens=size),
    "queue": lambda size: Workload(streams=size, prompts=size, samples=1, prompt_tokens=64, output_tokens=16),
    "prefixes": lambda size: Workload(streams=32, prompts=size, samples=1, prompt_tokens=65, output_tokens=2),
}


@dataclass(frozen=True)
class GrowthMeasurement:
    """The work, time and memory of one load."""

    operations: float
    seconds: float
    memory: int  # private bytes at the peak


async def _send(
    server: BenchServer, model_config: ModelConfig, load: Workload, prompts: list[list[int]]
) -> GrowthMeasurement:
    """Sends the prompts, and samples the server's memory until they are done."""
    sending = asyncio.create_task(workloads.send_prompts(server.url, load, prompts))
    peak = 0
    while not (await asyncio.wait([sending], timeout=0.5))[0]:
        peak = max(peak, server.private_memory_bytes())
    return GrowthMeasurement(
        roofline.workload_flops(model_config.spec, load),
        sending.result().seconds,
        max(peak, server.private_memory_bytes()),
    )


async def _measure(
    server: BenchServer, model_config: ModelConfig, way: str, usual: int, times: int
) -> dict[str, GrowthMeasurement]:
    """Measures `times` the usual load from an empty cache. A short load is repeated, and reports its mean time."""
    load = _LOADS[way](usual * times)
    rounds: list[GrowthMeasurement] = []
    while sum(measured.seconds for measured in rounds) < _MIN_SECONDS:
        with http_request(f"{server.url}/flush_cache", None, {}):
            prompts = workloads.random_prompts(load, model_config.vocab_size)
        rounds.append(await _send(server, model_config, load, prompts))
    costs = {way: replace(rounds[-1], seconds=statistics.fmean(measured.seconds for measured in rounds))}
    if way == "prefixes":  # the same work, however many there are
        before = _cached_tokens(server)
        costs["hits"] = await _send(server, model_config, replace(load, prompts=usual), random.sample(prompts, usual))
        cached = _cached_tokens(server) - before
        if cached < usual * (load.prompt_tokens - 1):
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
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            seeded_checkpoint(Path(folder), SMALL_SHAPE, "cpu")
        model = options.model or folder
        model_config = read_model_config(EngineConfig(model=model))
        limits = ["--max-num-seqs", str(usual["streams"] * LOAD_FACTORS[-1]), "--max-queued-requests", "1000000"]
        command = [sys.executable, "-m", "shoal", "serve", model, *limits, *flags, "--port", "{port}"]
        for way in options.ways:
            with run_server(shlex.join(command)) as server:
                asyncio.run(workloads.run_workload(server.url, WARMUP_WORKLOAD, model_config.vocab_size))
                sizes = [asyncio.run(_measure(server, model_config, way, usual[way], times)) for times in LOAD_FACTORS]
            for name in sizes[0]:
                _print_growth(name, [size[name] for size in sizes])


def _print_growth(name: str, measurements: list[GrowthMeasurement]) -> None:
    """Prints the measurement at each of `LOAD_FACTORS`, relative to the first."""
    first = measurements[0]
    for times, measured in zip(LOAD_FACTORS, measurements, strict=True):
        print(
            f"{name} x{times}: {measured.operations / first.operations:.1f}x the work, {measured.seconds:.2f} s, "
            f"{measured.seconds / first.seconds:.1f}x the time, {measured.memory / 1e6:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    try:
        main()
    except (StartupError, RuntimeError, OSError) as error:
        sys.exit(f"error: {error}")
