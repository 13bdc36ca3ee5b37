"""A start that fails ends with one line, which has the cause and the model or file."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from shoal.configs.errors import DiskFullError
from shoal.ops.cli import main
from tests.support.marks import long
from tests.support.services.server import SHOAL


def error_of(capfd, *arguments):
    assert main.main(["serve", *map(str, arguments)]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    return line


def failed_start(*arguments):
    done = subprocess.run([*SHOAL, "serve", *map(str, arguments)], capture_output=True, text=True, timeout=150)
    *progress, last = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 1 and last.startswith("shoal: error: ")
    assert all(line.startswith("shoal: ") and "error" not in line for line in progress), progress
    return last


@pytest.mark.parametrize(
    ("code", "ranks", "cause"),
    [
        ("import os; os._exit(3)", 1, "died while importing"),
        long("import sys; sys.exit('no licence')", 1, "no licence"),
        long("import ctypes; ctypes.string_at(0)", 1, "died while importing"),
        long("import os; os.kill(os.getpid(), 9)", 2, "died while importing"),
    ],
    ids=["os._exit", "sys.exit", "segfault", "killed"],
)
def test_a_logits_processor_that_ends_its_replica_on_import(tiny_folder, tmp_path, code, ranks, cause):
    (file := tmp_path / "edit.py").write_text(code)
    flags = [
        "--served-model-name",
        "tiny",
        "--logits-processors",
        f"edit={file}:Edit",
        "--pipeline-parallel-size",
        ranks,
    ]
    line = failed_start(tiny_folder, "--port", 0, *flags)
    assert line.startswith("shoal: error: tiny: ") and cause in line and str(file) in line
    logs = Path(re.search("logs are kept in (.*)", line)[1])
    assert list(logs.glob("worker-*"))
    shutil.rmtree(logs.parents[1])


def test_a_context_that_is_too_long_for_one_of_two_models(tiny_folder, tiny_copy, tmp_path):
    config = json.loads((tiny_copy / "config.json").read_text())
    (tiny_copy / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    models = [{"model": str(tiny_folder)}, {"model": str(tiny_copy), "served-model-name": "short"}]
    (tmp_path / "fleet.yaml").write_text(json.dumps({"max-model-len": 128, "port": 0, "models": models}))
    assert "error: short: --max-model-len 128 is beyond" in failed_start("--config", tmp_path / "fleet.yaml")


def test_a_wrong_setting_of_one_of_two_models(tmp_path, capfd):
    (tmp_path / "fleet.yaml").write_text("max-replicas: 2\nmodels: [a, {model: b, min-replicas: 3}]")
    assert "error: b: min-replicas (3) is above" in error_of(capfd, "--config", tmp_path / "fleet.yaml")


@pytest.mark.parametrize(
    ("tenants", "cause"),
    [('[{"name": "a", "key": "k"},]', "comma"), ('[{"name": "a",\n"key": k}]', "line 2, column 8")],
)
def test_tenants_that_are_not_json(tenants, cause, capfd):
    line = error_of(capfd, "model", "--tenants", tenants)
    assert "tenants" in line and "column" in line and cause in line


def test_any_error_of_shoals_is_one_line(monkeypatch, capfd):
    def fail(flags):
        raise DiskFullError("the disk is full")

    monkeypatch.setattr(main, "settings_from_flags", fail)
    assert error_of(capfd, "model") == "shoal: error: the disk is full"
