"""Runs each server in turn on each workload, and prints Shoal's ratio to the fastest peer.

Prompts are fresh random token ids, and a server that returns too few tokens fails the run. `rollout` samples at
temperature 1, and the other workloads are greedy.

The limit reads a shared prefix once, assumes random expert routing, and uses the best rates measured at the start. For
the manual those were 33.1 GB/s and 889 GFLOP/s on Zen 5 (33.8 and 860 for Granite), and 34 to 35 GB/s and 137 GFLOP/s
on Zen 3. Memory bandwidth can double within an hour on a shared host, so the limits of `solo` and `chat` are rough. The
135M's `solo` runs on Zen 5 ranged from 74 to 92 tokens a second for Shoal, and from 65 to 78 for llama.cpp.

Timing each operation in one process showed where the 135M's time goes on Zen 5, with faster memory than above. A step
of one stream took 7 ms, of which 6 read the weights at about 46 GB/s, and most of the rest was Python. A decode step of
32 streams took 20 ms: 11 in matrix products, 6 in attention, which read KV at 30 to 40 GB/s, and 2 in Python. A prompt
of 2,048 tokens took 0.8 s: 0.53 in products at 820 GFLOP/s, and 0.26 in attention at 550, a fifth of that in the
softmax. Under chat, the engine had 87% of the cores, the gateway 3%, the client 2%, and Ray and the controller 5%.

Weights are not packed losslessly into 12 bits. In a microbenchmark on Zen 5, that made one token's matrix products at
best 1.22 times as fast, and those of 32 tokens 3 to 9% slower.

To compare two of Shoal's settings, give `shoal serve MODEL` as the peer. That way `int8` made 161 tokens a second on
`solo` to bfloat16's 95, in seven runs on Zen 3, and 114 to 77 in five on Zen 5. Through `shoal.LLM` on Zen 5, with no
gateway or client on the cores, one stream made 94 in bfloat16, 149 in `int8` and 207 in `int4`, in 15 alternating runs.
The manual's times to write an update are medians of five in one process.
"""

import argparse
import asyncio
import itertools
import shlex
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator

from shoal.configs.errors import StartupError
from shoal.configs.settings import build_model_settings
from shoal.kernels.cpu.backend import CpuBackend
from shoal.kernels.devices import open_device
from shoal.models.config import read_model_config
from shoal.ops.bench.harness import roofline, servers, workloads
from shoal.ops.bench.harness.workloads import WARMUP_WORKLOAD, WORKLOADS
from shoal.ops.tables import format_table

_PEER_HELP = (
    "a server's start command, with {port} where its port goes. If it has {streams} or {tokens}, the "
    "workload's concurrency and the KV that it needs, the server is started anew when those change"
)


def _read_options() -> tuple[argparse.Namespace, dict[str, str]]:
    """Returns the command line's options, and each peer's start command by its name."""
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--cpu-isa", default="auto")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help=_PEER_HELP)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=1, help="rounds over all the servers; the median is reported")
    options = parser.parse_args()
    peers = dict(peer.partition("=")[::2] for peer in options.peer)
    if options.runs < 1 or "shoal" in peers or not all("{port}" in command for command in peers.values()):
        parser.error("--runs must be 1 or more, and each --peer NAME=COMMAND, with {port} in the command")
    return options, peers


def main() -> None:
    options, peers = _read_options()

    settings = build_model_settings(
        {
            "model": options.model,
            "dtype": options.dtype,
            "cpu_isa": options.cpu_isa,
            "device": "cpu",
            "quantization": options.quantization,
        }
    )
    model_config = read_model_config(settings)
    backend = open_device(settings, model_config.spec.dtype, model_config.spec.head_size)
    assert isinstance(backend, CpuBackend)
    machine = roofline.measure_roofline(backend)
    serve = [sys.executable, "-m", "shoal", "serve", options.model, "--dtype", options.dtype]
    serve += ["--device", "cpu", "--cpu-isa", backend.isa, "--quantization", options.quantization]
    commands = {"shoal": shlex.join([*serve, "--port", "{port}"])} | peers

    rates: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for _, (server, command) in itertools.product(range(options.runs), commands.items()):
        for workload, rate in _measure(server, command, options.workloads, model_config.vocab_size):
            rates[server, workload].append(rate)

    print(f"\n{backend.numerics}, {backend.num_threads} threads: ", end="")
    print(f"{machine.bytes_per_second / 1e9:.1f} GB/s of reads, {machine.flops / 1e9:.0f} GFLOP/s\n")
    rows = []
    for workload in options.workloads:
        medians = [statistics.median(rates[server, workload]) for server in commands]
        limit = None
        if not model_config.quant_plan.required_extras:  # the roofline holds only for float weights
            limit = roofline.max_tokens_per_second(machine, model_config.spec, WORKLOADS[workload])
        rows.append([workload, *_rate_cells(medians, limit)])
    headers = ["tokens/s", *commands, "vs fastest", "limit", "of limit"]
    print(format_table(headers, rows, align="right"))


def _rate_cells(rates: list[float], limit: float | None) -> list[str]:
    """Formats the servers' rates, of which Shoal's is first, and compares Shoal with the best peer and the limit."""
    shoal_rate, *peer_rates = rates
    cells = [f"{rate:.0f}" for rate in rates]
    cells.append(f"{shoal_rate / max(peer_rates):.2f}x" if peer_rates else "-")
    if limit is None:
        return [*cells, "-", "-"]
    return [*cells, f"{limit:.0f}", f"{shoal_rate / limit:.0%}"]


def _measure(server: str, template: str, names: list[str], vocab_size: int) -> Iterator[tuple[str, float]]:
    """Yields each workload's name and tokens per second. Neighbours with the same command share a server."""

    def command_for(name: str) -> str:
        workload = WORKLOADS[name]
        tokens = workload.streams * (workload.prompt_tokens + workload.output_tokens + 128)
        return template.replace("{streams}", str(workload.streams)).replace("{tokens}", str(tokens))

    for command, group in itertools.groupby(names, command_for):
        with servers.run_server(command) as running:
            asyncio.run(workloads.run_workload(running.url, WARMUP_WORKLOAD, vocab_size))
            print(f"{server}: ready in {running.start_seconds:.1f} s, holding {running.memory_bytes() / 1e9:.2f} GB")
            for name in group:
                result = asyncio.run(workloads.run_workload(running.url, WORKLOADS[name], vocab_size))
                print(
                    f"{server}: {name} {result.tokens_per_second:.1f} tokens/s, first in {result.first_token_ms:.0f} ms"
                )
                yield name, result.tokens_per_second
            gigabytes = running.memory_bytes() / 1e9
            print(f"{server}: now holds {gigabytes:.2f} GB, and idles on {running.measure_idle_cores():.2f} cores")


if __name__ == "__main__":
    try:
        main()
    except (StartupError, RuntimeError, OSError) as error:
        sys.exit(f"error: {error}")
