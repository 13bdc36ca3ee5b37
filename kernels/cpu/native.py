"""Bindings to the compiled kernels, with one library for each instruction set. Calls through ctypes release the GIL."""

import ctypes
import functools
import importlib.util
import os
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int64, c_void_p

from shoal.configs.errors import StartupError

ISA_NAMES = ("avx512_bf16", "avx512", "avx2", "portable")  # fastest first


class NativeArgument(ctypes.Structure):
    """Mirrors `Argument` in csrc/op.h."""

    _fields_ = (
        ("data", c_void_p),
        ("live", c_void_p),
        ("rows", c_int64),
        ("cols", c_int64),
        ("stride", c_int64),
        ("number", c_double),
    )


_SIGNATURES = {
    "cpu_runs": (c_bool, [c_char_p]),
    "multiplies_bf16": (c_bool, []),
    "pool_new": (c_void_p, []),
    "pool_free": (None, [c_void_p]),
    "pool_add_thread": (None, [c_void_p]),
    "pool_progress": (c_int64, [c_void_p]),
    "pool_run": (c_bool, [c_void_p, c_void_p]),
    "program_new": (c_void_p, []),
    "program_free": (None, [c_void_p]),
    "program_add": (c_bool, [c_void_p, c_char_p, c_bool, POINTER(NativeArgument)]),
}


@functools.cache
def load_library(isa: str) -> ctypes.CDLL:
    """Loads the kernels that were compiled for one of `ISA_NAMES`."""
    spec = importlib.util.find_spec(f"shoal.kernels.cpu._{isa}")
    if spec is None:
        raise StartupError("the CPU kernels are not built; install Shoal with pip, or run `make setup`")
    library = ctypes.CDLL(spec.origin)
    for name, (result_type, argument_types) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype = result_type
        function.argtypes = argument_types
    return library


def supported_isas() -> list[str]:
    """Returns the instruction sets that this CPU can run, fastest first."""
    return [isa for isa in ISA_NAMES if load_library("portable").cpu_runs(isa.encode())]


class NativeProgram:
    """A list of native operations on fixed addresses, which a thread pool can run any number of times."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.handle = library.program_new()
        weakref.finalize(self, library.program_free, self.handle).atexit = False

    def add(self, name: str, bfloat16: bool, arguments: Sequence[NativeArgument]) -> None:
        """Appends the operation `name` of csrc/library.cpp. `bfloat16` says whether the weights have that dtype."""
        packed = (NativeArgument * len(arguments))(*arguments)
        if not self._library.program_add(self.handle, name.encode(), bfloat16, packed):
            raise RuntimeError(f"the CPU kernels have no operation {name!r}; rebuild them with `make setup`")


class NativeThreadPool:
    """The threads that run programs. The thread that calls `run` is the first of them.

    There is one thread for each entry of `affinities`: the set of CPUs that it may use, or None for any.
    """

    def __init__(self, library: ctypes.CDLL, affinities: Sequence[frozenset[int] | None]) -> None:
        self.affinities = affinities
        self._library = library
        self._handle = library.pool_new()
        # Not at exit: a daemon thread may still be inside `run`.
        weakref.finalize(self, library.pool_free, self._handle).atexit = False
        for cpus in affinities[1:]:
            _set_thread_affinity(cpus)  # a new thread inherits its creator's affinity
            library.pool_add_thread(self._handle)
        _set_thread_affinity(affinities[0])

    def run(self, program: NativeProgram) -> None:
        """Runs a program to its end. Raises `TimeoutError` if a collective in it waited too long for another rank."""
        if not self._library.pool_run(self._handle, program.handle):
            raise TimeoutError("another rank never came to a collective")

    def progress(self) -> int:
        """Returns a count of finished tasks. Any thread may call it."""
        return int(self._library.pool_progress(self._handle))


def _set_thread_affinity(cpus: frozenset[int] | None) -> None:
    if cpus:
        os.sched_setaffinity(0, cpus)
