"""glibc keeps what is freed, in a heap for each thread, and trims the top of the first alone. Left so, each change of
weights or adapters would leave more memory behind."""

import ctypes
import functools
import threading
import time

SINGLE_ARENA_RUNTIME_ENV = {
    "env_vars": {"MALLOC_ARENA_MAX": "1"}
}  # Ray's runtime_env. `mallopt` is too late once threads have begun

_TRIM_SECONDS = 10


@functools.cache
def start_malloc_trim_thread() -> None:
    """Gives back the free pages now and then, for the rest of this process's life. Given back at once, a step's
    buffers would be faulted in anew by the next."""
    libc = ctypes.CDLL(None)

    def trim() -> None:
        while True:
            time.sleep(_TRIM_SECONDS)
            libc.malloc_trim(0)

    if hasattr(libc, "malloc_trim"):
        threading.Thread(target=trim, name="trim", daemon=True).start()
