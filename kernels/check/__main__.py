"""Checks the CUDA kernels: on a GPU against their references, with timings; with none, by compiling them."""

import argparse
import functools
import importlib.util
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict

import torch

from shoal.kernels.check.report import DTYPES, KernelCaseResult
from shoal.kernels.check.selection import check_selected, select_cases

_DTYPE_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


def main() -> int:
    """Checks the selected cases and prints the results. Returns 1 if any failed, and otherwise 0."""
    parser = argparse.ArgumentParser(prog="python -m shoal.kernels.check", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print a list of {kernel, status, detail}")
    parser.add_argument("--only", default="", metavar="TEXT", help="check only the cases whose name contains TEXT")
    parser.add_argument("--dtype", choices=_DTYPE_BY_NAME, help="check only this dtype")
    options = parser.parse_args()
    if not select_cases(options.only):
        parser.error(f"no case has {options.only!r} in its name")
    if importlib.util.find_spec("triton") is None:
        parser.error("Triton is not installed; install Shoal with its `cuda` extra")
    os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it when the kernels are imported, which happens later

    run_cases = _run if torch.cuda.is_available() else _compile
    results = []
    dtypes = [_DTYPE_BY_NAME[options.dtype]] if options.dtype else list(DTYPES)
    for group in run_cases(options.only, dtypes):
        results += group
        if not options.json:
            _print_results(group)
    if options.json:
        print(json.dumps([asdict(result) for result in results], indent=1))
    return int(any(result.status == "failed" for result in results))


def _print_results(results: list[KernelCaseResult]) -> None:
    """Prints a line for each result. This command needs only torch and Triton, so it uses no table library."""
    for result in results:
        print(f"{result.status:<9}{result.kernel}: {result.detail}", flush=True)


def _run(only: str, dtypes: list[torch.dtype]) -> Iterator[list[KernelCaseResult]]:
    """Runs the cases on the GPU, and yields the results for each dtype."""
    from shoal.kernels.check.run_on_gpu import check_on_gpu

    for dtype in dtypes:  # one at a time, so that the timings do not disturb each other
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool.submit(check_selected, check_on_gpu, only, dtype).result()


def _compile(only: str, dtypes: list[torch.dtype]) -> Iterator[list[KernelCaseResult]]:
    """Compiles the cases without a GPU, and yields the results for each target."""
    from shoal.kernels.check.compile_only import TARGETS, compile_cases

    compile_dtypes = functools.partial(compile_cases, dtypes=dtypes)
    with ProcessPoolExecutor(len(TARGETS), multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(check_selected, compile_dtypes, only, target) for target in TARGETS]:
            yield job.result()


if __name__ == "__main__":
    sys.exit(main())
