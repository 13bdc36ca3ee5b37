"""Checks the CUDA kernels: on a GPU against their references, with timings; with none, by compiling them."""

import argparse
import importlib.util
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict

import torch

from shoal.kernels.check.case import LLAMA_8B, KernelCase
from shoal.kernels.check.cases import all_cases
from shoal.kernels.check.report import DTYPES, KernelCaseResult


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m shoal.kernels.check", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print a list of {kernel, status, detail}")
    parser.add_argument("--only", default="", metavar="TEXT", help="check only the cases whose name has this")
    options = parser.parse_args()
    chosen = [case for case in all_cases(LLAMA_8B) if options.only in case.name]
    if not chosen:
        parser.error(f"no case has {options.only!r} in its name")
    if importlib.util.find_spec("triton") is None:
        parser.error("Triton is not installed; install Shoal with its `cuda` extra")
    os.environ.pop("TRITON_INTERPRET", None)  # read as the kernels are imported, which is below

    lines = []
    for line in _run(chosen) if torch.cuda.is_available() else _compile(chosen):
        lines.append(line)
        if not options.json:
            print(f"{line.status:<9}{line.kernel:<78}{line.detail}", flush=True)
    if options.json:
        print(json.dumps([asdict(line) for line in lines], indent=1))
    return int(any(line.status == "failed" for line in lines))


def _run(chosen: list[KernelCase]) -> Iterator[KernelCaseResult]:
    from shoal.kernels.check.run_on_gpu import check_on_gpu

    for dtype in DTYPES:  # one at a time, so that the timings do not disturb each other
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield from pool.submit(check_on_gpu, chosen, dtype).result()


def _compile(chosen: list[KernelCase]) -> Iterator[KernelCaseResult]:
    from shoal.kernels.check.compile_only import TARGETS, compile_cases

    with ProcessPoolExecutor(len(TARGETS), multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(compile_cases, chosen, target) for target in TARGETS]:
            yield from job.result()


if __name__ == "__main__":
    sys.exit(main())
