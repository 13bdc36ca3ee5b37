"""Compares servers with and without speculative decoding, in alternating rounds. Both must give the same texts.

`edit` copies a piece of code with a small change, and `prose` answers a question.

On two Zen 3 cores, these were the median tokens a second without and with the drafter, for `edit` at temperatures 0 and
0.7 and then `prose` at both. `ngram` on the 135M: 74/157, 75/121, 88/96 and 86/90, and 156/156 on chat. The 135M for
the 360M: 31/37, 33/39, 39/45 and 38/46. The example's head: 80/74, 76/71, 93/96 and 90/89. The 135M has over a third of
the 360M's weights, so even good drafts are costly.
"""

import argparse
import asyncio
import contextlib
import inspect
import json
import random
import shlex
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from statistics import median

from prometheus_client.parser import text_string_to_metric_families

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.models.config import read_model_config
from shoal.ops.bench.harness import workloads
from shoal.ops.bench.harness.servers import BenchServer, run_server
from shoal.ops.http_client import http_request

_CODE: dict[Callable[..., object], str] = {
    textwrap.indent: "text",
    textwrap.shorten: "width",
    shlex.quote: "s",
    random.Random.shuffle: "x",
}
TASKS = {
    "edit": [
        f"```python\n{textwrap.dedent(inspect.getsource(function))}```\n"
        f"Write this again, with `{name}` renamed to `given`."
        for function, name in _CODE.items()
    ],
    "prose": [
        "Explain glaciers.",
        "Write a short story about owls.",
        "Why should I care about tea?",
        "What is a telescope?",
    ],
}
_COUNTERS = ("drafts", "draft_tokens", "accepted_tokens")


def answer(server: BenchServer, task: str, temperature: float, salt: str) -> tuple[float, list[str]]:
    """Asks a task's questions one at a time, and returns the tokens per second, prefill included, and the answers."""
    texts = []
    tokens = 0
    began = time.perf_counter()
    for question in TASKS[task]:
        sampling = {"max_tokens": 160, "temperature": temperature, "seed": 0, "cache_salt": salt}
        body = {"model": "model", "messages": [{"role": "user", "content": question}], **sampling}
        with http_request(f"{server.url}/v1/chat/completions", None, body) as reply:
            completion = json.load(reply)
        texts.append(completion["choices"][0]["message"]["content"])
        tokens += completion["usage"]["completion_tokens"]
    return tokens / (time.perf_counter() - began), texts


@contextlib.contextmanager
def reporting_drafts(server: BenchServer) -> Iterator[None]:
    """Prints how many draft tokens the server proposed and accepted during the block."""

    def counts() -> list[float]:
        time.sleep(1.5)  # for the replica's heartbeat
        with http_request(f"{server.url}/metrics", None) as reply:
            families = {family.name: family for family in text_string_to_metric_families(reply.read().decode())}
        return [families[f"vllm:spec_decode_num_{name}"].samples[0].value for name in _COUNTERS]

    before = counts()
    yield
    runs, tokens, accepted = (new - old for new, old in zip(counts(), before, strict=True))
    print(
        f"  {tokens:.0f} draft tokens, {tokens / (runs or 1):.1f} at a time; {accepted / (tokens or 1):.0%} were right"
    )


def compare(plain: BenchServer, drafting: BenchServer, task: str, temperature: float, rounds: int) -> None:
    """Runs a task on both servers in each round, checks that the answers match, and prints the speedup."""
    rates = []
    for round_index in range(rounds):
        salt = f"{task}{temperature}{round_index}"
        before, expected = answer(plain, task, temperature, salt)
        after, texts = answer(drafting, task, temperature, salt)
        if texts != expected:
            raise RuntimeError(f"speculation changed an answer: {texts} is not {expected}")
        rates.append((before, after))
    _report(f"{task} at temperature {temperature:g}", rates)


def compare_on_chat(plain: BenchServer, drafting: BenchServer, vocab_size: int, rounds: int) -> None:
    def rate(server: BenchServer) -> float:
        result = asyncio.run(workloads.run_workload(server.url, workloads.WORKLOADS["chat"], vocab_size))
        return result.tokens_per_second

    _report("chat", [(rate(plain), rate(drafting)) for _ in range(rounds)])


def _report(name: str, rates: list[tuple[float, float]]) -> None:
    ratios = sorted(new / old for old, new in rates)
    (before, after) = map(median, zip(*rates, strict=True))
    print(
        f"{name}: {before:.0f} to {after:.0f} tokens/s; {median(ratios):.2f}x, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.speculation", description=__doc__)
    parser.add_argument("speculative", help="the value of `shoal serve --speculative`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS, "chat"], default=[*TASKS, "chat"])
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0, 0.7])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    vocab_size = read_model_config(EngineConfig(model=options.model)).vocab_size
    serve = [sys.executable, "-m", "shoal", "serve", options.model, "--served-model-name", "model", "--port", "{port}"]
    with (
        run_server(shlex.join(serve)) as plain,
        run_server(shlex.join([*serve, "--speculative", options.speculative])) as drafting,
    ):
        for server in (plain, drafting):
            asyncio.run(workloads.run_workload(server.url, workloads.WARMUP_WORKLOAD, vocab_size))
        for task in options.tasks:
            for temperature in [0] if task == "chat" else options.temperatures:
                with reporting_drafts(drafting):
                    if task == "chat":
                        compare_on_chat(plain, drafting, vocab_size, options.rounds)
                    else:
                        compare(plain, drafting, task, temperature, options.rounds)


if __name__ == "__main__":
    try:
        main()
    except (StartupError, RuntimeError, OSError) as error:
        sys.exit(f"error: {error}")
