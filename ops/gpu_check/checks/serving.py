"""The checks of `shoal serve` on loopback, under streamed HTTP load and with a trainer. They alone need Ray."""

import asyncio
import importlib.metadata
import importlib.util
import os
import shlex
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shoal.ops.gpu_check.check import GpuCheck, GpuCheckContext
from shoal.ops.gpu_check.timing.footprint import kv_bytes
from shoal.ops.gpu_check.timing.timed_model import TIMED_LLAMA, TimedModel
from shoal.ops.seeded.large import QWEN3_SMALL

_REQUIRED_PACKAGES = ("ray", "pydantic", "msgspec", "aiohttp", "httpx", "psutil")


class _ServingLoad(NamedTuple):
    """The shape of one HTTP load. `streams` is the number of requests in flight at once."""

    streams: int
    prompts: int
    samples: int  # requests for each prompt
    prompt_tokens: int
    output_tokens: int

    @property
    def name(self) -> str:
        streams = f"{self.streams // self.samples} prompts x {self.samples}" if self.samples > 1 else self.streams
        return f"{streams} x ({self.prompt_tokens} in, {self.output_tokens} out)"

    def shrunk(self) -> "_ServingLoad":
        """Returns the same load at a size that a CPU runs in a moment."""
        return self._replace(prompt_tokens=self.prompt_tokens // 16, output_tokens=self.output_tokens // 32)


_LOADS = [
    _ServingLoad(streams=1, prompts=3, samples=1, prompt_tokens=32, output_tokens=128),
    _ServingLoad(streams=32, prompts=64, samples=1, prompt_tokens=256, output_tokens=128),
    _ServingLoad(streams=64, prompts=64, samples=1, prompt_tokens=1024, output_tokens=512),
    _ServingLoad(streams=256, prompts=512, samples=1, prompt_tokens=128, output_tokens=128),
    _ServingLoad(streams=256, prompts=32, samples=8, prompt_tokens=512, output_tokens=256),
]
_KV_TOKENS = 104_000  # a little more than the largest load holds at once
_ROLLOUT_KV_TOKENS = 4096


def serving_checks(device: str, layers: int) -> Iterator[GpuCheck]:
    """Yields a check of updates, and one of load for each of two models. The host limits the small one's speed."""
    missing = [name for name in _REQUIRED_PACKAGES if not importlib.util.find_spec(name)]
    skip_reason = f"it needs {', '.join(missing)}" if missing else None
    # Each holds its memory while it waits to have the GPU alone, so they are started among the short checks.
    for full_model, seconds in ((TIMED_LLAMA, 35), (TimedModel("Qwen3-0.6B", QWEN3_SMALL), 25)):
        model = full_model.scaled_for(device, layers)
        yield GpuCheck(
            f"serve {model.name}",
            partial(_check_server, model),
            seconds,
            model.estimate_memory_gib(kv_bytes(model.spec, _KV_TOKENS)),
            skip_reason,
        )
    model = TIMED_LLAMA.scaled_for(device, layers)
    memory_gib = 2 * model.estimate_memory_gib(kv_bytes(model.spec, _ROLLOUT_KV_TOKENS))  # the trainer has a copy
    yield GpuCheck(f"update {model.name}", partial(_check_updates, model), 60, memory_gib, skip_reason)


def _check_server(model: TimedModel, context: GpuCheckContext) -> str:
    """Reports each load's rate. It fails if a request does, or if one gets fewer tokens than it asked for."""
    from shoal.ops.bench.harness import servers, workloads  # here, since they need aiohttp and psutil

    vocab_size = model.spec.vocab_size
    with servers.run_server(_serve_command(model, context, _KV_TOKENS)) as server:
        asyncio.run(workloads.run_workload(server.url, workloads.WARMUP_WORKLOAD, vocab_size))
        context.acquire_gpu()
        for full_load in _LOADS:
            load = full_load if context.device == "cuda" else full_load.shrunk()
            workload = workloads.Workload(**load._asdict(), temperature=1.0 if load.samples > 1 else 0.0)
            result = asyncio.run(workloads.run_workload(server.url, workload, vocab_size))
            rates = f"{result.tokens_per_second:,.0f} tokens/s, the first in {result.first_token_ms:.0f} ms"
            context.report(f"serve {model.name}, {load.name}: {rates}")
    return f"{len(_LOADS)} loads were served in full"


def _check_updates(model: TimedModel, context: GpuCheckContext) -> str:
    """Reports the speed of weight updates, sleep and wake, with this process as a trainer on the server's GPU."""
    from shoal.ops.bench.harness import servers  # here, since they need httpx and psutil
    from shoal.ops.gpu_check.timing.weight_updates import time_weight_updates

    # NCCL refuses two ranks of one host on one GPU. Posing as separate hosts, they use loopback sockets.
    os.environ.update(NCCL_HOSTID="server", NCCL_SOCKET_IFNAME="=lo", NCCL_IB_DISABLE="1")
    with servers.run_server(_serve_command(model, context, _ROLLOUT_KV_TOKENS)) as server:
        os.environ["NCCL_HOSTID"] = "trainer"
        time_weight_updates(server.url, model, context)
    return "the weights were exact after each update and after sleep"


def _serve_command(model: TimedModel, context: GpuCheckContext, kv_tokens: int) -> str:
    _declare_package(context.folder)
    command = [sys.executable, "-m", "shoal", "serve", str(model.checkpoint(context))]
    command += ["--host", "127.0.0.1", "--port", "{port}", "--device", context.device, "--max-loras", "0"]
    command += ["--max-model-len", "2048", "--kv-cache-memory-bytes", str(kv_bytes(model.spec, kv_tokens))]
    return shlex.join(command)


def _declare_package(folder: Path) -> None:
    """Lets the command line find its version in a checkout that is not installed."""
    try:
        importlib.metadata.version("shoal")
    except importlib.metadata.PackageNotFoundError:
        metadata = folder / "site" / "shoal-0.dist-info" / "METADATA"
        metadata.parent.mkdir(parents=True)
        metadata.write_text("Metadata-Version: 2.1\nName: shoal\nVersion: 0\n")
        paths = [os.environ.get("PYTHONPATH"), str(folder / "site")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
