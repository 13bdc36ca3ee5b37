"""Makes a long-lived process return the memory that it has freed to the operating system.

glibc keeps freed memory in one arena for each thread, and trims only the top of the first arena. Left like that, each
weight update or adapter load would leave the process larger than before.
"""

import ctypes
import functools
import threading
import time

# A Ray runtime_env that limits a process to one arena. Calling `mallopt` is too late once threads have started.
SINGLE_ARENA_RUNTIME_ENV = {"env_vars": {"MALLOC_ARENA_MAX": "1"}}

_TRIM_INTERVAL_SECONDS = 10


@functools.cache
def start_malloc_trim_thread() -> None:
    """Starts a thread that releases free pages periodically, for the rest of this process's life.

    Pages are not released as soon as they are freed, because each step would then fault its buffers in again.
    """
    libc = ctypes.CDLL(None)

    def trim_forever() -> None:
        while True:
            time.sleep(_TRIM_INTERVAL_SECONDS)
            libc.malloc_trim(0)

    if hasattr(libc, "malloc_trim"):
        threading.Thread(target=trim_forever, name="trim", daemon=True).start()
