"""Runs each server in turn on each workload, and prints Shoal's ratio to the fastest peer."""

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

_PEER_HELP = (
    "a server's start command, with {port} where its port goes. If it has {streams} or {tokens}, the "
    "workload's concurrency and the KV that it needs, the server is started anew when those change"
)


def main() -> None:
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

    settings = build_model_settings(
        {
            "model": options.model,
            "dtype": options.dtype,
            "cpu_isa": options.cpu_isa,
            "device": "cpu",
            "quantization": options.quantization,
        }
    )
    card = read_model_config(settings)
    ops = open_device(settings, card.spec.dtype, card.spec.head_size)
    assert isinstance(ops, CpuBackend)
    machine = roofline.measure_roofline(ops)
    own = [sys.executable, "-m", "shoal", "serve", options.model, "--dtype", options.dtype]
    own += ["--device", "cpu", "--cpu-isa", ops.isa, "--quantization", options.quantization]
    commands = {"shoal": shlex.join([*own, "--port", "{port}"])} | peers

    rates: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for _, (server, command) in itertools.product(range(options.runs), commands.items()):
        for workload, rate in _measure(server, command, options.workloads, card.vocab_size):
            rates[server, workload].append(rate)

    print(f"\n{ops.numerics}, {ops.num_threads} threads: ", end="")
    print(f"{machine.bytes_per_second / 1e9:.1f} GB/s of reads, {machine.flops / 1e9:.0f} GFLOP/s\n")
    _print_row("tokens/s", *commands, "vs fastest", "limit", "of limit")
    for workload in options.workloads:
        ours, *theirs = (statistics.median(rates[server, workload]) for server in commands)
        limit = roofline.max_tokens_per_second(machine, card.spec, WORKLOADS[workload])
        ratio = f"{ours / max(theirs):.2f}x" if theirs else "-"
        bounds = (
            ("-", "-") if card.quant_plan.required_extras else (f"{limit:.0f}", f"{ours / limit:.0%}")
        )  # it is for floats
        _print_row(workload, *(f"{rate:.0f}" for rate in (ours, *theirs)), ratio, *bounds)


def _measure(server: str, template: str, names: list[str], vocab_size: int) -> Iterator[tuple[str, float]]:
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
            print(
                f"{server}: now holds {running.memory_bytes() / 1e9:.2f} GB, and idles on {running.measure_idle_cores():.2f} cores"
            )


def _print_row(first: str, *rest: str) -> None:
    print(f"{first:<10}" + "".join(f"{cell:>12}" for cell in rest))


if __name__ == "__main__":
    try:
        main()
    except (StartupError, RuntimeError, OSError) as error:
        sys.exit(f"error: {error}")
