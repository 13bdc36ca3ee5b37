"""Measures LoRA adapters on SmolLM2-135M: their cost, how soon one is live, and hundreds sharing a few slots."""

import argparse
import asyncio
import itertools
import random
import sys
import time
from statistics import median

import torch
from torch import Tensor

import shoal
from shoal.configs.engine import EngineConfig
from shoal.models.config import ModelConfig, read_model_config
from shoal.ops.bench.fleet import MODEL
from shoal.ops.bench.harness import workloads
from shoal.ops.bench.harness.fleet_client import FleetBenchClient, StreamTrace, background_streams, seeded_prompt
from shoal.ops.bench.harness.servers import BenchServer, run_server

RANK = 16
CONFIG = {"r": RANK, "lora_alpha": RANK, "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
ROUNDS = 3
CHURN_SECONDS = 90


def _random_adapter(model_config: ModelConfig) -> dict[str, Tensor]:
    tensors = {}
    for name, header in model_config.headers.items():
        if ".self_attn." in name:
            (outputs, inputs) = header.shape
            module = name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = torch.randn(RANK, inputs) / 50
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, RANK) / 50
    return tensors


def _register(server: BenchServer, model_config: ModelConfig, count: int) -> list[str]:
    """Uploads `count` random adapters, and returns their names."""
    names = [f"adapter-{number}" for number in range(count)]
    trainer = shoal.Client(server.url)
    for name in names:
        trainer.update_adapter(name, _random_adapter(model_config), config=CONFIG)
    return names


async def rate(server: BenchServer, model_config: ModelConfig) -> None:
    """Compares the chat workload's rate on the base model with its rate when each stream has its own adapter.

    On two Zen 5 cores, the manual's rates are each the median of three alternating rounds.
    """
    chat = workloads.WORKLOADS["chat"]
    names = _register(server, model_config, chat.streams)
    shares = []
    await workloads.run_workload(server.url, workloads.WARMUP_WORKLOAD, model_config.vocab_size)
    for _ in range(ROUNDS):
        base = await workloads.run_workload(server.url, chat, model_config.vocab_size)
        adapted = await workloads.run_workload(server.url, chat, model_config.vocab_size, names)
        shares.append(adapted.tokens_per_second / base.tokens_per_second)
        print(f"  chat: {base.tokens_per_second:.0f} tokens/s; with an adapter each, {adapted.tokens_per_second:.0f}")
    print(f"{len(names)} adapters keep {median(shares):.0%} of the rate")


async def live(server: BenchServer, model_config: ModelConfig) -> None:
    """Times how soon every replica serves a replaced adapter.

    Requests go to the replicas in turn, so one request for each replica reaches them all.

    On two Zen 5 cores, over nine pushes, these were the seconds that the call took, and the longest until the adapter
    was live:

        One replica, idle                    0.10  0.33
        One replica, with eight streams      0.15  0.33
        Three replicas, idle                 0.14  0.42
        Three, with eight streams each       0.30  0.51
    """
    client = FleetBenchClient(server.url)
    trainer = shoal.Client(server.url)

    def replace(tensors: dict[str, Tensor]) -> tuple[float, float]:
        """Replaces the adapter, and returns the seconds until the call returned and until every replica used it."""
        began = time.monotonic()
        adapter = trainer.update_adapter("policy", tensors, config=CONFIG)
        returned = time.monotonic()
        rollouts = trainer.generate([[5]] * replicas, lora_path="policy", max_tokens=1)
        if {rollout.adapter_id for rollout in rollouts} != {adapter}:
            raise RuntimeError("a token was made by another adapter")
        return returned - began, time.monotonic() - began

    async def measure(load: str) -> None:
        calls, tokens = zip(
            *[await asyncio.to_thread(replace, _random_adapter(model_config)) for _ in range(9)], strict=True
        )
        print(
            f"{replicas} replicas, {load}: the call takes {median(calls):.2f} s; each has made a token with it after "
            f"{median(tokens):.2f} s, or {max(tokens):.2f} s at worst"
        )

    async with client.session:
        for replicas in (1, 3):
            await client.resize(replicas)
            await measure("idle")
            async with background_streams(client, 8 * replicas, replicas):
                await measure("8 streams each")


async def churn(server: BenchServer, model_config: ModelConfig) -> None:
    """Serves 500 adapters through a few slots, replaces one each second, and reports the server's memory.

    On two Zen 5 cores, 32 users caused 1,903 loads into a slot. The fleet's private memory was 1,599 MB before, and at
    most 1,688, 1,696 and 1,695 MB in the three thirds of the run.
    """
    names = _register(server, model_config, 500)
    trainer = shoal.Client(server.url)
    client = FleetBenchClient(server.url)
    memory = [server.private_memory_bytes()]
    served = itertools.count()
    replaced = 0
    began = time.monotonic()

    async def user() -> None:
        while time.monotonic() - began < CHURN_SECONDS:
            trace = await client.stream(StreamTrace(), seeded_prompt(0, 8), 8, model=random.choice(names))
            if not trace.is_complete:
                raise RuntimeError(f"a request failed: {trace}")
            next(served)

    async with client.session:
        users = asyncio.gather(*(user() for _ in range(32)))
        while not users.done():
            await asyncio.to_thread(
                trainer.update_adapter, random.choice(names), _random_adapter(model_config), config=CONFIG
            )
            memory.append(server.private_memory_bytes())
            replaced += 1
            await asyncio.sleep(began + replaced - time.monotonic())
        await users
        (replica,) = (await client.model_status())["replicas"]
    thirds = (max(memory[len(memory) * i // 3 : len(memory) * (i + 1) // 3]) / 1e6 for i in range(3))
    print(f"{next(served)} requests, none failed; {replaced} replacements; {replica['adapter_loads']} loads")
    print(
        f"private memory: {memory[0] / 1e6:.0f} MB before; by thirds, at most {', '.join(f'{m:.0f}' for m in thirds)}"
    )


# The churn's KV pool is small, so that it is full early and does not hide what else grows.
PARTS = {
    rate: "",
    live: "--routing round-robin",
    churn: "--max-loras 16 --max-model-len 512 --kv-cache-memory-bytes 32MiB",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.adapters", description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in PARTS])
    only = parser.parse_args().only
    model_config = read_model_config(EngineConfig(model=MODEL))
    torch.set_num_threads(1)  # idle ones spin, on cores that the fleet needs
    for part, flags in PARTS.items():
        if only in (None, part.__name__):
            with run_server(f"{sys.executable} -m shoal serve {MODEL} --port {{port}} {flags}") as server:
                asyncio.run(part(server, model_config))


if __name__ == "__main__":
    main()
