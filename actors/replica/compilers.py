"""Tells a rank that waits for a compiler, as FlashInfer's kernels make it do, from one that has hung."""

import contextlib

import psutil

_COMPILERS = frozenset({"nvcc", "cicc", "cudafe++", "ptxas", "cc1", "cc1plus", "clang", "clang++", "as", "ld"})


def compiler_cpu_seconds() -> float:
    """Returns the processor time that the compilers now running for this process have used."""
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.name() in _COMPILERS:
                times = child.cpu_times()
                seconds += times.user + times.system
    return seconds
