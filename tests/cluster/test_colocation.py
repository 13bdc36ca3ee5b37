"""`shoal.colocate` and the verl backend, in a trainer's own Ray cluster."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from shoal.cluster.embedded import private_environment

ROOT = Path(__file__).parents[2]
PLUGIN = """
import os, pathlib, shoal

def open_pretend(config, model):
    from shoal.kernels.cpu.backend import CpuBackend

    pathlib.Path(os.environ["PRETEND"], str(os.getpid())).write_text(os.environ["CUDA_VISIBLE_DEVICES"])
    return CpuBackend(model.dtype)

DEVICE = shoal.Device(open_pretend, "GPU")
"""


@pytest.mark.long
@pytest.mark.timeout(600)
def test_fleets_run_on_a_trainers_devices_and_leave_nothing_behind(tmp_path):
    (tmp_path / "pretend.py").write_text(PLUGIN)
    (tmp_path / "ranks").mkdir()
    metadata = tmp_path / "pretend-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: pretend\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[shoal.devices]\npretend = pretend:DEVICE\n")
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = os.environ | private_environment(Path(home)) | {"RAY_TMPDIR": home}
        environment |= {"PYTHONPATH": f"{tmp_path}:{ROOT}/examples/verl_backend", "PRETEND": str(tmp_path / "ranks")}
        environment["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"  # so that a GPU's id is not its index
        command = [sys.executable, "-m", "tests.support.training.colocated_trainer", str(tmp_path)]
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
