"""Measures the work of a process's compilers, to tell a worker that is compiling kernels from one that has hung.

FlashInfer compiles a kernel when it is first used, and the step that needs it waits meanwhile.
"""

import contextlib

import psutil

_COMPILER_NAMES = frozenset({"nvcc", "cicc", "cudafe++", "ptxas", "cc1", "cc1plus", "clang", "clang++", "as", "ld"})


def compiler_cpu_seconds() -> float:
    """Returns the processor time that the compilers now running for this process have used."""
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.name() in _COMPILER_NAMES:
                times = child.cpu_times()
                seconds += times.user + times.system
    return seconds
