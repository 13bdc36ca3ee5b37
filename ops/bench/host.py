"""Measures the CPU time that a streamed token costs in the gateways and in the engine's process.

Each number of gateways gets a `shoal serve` of its own, with `--streams` for each gateway. Steps are paced as a
GPU's are, and the streams begin at different times, so that most steps hold a prompt.

The simulated device launches no kernel, but does the CUDA backend's host work: overlap, padding and planning
attention. Time counts only while all streams run. `completion` is greedy with a prompt of ids, `chat` renders a
message, and `sampled` adds a temperature, `top_k` and `top_p`.

`tokens/event` is near 1 in a valid run: a gateway short of CPU packs several tokens into an event, which makes
each look cheaper. `others µs` is the controller, Serve and Ray. `capacity` is the rate at which the busiest
gateway would fill a core. About a third of the gateway's time is the socket write. The engine's time includes a
penalty's arithmetic, which a GPU would do. A token costs more at a lower rate: 19.1 µs in the gateway and 11.1 in
the engine with `--step-ms 10`, on Zen 5.

A step takes `--step-ms`, and the default of 5 allows 51,200 tokens a second. Each stream has 128 tokens in and 128 out.
In the manual's runs on two Zen 5 cores, `tokens/event` was from 1.01 to 1.07, and the gateway's time for `completion`
ranged from 13.7 to 17.0 µs. `--gateways 1 4 --step-ms 40` slows the steps so that two cores can carry 1,024 streams. In
two such runs, four gateways took 24 to 26 µs a token, where one alone took 28 to 29. So the busiest would fill its core
at 4.3 to 4.5 times one gateway's load, or at 3.6 to 3.9 times if a token cost the same in both cases.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import resource
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import psutil
import transformers

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.models.config import ModelConfig, read_model_config
from shoal.ops.bench.harness import costless
from shoal.ops.bench.harness.servers import BenchServer, run_server
from shoal.ops.http_client import http_request
from shoal.ops.tables import format_row

# What each kind of request adds to a greedy completion. One with `messages` is a chat.
REQUEST_KINDS: dict[str, dict[str, Any]] = {
    "completion": {},
    "chat": {"messages": None},
    "sampled": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    "stops": {"stop": ["\nUser:", "</answer>"]},
    "logprobs": {"temperature": 1.0, "logprobs": 1},
    "penalty": {"temperature": 1.0, "frequency_penalty": 0.5},
}

_SHAPE = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "max_position_embeddings": 8192}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32}
_KV_BYTES = 128  # KV bytes of one token, in that shape
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_EVENT = b"data: {"


@dataclass(frozen=True)
class HostBenchLoad:
    """The size and pace of one run."""

    streams: int  # over all the gateways
    prompt_tokens: int
    output_tokens: int
    step_seconds: float
    rounds: int  # the requests that each stream finishes while the CPU time is counted


@dataclass(frozen=True)
class CpuTimeSnapshot:
    """The events received and the CPU time used up to one moment."""

    time: float
    events: int
    cpu_seconds: dict[int, float]  # user and system, by process id


@dataclass(frozen=True)
class HostCpuCost:
    """The cost of one load. The times are microseconds of CPU for each token."""

    tokens_per_second: float
    tokens_per_event: float
    shares: list[float]  # each gateway's share of the streams
    gateways: list[float]  # each gateway's time, divided by the tokens of all gateways
    engine: float
    others: float  # Ray, Serve and the controller


class StreamingClients:
    """Streams that each send one request after another, over a connection of their own."""

    def __init__(self, model_config: ModelConfig, kind: str, load: HostBenchLoad) -> None:
        self.events = 0  # events received, including those of unfinished requests
        self.finished: list[int] = []  # for each finished request, its number of events
        self._tokenizer = model_config.tokenizer
        self._text = costless.prose_tokens(model_config.tokenizer)
        self._fields = REQUEST_KINDS[kind]
        self._load = load

    async def stream(self, url: str, number: int) -> None:
        """Sends one request after another until it is cancelled. `number` staggers its start."""
        load = self._load
        await asyncio.sleep(number / load.streams * load.output_tokens * load.step_seconds)
        async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
            while True:
                await self._complete(session)

    async def _complete(self, session: aiohttp.ClientSession) -> None:
        """Reads a reply without parsing it, which leaves the cores to the server."""
        route, body = self._request()
        pieces = []
        async with session.post(route, json=body) as reply:
            if not reply.ok:
                raise RuntimeError(f"the server answered {reply.status}: {await reply.text()}")
            async for piece in reply.content.iter_any():
                pieces.append(piece)
                self.events += piece.count(_EVENT)
        *events, last = b"".join(pieces).split(_EVENT)[1:]
        usage = json.loads(b"{" + last.partition(b"\n")[0]).get("usage")
        if not usage or usage["completion_tokens"] != self._load.output_tokens:
            raise RuntimeError(f"a stream did not get its {self._load.output_tokens} tokens; it ended with {last!r}")
        self.events -= 1  # the usage is no token's event
        self.finished.append(len(events))

    def _request(self) -> tuple[str, dict[str, Any]]:
        length = self._load.prompt_tokens
        start = random.randrange(len(self._text) - length)
        prompt = self._text[start : start + length]
        body: dict[str, Any] = {"max_tokens": self._load.output_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}, **self._fields}
        if "messages" in body:
            message = {"role": "user", "content": self._tokenizer.decode(prompt)}
            return "/v1/chat/completions", body | {"messages": [message]}
        return "/v1/completions", body | {"prompt": prompt}


async def measure(server: BenchServer, model_config: ModelConfig, kind: str, load: HostBenchLoad) -> HostCpuCost:
    """Runs one kind of request and returns its cost. CPU time counts only while all the streams are running."""
    clients = StreamingClients(model_config, kind, load)
    processes = [server.process, *server.process.children(recursive=True)]
    streams = [asyncio.create_task(clients.stream(server.url, number)) for number in range(load.streams)]

    async def read_after(requests: int) -> CpuTimeSnapshot:
        while len(clients.finished) < requests:
            for failed in (await asyncio.wait(streams, timeout=0.1, return_when=asyncio.FIRST_COMPLETED))[0]:
                failed.result()
        return CpuTimeSnapshot(time.monotonic(), clients.events, _cpu_seconds(processes))

    try:
        warm_up = load.streams // 4 + 1
        first = await read_after(warm_up)
        last = await read_after(warm_up + load.rounds * load.streams)
        connections = gateway_connections(processes, urlsplit(server.url).port)
    finally:
        for stream in streams:
            stream.cancel()
        await asyncio.wait(streams)

    counted = clients.finished[warm_up:]
    tokens_per_event = len(counted) * load.output_tokens / sum(counted)
    tokens = (last.events - first.events) * tokens_per_event
    costs = {pid: 1e6 * (seconds - first.cpu_seconds[pid]) / tokens for pid, seconds in last.cpu_seconds.items()}
    gateways = [costs.pop(pid) for pid in connections]
    engine = costs.pop(_engine_pid(server))
    shares = [count / sum(connections.values()) for count in connections.values()]
    return HostCpuCost(
        tokens / (last.time - first.time), tokens_per_event, shares, gateways, engine, sum(costs.values())
    )


def _cpu_seconds(processes: list[psutil.Process]) -> dict[int, float]:
    seconds = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends its idle workers
            times = process.cpu_times()
            seconds[process.pid] = times.user + times.system
    return seconds


def gateway_connections(processes: list[psutil.Process], port: int | None) -> dict[int, int]:
    """Returns the number of clients of each process that listens on the port, which is to say of each gateway."""
    counts = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            states = [socket.status for socket in process.net_connections("tcp") if socket.laddr[1:] == (port,)]
            if psutil.CONN_LISTEN in states:
                counts[process.pid] = states.count(psutil.CONN_ESTABLISHED)
    return counts


def _engine_pid(server: BenchServer) -> int:
    with http_request(f"{server.url}/admin/status", None) as reply:
        return int(json.load(reply)["models"][0]["replicas"][0]["ranks"][0]["pid"])


def write_checkpoint(folder: Path, source: ModelConfig, classifier: bool = False, **shape: int) -> None:
    """Writes a model of one small layer, with the tokenizer and the chat template of `source`."""
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=source.vocab_size, dtype="bfloat16", **_SHAPE | shape
    )
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    kind.from_config(config).save_pretrained(folder)
    for name in _TOKENIZER_FILES:
        if (source.folder / name).exists():
            shutil.copyfile(source.folder / name, folder / name)


def _serve_command(folder: Path, gateways: int, load: HostBenchLoad) -> str:
    """Returns the server's command line.

    The KV pool holds twice what the streams need, so that cached pages are soon evicted, as in a long run.
    """
    pool = 2 * _KV_BYTES * (load.streams * (load.prompt_tokens + load.output_tokens + 64) + 8192)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    command = ["env", f"PYTHONPATH={path}", f"{costless.STEP_MS_ENV_VAR}={1000 * load.step_seconds}"]
    command += [sys.executable, "-m", "shoal", "serve", str(folder / "model"), "--device", costless.DEVICE_NAME]
    command += ["--gateways", str(gateways), "--max-num-seqs", str(load.streams), "--kv-cache-memory-bytes", str(pool)]
    return shlex.join([*command, "--port", "{port}"])


@contextlib.contextmanager
def _without_preempting() -> Iterator[None]:
    """Keeps this process from taking a core from the server each time that a token wakes it, which a client on another
    machine could not do either. A server that started within this would inherit it."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _print_cost(kind: str, load: HostBenchLoad, cost: HostCpuCost) -> None:
    figures = [f"{cost.tokens_per_second:.0f}", f"{cost.tokens_per_event:.2f}"]
    figures += [f"{micros:.1f}" for micros in (sum(cost.gateways), cost.engine, cost.others)]
    _print_row(kind, str(len(cost.gateways)), str(load.streams), *figures, f"{1e6 / max(cost.gateways):.0f}")
    if len(cost.gateways) > 1:
        for share, micros in zip(cost.shares, cost.gateways, strict=True):
            each = f", at {micros / share:.1f} µs a token" if share else ""
            print(f"  a gateway had {share:.0%} of the streams{each}", flush=True)


def _print_row(first: str, *rest: str) -> None:
    print(format_row(first, rest), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.host", description=__doc__)
    parser.add_argument(
        "--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model whose tokenizer to use"
    )
    parser.add_argument("--kinds", nargs="+", choices=REQUEST_KINDS, default=list(REQUEST_KINDS), help="request kinds")
    parser.add_argument("--gateways", nargs="+", type=int, default=[1], help="such as 1 4, to compare them")
    parser.add_argument("--streams", type=int, default=256, help="streams for each gateway")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--step-ms", type=float, default=5, help="the device's time for a step")
    parser.add_argument("--rounds", type=int, default=8, help="requests of each stream that are counted")
    options = parser.parse_args()
    sizes = [*options.gateways, options.streams, options.prompt_tokens, options.output_tokens, options.rounds]
    if min(sizes) < 1 or options.step_ms < 0:
        parser.error("--step-ms must be 0 or more, and every other number 1 or more")
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    model_config = read_model_config(EngineConfig(model=options.tokenizer))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        costless.register_plugin(folder)
        write_checkpoint(folder / "model", model_config)
        columns = ["gateways", "streams", "tokens/s", "tokens/event", "gateway µs", "engine µs", "others µs"]
        _print_row("kind", *columns, "capacity")
        for gateways in options.gateways:
            lengths = options.prompt_tokens, options.output_tokens
            load = HostBenchLoad(gateways * options.streams, *lengths, options.step_ms / 1000, options.rounds)
            with run_server(_serve_command(folder, gateways, load)) as server, _without_preempting():
                for kind in options.kinds:
                    _print_cost(kind, load, asyncio.run(measure(server, model_config, kind, load)))


if __name__ == "__main__":
    try:
        main()
    except (StartupError, RuntimeError, OSError) as error:
        sys.exit(f"error: {error}")
