"""A device plug-in: the CPU, but a test can slow its steps or hang one, by a file in the folder $STICKY."""

import contextlib
import os
import threading
import time
from pathlib import Path

import shoal


def open_sticky(config, model):
    from shoal.kernels.cpu.backend import CpuBackend

    folder = Path(os.environ["STICKY"])

    class Sticky(CpuBackend):
        def sample(self, *arguments):
            with contextlib.suppress(FileNotFoundError):
                time.sleep(float((folder / "slow").read_text() or 0.15))
            with contextlib.suppress(FileNotFoundError):
                (folder / "hang").unlink()
                threading.Event().wait()
            return super().sample(*arguments)

    return Sticky(model.dtype)


DEVICE = shoal.Device(open_sticky)
