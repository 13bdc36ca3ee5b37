"""Measures weight updates under load, on SmolLM2-135M: the pause, the total time and the memory that they take.

The bare broadcast is of one tensor over gloo to one process, under the same load. An update takes longer because
its bytes are also packed and hashed by the trainer, written to the store, scanned by the controller, and hashed
and packed by each replica. The memory figure leaves out the process that a broadcast group adds.

On two Zen 3 cores, one copy of the weights took 35 ms under one replica's load and 77 ms under three's. So the longest
gap in a stream compares with three steps and a copy, which are 110 and 254 ms. Memory and disk are the peaks of the
first five updates by shared memory, and the memory that sleep frees includes the KV that had been used.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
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
from shoal.models.loading.hub import download_model
from shoal.ops.bench.harness.fleet_client import FleetBenchClient, StreamTrace, background_streams
from shoal.ops.bench.harness.servers import BenchServer, run_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS = 8  # for each replica
ROUNDS = 7
TRANSPORTS = ("shared_memory", "http", "gloo", "disk")


async def _timed(work: Callable[[], object], traces: list[StreamTrace]) -> tuple[float, float, float]:
    """Repeats `work`, and returns three medians in seconds: its time, the longest gap meanwhile, and a step before."""
    rounds = []
    for _ in range(ROUNDS):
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
    weights = safetensors.torch.load_file(download_model(MODEL) / "model.safetensors")
    versions = [{name: tensor * factor for name, tensor in weights.items()} for factor in (1.01, 0.99)]
    for number, tensors in enumerate(versions):
        (folder / str(number)).mkdir()
        safetensors.torch.save_file(tensors, folder / str(number) / "model.safetensors")
    data = torch.cat([tensor.flatten().view(torch.uint8) for tensor in weights.values()])
    client = FleetBenchClient(server.url)
    trainer = shoal.Client(server.url)
    next_versions = itertools.cycle((0, 1))

    def update(transport: str) -> None:
        version = next(next_versions)
        source = folder / str(version) if transport == "disk" else versions[version]
        trainer.update_weights(source, in_flight="keep", transport="auto" if transport == "disk" else transport)  # type: ignore[arg-type]

    streams = STREAMS * replicas
    async with client.session:
        await client.resize(replicas)
        before = server.private_memory_bytes()
        private, stored = await _peak_memory(server, functools.partial(update, transports[0]))
        with _bare_broadcast(data, folder) as broadcast:
            copy = functools.partial(torch.zeros_like(data).copy_, data)
            idle = [median(_seconds(work) for _ in range(ROUNDS)) for work in (copy, broadcast)]
            async with background_streams(client, streams, "bare") as traces:
                (copied, *_) = await _timed(copy, traces)
                (bare, *_) = await _timed(broadcast, traces)
        print(f"{replicas} replicas, {streams} streams, {len(data) / 1e6:.0f} MB")
        print(f"  one copy: {copied * 1e3:.0f} ms, or {idle[0] * 1e3:.0f} ms with no load")
        print(f"  bare broadcast: {bare * 1e3:.0f} ms, or {idle[1] * 1e3:.0f} ms with no load")
        for transport in transports:
            async with background_streams(client, streams, transport) as traces:
                await asyncio.to_thread(update, transport)  # the first broadcast also makes the group
                seconds, gap, step = await _timed(functools.partial(update, transport), traces)
            print(
                f"  {transport}: {seconds * 1e3:.0f} ms, {seconds / bare / replicas:.1f} broadcasts for each replica; "
                f"longest gap {gap * 1e3:.0f} ms; aim {(3 * step + copied) * 1e3:.0f} ms; step {step * 1e3:.0f} ms"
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
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--transports", nargs="+", choices=TRANSPORTS, default=list(TRANSPORTS))
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)  # idle ones spin, on cores that the fleet needs
    for replicas in options.replicas:
        with tempfile.TemporaryDirectory() as folder:
            flags = f"--port {{port}} --replicas {replicas} --routing round-robin --allow-path {folder}"
            with run_server(f"{sys.executable} -m shoal serve {MODEL} {flags}") as server:
                asyncio.run(_measure(server, replicas, options.transports, Path(folder)))


if __name__ == "__main__":
    main()
