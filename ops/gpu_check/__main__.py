"""Checks the kernels, every family and every feature on one GPU, and times whole steps.

It needs torch, Triton, transformers and Pillow, and no build or network. Only the checks of `shoal serve` need Ray.

Kernels are compared with their references at Llama 8B's sizes in three dtypes. Small seeded models of every family,
and the first layers of Llama 3.1 8B and Qwen3-30B-A3B, must match transformers and give the same bits alone, in a
batch, in other chunks and resumed. So must FP8, int8 and int4 weights. A quantized KV cache, sparse attention, Blend
and ReRoPE must match the reference kernels. Two NCCL ranks share the GPU. Steady decode must never wait for the device.

Steps are timed for Llama 3.1 8B's shape and for twelve layers of Qwen3-30B-A3B's, in bfloat16, FP8 and int4. A
quantized step's aim is bfloat16's time over a speed-up, or bfloat16's aim over it if that step was not timed.
The 8B shape is also pushed to a server by NCCL and by CUDA IPC, and put to sleep and woken.

A timing waits until it has the GPU alone, and a check that cannot run is reported as skipped. On another chip than the
H200, or another model than the 8B, each aim is scaled by the ratio of the floors. With no git, the JSON's commit
is "unknown". `--device cpu` needs the built CPU kernels.
"""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from shoal.ops.gpu_check.catalog import all_checks
from shoal.ops.gpu_check.device import probe_device
from shoal.ops.gpu_check.pool import GpuCheckBudget, GpuCheckPool
from shoal.ops.gpu_check.report import GpuCheckReport

_MEMORY_SHARE = 0.94  # the share of the GPU's free memory that the checks' estimates may add up to


def main() -> int:
    """Runs the selected checks and prints their results. Returns 0 if they passed, and otherwise 1."""
    parser = _parser()
    options = parser.parse_args()
    if min(options.jobs, options.layers, options.limit) <= 0:
        parser.error("--jobs, --layers and --limit must be above 0")
    started = time.monotonic()
    checks = all_checks(options.device, options.layers)
    checks = [check for check in checks if any(text in check.name for text in options.only or [""])]
    if not checks:
        parser.error("no check has that in its name; --list prints the names")
    if options.list:
        print(*(check.name for check in checks), sep="\n")
        return 0

    _set_environment(options.device)
    gpu, context = probe_device(options.device)
    if not gpu:
        parser.error("torch finds no GPU; --device cpu tries the checks themselves")
    try:
        report = GpuCheckReport(gpu.name, len(checks), options.json)
    except OSError as error:
        parser.error(f"cannot write {options.json}: {error.strerror}")
    print(f"{len(checks)} checks on {gpu.name}, up to {options.jobs} at once", flush=True)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that processes and files are removed
    budget = GpuCheckBudget(options.jobs, _MEMORY_SHARE * gpu.free_gib, options.limit)
    with tempfile.TemporaryDirectory(prefix="shoal-gpu-check-") as scratch:
        pool = GpuCheckPool(context, options.device, Path(scratch), budget)
        with contextlib.closing(pool.run(checks)) as events:
            for event in events:
                report.add(event)
    print(f"{report.summary()}\nit took {time.monotonic() - started:.0f} s")
    return 0 if report.passed else 1


def _set_environment(device: str) -> None:
    """Sets what the checks' processes inherit.

    They share one Triton cache, which later runs find again. It is not the one that servers use, since it also holds
    the tiles that were chosen by timing, and here other checks disturb those timings.
    """
    usual_cache = os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton" / "cache"
    os.environ["TRITON_CACHE_DIR"] = str(Path(usual_cache, "shoal-gpu-check"))
    os.environ["TRITON_INTERPRET"] = "1" if device == "cpu" else "0"
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--json", type=Path, metavar="FILE", help="write {commit, gpu, passed, steps} there, even if checks fail")
    add("--only", action="append", metavar="TEXT", help="run the checks whose names contain TEXT; it may be repeated")
    add("--list", action="store_true", help="print the checks' names, and run none")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), metavar="N", help="checks at once (%(default)s)")
    add("--limit", type=float, default=300, metavar="SECONDS", help="timeout for each check (%(default)s)")
    add("--layers", type=int, default=32, metavar="N", help="layers in the timed models; lower it under 48 GB")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the checks themselves, at tiny sizes")
    return parser


if __name__ == "__main__":
    sys.exit(main())
