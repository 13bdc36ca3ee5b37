"""glibc keeps what is freed, in a heap for each thread. Left alone, each change of weights or adapters would leave more
memory behind."""

import ctypes
import functools
import threading
import time

_TRIM_SECONDS = 10
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8

_libc = ctypes.CDLL(None)


def give_back_large_blocks() -> None:
    """At once. It is not for a rank, whose steps would then fault their buffers in anew."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 128 << 10)
        mallopt(_M_ARENA_MAX, 1)


@functools.cache
def keep_trimming() -> None:
    """Gives back the free pages now and then, for the rest of this process's life."""

    def trim() -> None:
        while True:
            time.sleep(_TRIM_SECONDS)
            _libc.malloc_trim(0)

    if hasattr(_libc, "malloc_trim"):
        threading.Thread(target=trim, name="trim", daemon=True).start()
