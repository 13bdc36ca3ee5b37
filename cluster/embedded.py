"""A private Ray cluster on this machine, which contacts nothing outside it and leaves nothing behind."""

import contextlib
import ctypes
import logging
import os
import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
from huggingface_hub import constants as hub

from shoal.configs.errors import StartupError

_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_FOLDER = 32  # Ray's socket paths must fit in 107 bytes


def private_environment(home: Path) -> dict[str, str]:
    """Ray reads these as it is imported and as its processes start."""
    # Without this file, the head asks the cloud providers' metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        # These would otherwise move with HOME.
        "HF_HOME": hub.HF_HOME,
        "HF_HUB_CACHE": hub.HF_HUB_CACHE,
        "HF_TOKEN_PATH": hub.HF_TOKEN_PATH,
        "PYTHONUSERBASE": site.getuserbase(),
        **{name: os.environ.get(name, str(Path.home())) for name in ("TRITON_HOME", "FLASHINFER_WORKSPACE_BASE")},
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every address on loopback
        "RAY_AUTH_MODE": "token",  # Serve opens a port on all interfaces in each replica regardless
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",  # by default any other process would push the kernels aside
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",  # its idle polling takes time from the kernels
    }


@contextlib.contextmanager
def embedded_cluster() -> Iterator[Path]:
    """Gives the folder of the cluster's logs, which is kept only after an unforeseen error."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its environment could be made private")
    parent = tempfile.gettempdir()
    folder = Path(tempfile.mkdtemp(prefix="shoal-", dir=parent if len(parent) + 15 <= _LONGEST_FOLDER else "/tmp"))
    os.environ.update(private_environment(folder))
    if sys.platform == "linux":  # Ray's orphans become our children, so that they can be found
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    import ray

    keep_logs = False
    try:
        ray.init(
            address="local",
            num_cpus=0,  # nothing here asks for one, and Ray would start an idle worker for each
            resources={"TPU": 0},  # detecting TPUs asks a metadata address too
            include_dashboard=False,
            object_store_memory=100 << 20,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(folder),
        )
        yield folder / "session_latest" / "logs"
    except Exception as error:
        keep_logs = not isinstance(error, StartupError)
        raise
    finally:
        ray.shutdown()
        _end_descendants()
        if not keep_logs:
            shutil.rmtree(folder, ignore_errors=True)


def _end_descendants() -> None:
    for _ in range(10):  # a dying process may just have started another
        if not (left := psutil.Process().children(recursive=True)):
            return
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(left, timeout=1)
