"""Measures weight updates under load, on a seeded model: the pause, the total time and the memory that they take.

The bare broadcast is of one tensor over gloo to one process, under the same load. An update takes longer because
its bytes are also packed by the trainer, written to the store, checked there, and verified and packed by each replica.

Memory and disk are the peaks of the first five updates by the first transport. The memory figure leaves out the process
that a broadcast group adds, and the memory that sleep frees includes the KV that had been used.
"""

import argparse
import asyncio
import contextlib
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import safetensors.torch
import torch
from torch import Tensor
from torch import distributed as dist

import shoal
from shoal.ops.bench.harness.fleet_client import FleetBenchClient, StreamTrace, background_streams
from shoal.ops.bench.harness.servers import BenchServer, run_server
from shoal.ops.gpu_check.timing.noise import write_noise_checkpoint

SHAPE = {
    "model_type": "llama",
    "vocab_size": 50_000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_LAYER_BYTES = 121_643_008
_EMBEDDING_BYTES = 204_800_000
STREAMS = 8  # for each replica
ROUNDS = 5
TRANSPORTS = ("shared_memory", "http", "gloo", "disk")


async def _timed(
    work: Callable[[], object], traces: list[StreamTrace], prepare: Callable[[], object] = lambda: None
) -> tuple[float, float, float]:
    """Repeats `work`, and returns three medians in seconds: its time, the longest gap meanwhile, and a step before.

    `prepare` runs before each round, and is not timed.
    """
    rounds = []
    for _ in range(ROUNDS):
        await asyncio.to_thread(prepare)
        await asyncio.sleep(1)
        began = time.monotonic()
        step = median((trace.times[-1] - trace.times[-6]) / 5 for trace in traces)
        await asyncio.to_thread(work)
        seconds = time.monotonic() - began
        await asyncio.sleep(0.5)
        rounds.append((seconds, max(trace.longest_gap(began) for trace in traces), step))
    seconds, gap, step = map(median, zip(*rounds, strict=True))
    return seconds, gap, step


def _receive_broadcasts(rendezvous: str, size: int) -> None:
    dist.init_process_group("gloo", init_method=rendezvous, rank=1, world_size=2)
    buffer = torch.zeros(size, dtype=torch.uint8)
    with contextlib.suppress(RuntimeError):
        while True:
            dist.broadcast(buffer, 0)
            dist.barrier()


@contextlib.contextmanager
def _bare_broadcast(data: Tensor, folder: Path) -> Iterator[Callable[[], None]]:
    """Yields a function that broadcasts one tensor to one process, into memory that is allocated already."""
    rendezvous = f"file://{folder / 'rendezvous'}"
    listener = multiprocessing.get_context("spawn").Process(target=_receive_broadcasts, args=(rendezvous, len(data)))
    listener.start()
    dist.init_process_group("gloo", init_method=rendezvous, rank=0, world_size=2)

    def broadcast() -> None:
        dist.broadcast(data, 0)
        dist.barrier()

    try:
        yield broadcast
    finally:
        listener.kill()
        dist.destroy_process_group()


def _stored_bytes(server: BenchServer) -> int:
    raylet = next(process for process in server.process.children(recursive=True) if process.name() == "raylet")
    home = Path(raylet.environ()["HOME"])  # the embedded cluster's folder
    total = 0
    for path in home.glob("session_latest/shoal/*/weights/*/*"):
        with contextlib.suppress(OSError):
            total += path.stat().st_size
    return total


async def _peak_memory(server: BenchServer, work: Callable[[], object]) -> tuple[int, int]:
    """Runs five updates, and returns the peak bytes of private memory and of the weight store."""
    updating = asyncio.get_running_loop().run_in_executor(None, lambda: [work() for _ in range(5)])
    private = stored = 0
    while not updating.done():
        private = max(private, server.private_memory_bytes())
        stored = max(stored, _stored_bytes(server))
        await asyncio.sleep(0.02)
    await updating
    return private, stored


async def _measure(server: BenchServer, replicas: int, transports: list[str], folder: Path) -> None:
    """Prints the cost of a plain copy, of a bare broadcast, of an update by each transport, and of sleep."""
    weights = safetensors.torch.load_file(folder / "model/model.safetensors")
    data = torch.cat([tensor.flatten() for tensor in weights.values()])
    views = data.split([tensor.numel() for tensor in weights.values()])
    weights = {name: view.view(tensor.shape) for (name, tensor), view in zip(weights.items(), views, strict=True)}
    client = FleetBenchClient(server.url)
    trainer = shoal.Client(server.url)

    def change(transport: str) -> None:
        """Changes every tensor, since a replica skips those that it has."""
        data.neg_()
        if transport == "disk":
            (folder / "saved").mkdir(exist_ok=True)
            copies = {name: tensor.clone() for name, tensor in weights.items()}
            safetensors.torch.save_file(copies, folder / "saved/model.safetensors")

    def update(transport: str) -> None:
        if transport == "disk":
            trainer.update_weights(folder / "saved", in_flight="keep")
        else:
            trainer.update_weights(weights, in_flight="keep", transport=transport)  # type: ignore[arg-type]

    def change_and_update(transport: str) -> None:
        change(transport)
        update(transport)

    streams = STREAMS * replicas
    async with client.session:
        await client.resize(replicas)
        before = server.private_memory_bytes()
        private, stored = await _peak_memory(server, functools.partial(change_and_update, transports[0]))
        with _bare_broadcast(data.view(torch.uint8), folder) as broadcast:
            idle = median(_seconds(broadcast) for _ in range(ROUNDS))
            async with background_streams(client, streams, "bare") as traces:
                (bare, *_) = await _timed(broadcast, traces)
        print(f"{replicas} replicas, {streams} streams, {data.nbytes / 1e6:.0f} MB")
        print(f"  bare broadcast: {bare * 1e3:.0f} ms, or {idle * 1e3:.0f} ms with no load")
        for transport in transports:
            async with background_streams(client, streams, transport) as traces:
                await asyncio.to_thread(change_and_update, transport)  # the first broadcast also makes the group
                work, prepare = (functools.partial(function, transport) for function in (update, change))
                seconds, gap, step = await _timed(work, traces, prepare)
            print(
                f"  {transport}: {seconds * 1e3:.0f} ms, {seconds / bare:.1f} bare broadcasts; "
                f"longest gap {gap * 1e3:.0f} ms; step {step * 1e3:.0f} ms"
            )
        print(
            f"  at the peak: {(private - before) / 1e6:.0f} MB more private memory, {stored / 1e6:.0f} MB in the store"
        )
        await asyncio.to_thread(trainer.close)
        before = server.private_memory_bytes()
        await asyncio.to_thread(trainer.sleep)
        freed = before - server.private_memory_bytes()
        print(f"  sleep frees {freed / 1e6:.0f} MB; waking takes {_seconds(trainer.wake):.2f} s")


def _seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.weights", description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--gb", type=float, default=2, help="the model's size, to the nearest layer of 0.12 GB")
    parser.add_argument("--transports", nargs="+", choices=TRANSPORTS, default=list(TRANSPORTS))
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)  # idle ones spin, on cores that the fleet needs
    num_layers = max(1, round((options.gb * 1e9 - _EMBEDDING_BYTES) / _LAYER_BYTES))
    for replicas in options.replicas:
        with tempfile.TemporaryDirectory() as folder:
            (model := Path(folder, "model")).mkdir()
            write_noise_checkpoint(model, SHAPE | {"num_hidden_layers": num_layers})
            flags = f"--port {{port}} --replicas {replicas} --routing round-robin --allow-path {folder}"
            flags += " --kv-cache-memory-bytes 1GiB"
            with run_server(f"{sys.executable} -m shoal serve {model} {flags}") as server:
                asyncio.run(_measure(server, replicas, options.transports, Path(folder)))


if __name__ == "__main__":
    main()
