"""Time and memory at the usual load and at ten times that, in each of four ways.

The model is by default a small seeded one, so that its arithmetic cannot hide what the rest of the path costs.
"""

import argparse
import asyncio
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from shoal.configs.engine import EngineConfig
from shoal.models.card import ModelCard, read_card
from shoal.ops.bench import limits, workloads
from shoal.ops.bench.servers import Server, running
from shoal.ops.bench.workloads import WARM_UP, WORKLOADS, Workload
from shoal.ops.calls import call, read_metric
from shoal.ops.gpu_check import seeded_checkpoint

TIMES = (1, 5, 10)  # memory has a large fixed part, so it takes three to see how it grows
SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 1, "vocab_size": 4096, "max_position_embeddings": 32768}

_PREFIX = Workload(streams=32, prompts=2000, samples=1, prompt_tokens=65, output_tokens=2)
_HITS, _LEAST_SECONDS = 2000, 4
_LOADS: dict[str, Callable[[int], Workload]] = {
    "streams": lambda n: replace(WORKLOADS["chat"], streams=32 * n, prompts=64 * n),
    "prompt": lambda n: replace(WORKLOADS["prefill"], prompt_tokens=2048 * n),
    "queue": lambda n: Workload(streams=800 * n, prompts=800 * n, samples=1, prompt_tokens=64, output_tokens=16),
    "prefixes": lambda n: replace(_PREFIX, prompts=_PREFIX.prompts * n),
}


@dataclass(frozen=True)
class Cost:
    operations: float
    seconds: float
    memory: int  # private bytes at the peak


async def _send(server: Server, card: ModelCard, load: Workload, prompts: list[list[int]]) -> Cost:
    began, sending, peak = time.perf_counter(), asyncio.create_task(workloads.send(server.url, load, prompts)), 0
    while not (await asyncio.wait([sending], timeout=0.5))[0]:
        peak = max(peak, server.private_memory())
    sending.result()
    return Cost(limits.operations(card.spec, load), time.perf_counter() - began, max(peak, server.private_memory()))


async def _measure(server: Server, card: ModelCard, way: str, load: Workload) -> dict[str, Cost]:
    """From an empty cache. A short load is repeated, and has its mean time."""
    rounds: list[Cost] = []
    while sum(own.seconds for own in rounds) < _LEAST_SECONDS:
        with call(f"{server.url}/flush_cache", None, {}):
            prompts = workloads.fresh_prompts(load, card.vocab_size)
        rounds.append(await _send(server, card, load, prompts))
    costs = {way: replace(rounds[-1], seconds=statistics.fmean(own.seconds for own in rounds))}
    if way == "prefixes":  # the same work, however many there are
        before = _cached_tokens(server)
        costs["hits"] = await _send(server, card, replace(load, prompts=_HITS), random.sample(prompts, _HITS))
        if (cached := _cached_tokens(server) - before) < _HITS * (load.prompt_tokens - 1):
            raise RuntimeError(f"only {cached:.0f} tokens of {_HITS} prompts were still cached")
    return costs


def _cached_tokens(server: Server) -> float:
    return read_metric(server.url, None, "vllm:prefix_cache_hits_total")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.growth", description=__doc__)
    parser.add_argument("--model", help="it needs a context of over 20,480 tokens for `prompt`")
    parser.add_argument("--ways", nargs="+", choices=_LOADS, default=list(_LOADS))
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1], most))
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            seeded_checkpoint(Path(folder), SMALL, "cpu")
        card = read_card(EngineConfig(model=(model := options.model or folder)))
        for way in options.ways:
            with running(f"{sys.executable} -m shoal serve {model} --max-num-seqs 320 --port {{port}}") as server:
                asyncio.run(workloads.run(server.url, WARM_UP, card.vocab_size))
                sizes = [asyncio.run(_measure(server, card, way, _LOADS[way](times))) for times in TIMES]
            for name, usual in sizes[0].items():
                for times, own in zip(TIMES, (size[name] for size in sizes), strict=True):
                    print(
                        f"{name} x{times}: {own.operations / usual.operations:.1f}x the work, {own.seconds:.2f} s, "
                        f"{own.seconds / usual.seconds:.1f}x the time, {own.memory / 1e6:.0f} MB",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
