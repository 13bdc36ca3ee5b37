import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shoal
from tests.support.harness.engines import new_engine
from tests.support.harness.weight_updates import SMALL_SETTINGS, sample_output
from tests.support.models.real import chat_model
from tests.support.services.server import serving, wait_for


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(Path(__file__).parents[2] / "examples/device_plugin", folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)
    return folder / "site"


@pytest.mark.long
def test_an_installed_plugin_serves_a_request(installed):
    with serving(chat_model(), "--device", "abacus", env=os.environ | {"PYTHONPATH": str(installed)}) as server:
        reply = server.client().completions.create(
            model=chat_model(), prompt="Monday, Tuesday,", temperature=0, max_tokens=1
        )
        assert reply.choices[0].text == " Wednesday"
        assert server.replicas()[0]["numerics"].startswith("Abacus/")
        assert server.replicas()[0]["deterministic"] is False
        assert "no batch-invariant kernels" in server.replicas()[0]["why_not_deterministic"]
        wait_for(lambda: "is not deterministic: this device has no batch-invariant" in server.log.read_text())


def test_it_is_listed_and_cannot_promise_what_it_lacks(tiny_folder, installed, monkeypatch, caplog):
    monkeypatch.syspath_prepend(installed)
    shoal.LLM(tiny_folder, kv_cache_memory_bytes=8 << 20)
    assert not caplog.messages
    shoal.LLM(tiny_folder, device="abacus", kv_cache_memory_bytes=8 << 20)
    assert "is not deterministic: this device has no batch-invariant kernels" in caplog.text
    with pytest.raises(shoal.StartupError, match="choose from: cpu, cuda, abacus"):
        shoal.LLM(tiny_folder, device="abakus")
    with pytest.raises(shoal.StartupError, match="needs batch-invariant kernels"):
        shoal.LLM(tiny_folder, device="abacus", deterministic=True)


def test_one_with_experts_of_its_own_is_refused_a_model_whose_experts_have_biases(seeded, installed, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    folder, small = seeded("gpt_oss")[0], {"device": "abacus", "kv_cache_memory_bytes": 8 << 20}
    assert shoal.LLM(folder, **small).generate("a", max_tokens=1)[0].token_ids
    monkeypatch.setattr("shoal_abacus.Abacus.experts", lambda *_: None)
    with pytest.raises(shoal.StartupError, match="has experts with biases, which device 'abacus' lacks"):
        shoal.LLM(folder, **small)


class Doubled(shoal.ReferenceBackend):
    """Its products take only its own activations."""

    def rms_norm(self, *arguments):
        return super().rms_norm(*arguments).double()

    def attention(self, *arguments):
        return super().attention(*arguments).double()

    def gated_linear(self, *arguments):
        return super().gated_linear(*arguments).double()

    def linear(self, x, matrix):
        assert x.dtype == torch.float64
        return super().linear(x, matrix)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v3"])
def test_inherited_operations_give_a_plugin_its_own_kind_of_activation(seeded, family):
    backends = (Doubled(torch.float32), shoal.ReferenceBackend(torch.float32))
    ours, plain = (sample_output(new_engine(seeded(family)[0], ops, **SMALL_SETTINGS)) for ops in backends)
    assert [logprob for _, logprob in ours] == pytest.approx([logprob for _, logprob in plain], abs=1e-4)
