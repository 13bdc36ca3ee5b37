"""Checks whether a heavy call, or a burst of calls, delays a gateway's other clients or exceeds its memory budget.

It sends the heaviest legal call of each route, alone and then several at once, beside plain streams. The models cost
nothing, and the plain streams have a replica of their own, so what they wait for is the gateway.

One gateway serves all the cases, so a case's memory includes what the allocator kept from earlier ones. Two cases
miss the aim of 250 ms because they copy 31 MB in one piece with the GIL held: Ray does so for a gRPC message, and
the JSON decoder for one long string.

These figures are from `--seconds 12`, on two Zen 5 cores that the clients share. A lone client then leaves after 12 s,
and eight after 6 s. The columns are the longest wait of a plain stream or `/health` in ms, beside one call and beside
eight, and the gateway's peak memory above idle. The Response, `/classify`, `Embed` and the 5,000 streams had a run of
their own.

    Call                                             One  Eight    MiB
    4 million prompt logprobs, streamed               31     39     17
    The same, whole                                   29     36     22
    31 MB of text, with `echo`                        45     96    418
    31 MB of token ids                                47    124    922
    A chat with `n: 256` and 4 million logprobs       51     37    415
    A Response with a tool of 31 MB                  100    367    440
    `/generate`, with 4 million logprobs              42     58    370
    `/tokenize`, a million characters                101    120  1,007
    `/tokenize`, 16,384 messages                      76     82  1,097
    `/detokenize`, at its limit                       67    135  1,135
    Ten PNGs of 7000 x 7000                           28     76  1,064
    Embeddings of 31 MB                               68    193  1,560
    `/pooling` of 31 MB                               61    137  1,342
    `/classify` of 31 MB                              79    121    957
    Reranking 31 MB                                   35     80  1,033
    Scoring 1,024 items                               68    100    954
    gRPC `Generate`, with `n: 256`                    44    116    801
    gRPC `Embed` of 31 MB                             26    448    706
    5,000 streams that arrive and leave at once             215    434

In the Response's case only `/health` missed the aim, and streams waited 189 ms. That case and the 5,000 streams fall on
either side of the aim from run to run. A frozen gateway's port answered again after 8.6 s, the median of three on an
idle machine.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import os
import resource
import secrets
import shlex
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import grpc

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.settings import Settings
from shoal.models.config import ModelConfig, read_model_config
from shoal.ops.bench.harness import costless
from shoal.ops.bench.harness.heavy_requests import HEAVY_REQUESTS, MAX_MODEL_LEN, HeavyRequest
from shoal.ops.bench.harness.latency_probe import LatencyProbe, run_latency_probe
from shoal.ops.bench.harness.servers import run_server
from shoal.ops.bench.host import gateway_connections, write_checkpoint
from shoal.ops.seeded.vision import VISION_SHAPES, vision_checkpoint
from shoal.ops.tables import format_row

BURST = "burst"
AIM_SECONDS = 0.25

_STEP_MS = 10
_EMBEDDING_SIZE = 1024
_SETTLE_SECONDS = 1  # after a row, in which the gateway still works for the clients that have left
_WRITE_BYTES = 1 << 20
_KEY = secrets.token_hex()  # the gRPC proxy listens on every interface
_HEADERS = {"authorization": f"Bearer {_KEY}"}


def _write_config(folder: Path, model_config: ModelConfig, names: set[str], grpc_port: int | None) -> Path:
    """Writes the named models and a fleet config that serves them, and returns the config's path."""
    write_checkpoint(folder / "text", model_config)
    free = {"device": costless.DEVICE_NAME, "max-num-batched-tokens": MAX_MODEL_LEN, "kv-cache-memory-bytes": "256MiB"}
    models = {name: {"model": str(folder / "text"), **free} for name in names & {"plain", "text"}}
    if "vectors" in names:
        write_checkpoint(folder / "vectors", model_config, hidden_size=_EMBEDDING_SIZE)
        models["vectors"] = {"model": str(folder / "vectors"), "convert": "embed", **free}
    if "classifier" in names:
        write_checkpoint(folder / "classifier", model_config, classifier=True)
        models["classifier"] = {"model": str(folder / "classifier"), **free, "device": "cpu"}
    if "vision" in names:
        (folder / "vision").mkdir()
        vision_checkpoint(folder / "vision", next(iter(VISION_SHAPES)))
        models["vision"] = {"model": str(folder / "vision"), "device": "cpu", "kv-cache-memory-bytes": "64MiB"}
    listed = [settings | {"served-model-name": name} for name, settings in models.items()]
    over_grpc = {"grpc-port": grpc_port, "api-key": _KEY} if grpc_port else {}
    path = folder / "fleet.yaml"
    path.write_text(json.dumps({"models": listed, "max-queued-requests": 1 << 15, **over_grpc}))
    return path


async def _post(url: str, route: str, body: bytes) -> str:
    """Reads the reply without keeping it, and returns its status."""

    async def parts() -> AsyncIterator[memoryview]:
        for start in range(0, len(body), _WRITE_BYTES):
            yield memoryview(body)[start : start + _WRITE_BYTES]

    async with (
        aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session,
        session.post(route, data=parts(), headers={"content-length": str(len(body)), **_HEADERS}) as reply,
    ):
        if not reply.ok and reply.status != 429:
            raise RuntimeError(f"{route} answered {reply.status}: {await reply.text()}")
        async for _ in reply.content.iter_any():
            pass
        return str(reply.status)


async def _call_grpc(port: int, method: str, message: bytes) -> str:
    channel: Any
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.max_receive_message_length", -1)]) as channel:
        path = f"/shoal.v1.Shoal/{method}"
        try:
            if method == "Generate":
                async for _ in channel.unary_stream(path)(message, metadata=tuple(_HEADERS.items())):
                    pass
            else:
                await channel.unary_unary(path)(message, metadata=tuple(_HEADERS.items()))
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise RuntimeError(f"{method} failed: {error.details()}") from None
            return "429"
    return "200"


async def _outcomes(calls: Iterable[Awaitable[str]], seconds: float) -> str:
    """Runs the calls at once, cancels those that take over `seconds`, and returns a count of each outcome."""
    done, pending = await asyncio.wait(map(asyncio.ensure_future, calls), timeout=seconds)
    for task in pending:
        task.cancel()
    await asyncio.gather(*pending, return_exceptions=True)
    counts = collections.Counter([*(task.result() for task in done), *["left"] * len(pending)])
    return ", ".join(f"{outcome}: {count}" for outcome, count in sorted(counts.items()))


def _send_heavy(call: HeavyRequest, body: bytes, count: int, url: str, grpc_port: int, seconds: float) -> str:
    calls = (
        _call_grpc(grpc_port, call.route, body) if call.is_grpc else _post(url, call.route, body) for _ in range(count)
    )
    return asyncio.run(_outcomes(calls, seconds))


def _send_burst(url: str, count: int, seconds: float) -> str:
    """Opens that many streams as fast as it can, and after a while closes them all."""
    body = json.dumps(
        {"model": "text", "prompt": "Once", "max_tokens": MAX_MODEL_LEN, "ignore_eos": True, "stream": True}
    )
    headers = "".join(f"{name}: {value}\r\n" for name, value in (_HEADERS | {"content-length": str(len(body))}).items())
    request = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n{headers}\r\n{body}".encode()
    address = urlsplit(url)
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.create_connection((address.hostname, address.port or 80))).sendall(request)
        time.sleep(seconds)
    return f"left: {count}"


class IsolationTable:
    """Measures each case's effect on the plain streams, and prints its row as soon as the case ends."""

    def __init__(self, probe: LatencyProbe) -> None:
        self._probe = probe
        self._budget_bytes = Settings.gateway_memory_bytes
        self._missed: list[str] = []
        probe.take_maxima()
        time.sleep(3 * _SETTLE_SECONDS)
        self._idle_bytes = probe.take_maxima().memory_bytes
        print(
            f"The gateway holds {self._idle_bytes >> 20} MiB when idle, and may take {self._budget_bytes >> 20} more."
        )
        self._print(
            "call", "at once", "seconds", "streams ms", "/health ms", "its CPU ms", "peak MiB", outcome="replies"
        )

    @contextlib.contextmanager
    def row(self, name: str, count: int) -> Iterator[list[str]]:
        """Measures the block, which puts its outcome in the list."""
        outcome: list[str] = []
        self._probe.take_maxima()
        began = time.monotonic()
        yield outcome
        seconds = time.monotonic() - began
        time.sleep(_SETTLE_SECONDS)
        worst = self._probe.take_maxima()
        if worst.unhealthy:
            outcome.append("/health gave 503")
        memory = max(0, worst.memory_bytes - self._idle_bytes)
        waits = [
            f"{1000 * wait:.0f}"
            for wait in (worst.stream_wait_seconds, worst.health_wait_seconds, worst.health_cpu_seconds)
        ]
        self._print(name, str(count), f"{seconds:.1f}", *waits, str(memory >> 20), outcome="; ".join(outcome))
        if max(worst.stream_wait_seconds, worst.health_wait_seconds) > AIM_SECONDS or memory > self._budget_bytes:
            self._missed.append(f"{name} ({count})")

    def finish(self) -> None:
        """Prints the cases that missed the latency aim or the memory budget."""
        print(f"Over {1000 * AIM_SECONDS:.0f} ms or over the budget: {', '.join(self._missed) or 'none'}")

    def _print(self, name: str, *cells: str, outcome: str) -> None:
        print(f"{format_row(name, cells)}  {outcome}", flush=True)


def _measure(table: IsolationTable, url: str, grpc_port: int, options: argparse.Namespace) -> None:
    for name in options.rows:
        if name == BURST:
            with table.row(name, options.burst) as outcome:
                outcome.append(_send_burst(url, options.burst, options.seconds / 3))
                time.sleep(_SETTLE_SECONDS)
            continue
        body = HEAVY_REQUESTS[name].body()
        for count in options.at_once:
            with table.row(name, count) as outcome:
                seconds = options.seconds if count == 1 else options.seconds / 2
                outcome.append(_send_heavy(HEAVY_REQUESTS[name], body, count, url, grpc_port, seconds))
    table.finish()


def _read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m shoal.ops.bench.isolation",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model whose tokenizer to use"
    )
    parser.add_argument("--rows", nargs="+", choices=[*HEAVY_REQUESTS, BURST], default=[*HEAVY_REQUESTS, BURST])
    parser.add_argument("--at-once", nargs="+", type=int, default=[1, 8], help="how many of each heavy call")
    parser.add_argument("--streams", type=int, default=32, help="how many plain streams")
    parser.add_argument("--burst", type=int, default=5000, help="streams that arrive and leave at once")
    parser.add_argument(
        "--seconds", type=float, default=20, help="after which a lone client leaves; several, after half"
    )
    options = parser.parse_args()
    if min(*options.at_once, options.streams, options.burst) < 1 or options.seconds <= 0:
        parser.error("--seconds must be above 0, and every other number 1 or more")
    return options


def main() -> None:
    options = _read_options()
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    model_config = read_model_config(EngineConfig(model=options.tokenizer))
    calls = [HEAVY_REQUESTS[name] for name in options.rows if name != BURST]
    models = {"plain", *(call.model for call in calls), *(["text"] if BURST in options.rows else [])}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        grpc_port = probe.getsockname()[1]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        costless.register_plugin(folder)
        config = _write_config(folder, model_config, models, grpc_port if any(call.is_grpc for call in calls) else None)
        path = os.pathsep.join(filter(None, [name, os.environ.get("PYTHONPATH")]))
        command = ["env", f"PYTHONPATH={path}", f"{costless.STEP_MS_ENV_VAR}={_STEP_MS}", sys.executable, "-m", "shoal"]
        with run_server(shlex.join([*command, "serve", "--config", str(config), "--port", "{port}"])) as server:
            (gateway,) = gateway_connections(server.process.children(recursive=True), urlsplit(server.url).port)
            with run_latency_probe(
                server.url, _HEADERS, "plain", options.streams, MAX_MODEL_LEN - 8, gateway
            ) as latency_probe:
                _measure(IsolationTable(latency_probe), server.url, grpc_port, options)


if __name__ == "__main__":
    try:
        main()
    except (StartupError, RuntimeError, OSError) as error:
        sys.exit(f"error: {error}")
