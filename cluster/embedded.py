"""A private Ray cluster on this machine, which contacts nothing outside it and leaves nothing behind."""

import contextlib
import ctypes
import logging
import os
import secrets
import shutil
import site
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_MAX_PARENT_LENGTH = 13  # characters in the path of the folder's parent, since Ray's socket paths must fit in 107 bytes
_RAY_SUBFOLDER = "ray"  # Ray opens its temporary folder to all users, so that folder lies within a private one
_SESSION = "session_latest"
_GOOGLE_CREDENTIALS = "GOOGLE_APPLICATION_CREDENTIALS"
# A default ACL, in Linux's form: its version, and then all rights for the owner and none for the group or others.
_OWNER_ONLY = struct.pack("<I" + 3 * "HHi", 2, 0x01, 0o7, -1, 0x04, 0, -1, 0x20, 0, -1)


def private_environment(home: Path) -> dict[str, str]:
    """Returns the environment variables that keep Ray private. Ray reads them on import and at start."""
    from huggingface_hub import constants as hub  # here, so that the supervisor stays small

    # Without this file, the head asks the cloud providers' metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    google_login = Path.home() / ".config/gcloud/application_default_credentials.json"
    google_credentials = os.environ.get(_GOOGLE_CREDENTIALS) or (str(google_login) if google_login.exists() else None)
    return {
        "HOME": str(home),
        # These would otherwise move with HOME.
        "HF_HOME": hub.HF_HOME,
        "HF_HUB_CACHE": hub.HF_HUB_CACHE,
        "HF_TOKEN_PATH": hub.HF_TOKEN_PATH,
        **({_GOOGLE_CREDENTIALS: google_credentials} if google_credentials else {}),
        "PYTHONUSERBASE": site.getuserbase(),
        **{name: os.environ.get(name, str(Path.home())) for name in ("TRITON_HOME", "FLASHINFER_WORKSPACE_BASE")},
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every address on loopback
        "RAY_AUTH_MODE": "token",  # Serve opens a port on all interfaces in each replica regardless
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # as newer releases of Ray have it; older ones warn otherwise
        "RAY_worker_niceness": "0",  # by default any other process would have priority over the kernels
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",  # its idle polling takes time from the kernels
    }


@contextlib.contextmanager
def cluster_folder() -> Iterator[Path]:
    """Yields the folder for a cluster that a child of this process starts, and afterwards ends all its processes.

    The folder is removed, but after an error Ray's logs stay.
    """
    parent = tempfile.gettempdir()
    folder = Path(tempfile.mkdtemp(prefix="shoal-", dir=parent if len(parent) <= _MAX_PARENT_LENGTH else "/tmp"))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Ray's orphans become our children
        # This acts as a umask within the folder alone. A real one would also close shared caches to other users.
        with contextlib.suppress(OSError):  # without ACLs, the folder's own mode still keeps everyone out
            os.setxattr(folder, "system.posix_acl_default", _OWNER_ONLY)
    keeps_logs = False
    try:
        yield folder
    except Exception:
        keeps_logs = ray_logs_folder(folder).exists()
        raise
    finally:
        _end_descendants()
        # The fleet's own folder has weights and stored conversations.
        shutil.rmtree(ray_logs_folder(folder).with_name("shoal") if keeps_logs else folder, ignore_errors=True)


def ray_logs_folder(folder: Path) -> Path:
    return folder / _SESSION / "logs"


def start_ray(folder: Path) -> None:
    """Starts the cluster in a folder from `cluster_folder`, and connects this process to it."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its environment could be made private")
    os.environ.update(private_environment(folder))
    (folder / _SESSION).symlink_to(Path(_RAY_SUBFOLDER, _SESSION))
    import ray

    from shoal.actors import ray_internals

    ray.init(
        address="local",
        num_cpus=0,  # nothing here asks for one, and Ray would start an idle worker for each
        resources={"TPU": 0},  # detecting TPUs asks a metadata address too
        include_dashboard=False,
        object_store_memory=100 << 20,
        log_to_driver=False,
        logging_level=logging.ERROR,
        **ray_internals.temp_dir_option(folder / _RAY_SUBFOLDER),
    )


def _end_descendants() -> None:
    for _ in range(10):  # a dying process may just have started another
        descendants = psutil.Process().children(recursive=True)
        if not descendants:
            return
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
