"""What an operator sees of saved state across restarts. These tests use only the command line and the client."""

import os
import shutil
import subprocess

import pytest
import torch

import shoal
from tests.support.models.adapters import make_peft_model
from tests.support.services.server import SHOAL, serving

pytestmark = pytest.mark.long

PASSWORD = "hunter2-secret"


def answer(server):
    ask = {"model": "team/base", "prompt": [5, 6], "max_tokens": 4, "seed": 1, "logprobs": 1}
    return server.call("/v1/completions", ask).json["choices"][0]["logprobs"]["token_logprobs"]


class Site:
    """A hub cache with one model, and a state folder."""

    def __init__(self, folder, checkpoint):
        self.state = folder / "state"
        self.environment = os.environ | {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
        self.flags = ["team/base", "--state-dir", str(self.state)]
        self.trained = None
        self._checkpoint = checkpoint
        self._repository = folder / "hub/models--team--base"

    def point_main_at(self, commit):
        shutil.copytree(self._checkpoint, self._repository / "snapshots" / commit)
        (self._repository / "refs").mkdir(exist_ok=True)
        (self._repository / "refs/main").write_text(commit)


@pytest.fixture(scope="module")
def site(seeded, tmp_path_factory):
    """A fleet has run there, and was given weights and an adapter."""
    checkpoint, base = seeded("llama")
    site = Site(tmp_path_factory.mktemp("site"), checkpoint)
    site.point_main_at("1" * 40)
    with serving(*site.flags, "--kv-store", f"redis://:{PASSWORD}@127.0.0.1:1", env=site.environment) as server:
        untrained = answer(server)
        trainer = shoal.Client(f"127.0.0.1:{server.port}")
        trainer.update_weights({"model.norm.weight": torch.full_like(base.model.norm.weight, 2)})
        trainer.update_adapter("x", make_peft_model(base))
        site.trained = answer(server)
    assert site.trained != untrained
    return site


def test_a_stores_password_is_not_saved(site):
    files = [path for path in site.state.rglob("*") if path.is_file()]
    assert files and not [path for path in files if PASSWORD.encode() in path.read_bytes()]


@pytest.mark.parametrize("pattern", ["adapters/*/*.safetensors", "records.sqlite"])
def test_a_damaged_file_stops_start_up_and_is_named(site, pattern):
    path = max(site.state.glob(pattern), default=site.state / pattern)
    whole = path.read_bytes() if path.exists() else b""
    path.write_bytes(b"x" * 5000)
    try:
        command = ["timeout", "90", *SHOAL, "serve", *site.flags, "--port", "0"]
        result = subprocess.run(command, env=site.environment, capture_output=True, text=True, check=False)
    finally:
        path.write_bytes(whole)
    assert result.returncode not in (0, 124)
    assert str(path) in result.stderr.splitlines()[-1]


def test_pushed_weights_serve_after_the_hub_has_moved_on(site):
    site.point_main_at("2" * 40)
    with serving(*site.flags, env=site.environment) as server:
        assert answer(server) == site.trained
