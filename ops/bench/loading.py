"""Times one rank's loading of a seeded checkpoint beside a plain read of its files, and counts what the head reads.

The two alternate, each with the files out of the page cache. A plain read goes through one small buffer. Loading also
hashes every byte, for the KV keys, and packs it into new memory for the backend. It needs Linux, and memory for twice
the checkpoint.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from shoal.configs.engine import EngineConfig
from shoal.configs.layout import ParallelLayout
from shoal.models.config import read_model_config
from shoal.models.loading.hub import weight_files
from shoal.ops.bench.quantized_loading import time_loading
from shoal.ops.gpu_check.timing.noise import write_noise_checkpoint
from shoal.ops.seeded.large import LLAMA_8B

_SHAPE = LLAMA_8B | {"vocab_size": 8192, "max_position_embeddings": 1024}
_LAYER_BYTES = 436_224_000
_BUFFER_BYTES = 16 << 20


def read_plainly(paths: list[Path]) -> None:
    """Reads the files from start to end on one thread."""
    buffer = bytearray(_BUFFER_BYTES)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def drop_from_page_cache(paths: list[Path]) -> None:
    gc.collect()  # a page that is still mapped would stay
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(config: EngineConfig, runs: int) -> None:
    """Prints the head's share of a checkpoint's bytes, and the times."""
    paths = weight_files(Path(config.model))
    total_bytes = sum(path.stat().st_size for path in paths)
    model_config = read_model_config(config)
    drop_from_page_cache(paths)
    before = psutil.Process().io_counters().read_bytes
    read_model_config(config)
    head_bytes = psutil.Process().io_counters().read_bytes - before
    print(f"{total_bytes / 1e9:.2f} GB. The head reads {head_bytes / 1e6:.2f} MB, {head_bytes / total_bytes:.3%}")

    works: dict[str, Callable[[], object]] = {
        "plain read": lambda: read_plainly(paths),
        "load": lambda: time_loading(config, model_config, ParallelLayout(), 0),
    }
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(runs):
        for name, work in works.items():
            drop_from_page_cache(paths)
            start_time = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start_time)
    for name, times in seconds.items():
        print(f"{name}: median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.loading", description=__doc__)
    parser.add_argument("--gb", type=float, default=10, help="the checkpoint's size, to the nearest layer of 0.44 GB")
    parser.add_argument("--folder", help="where to write it: on the disk to measure. Default: the temporary folder")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    num_layers = max(1, round(options.gb * 1e9 / _LAYER_BYTES))
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        write_noise_checkpoint(Path(folder), _SHAPE | {"num_hidden_layers": num_layers})
        measure(EngineConfig(model=folder, device=options.device), options.runs)


if __name__ == "__main__":
    main()
