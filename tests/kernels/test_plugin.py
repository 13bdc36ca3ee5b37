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

SMALL_ABACUS = {"device": "abacus", "kv_cache_memory_bytes": 8 << 20}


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


def test_a_plugin_is_listed_and_cannot_promise_what_it_lacks(tiny_folder, installed, monkeypatch, caplog):
    monkeypatch.syspath_prepend(installed)
    shoal.LLM(tiny_folder, kv_cache_memory_bytes=8 << 20)
    assert not caplog.messages
    shoal.LLM(tiny_folder, device="abacus", kv_cache_memory_bytes=8 << 20)
    assert "is not deterministic: this device has no batch-invariant kernels" in caplog.text
    with pytest.raises(shoal.StartupError, match="choose from: cpu, cuda, abacus"):
        shoal.LLM(tiny_folder, device="abakus")
    with pytest.raises(shoal.StartupError, match="needs batch-invariant kernels"):
        shoal.LLM(tiny_folder, device="abacus", deterministic=True)


def test_a_plugin_is_refused_a_model_that_needs_a_feature_it_does_not_list(seeded, installed, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    folder = seeded("gpt_oss")[0]
    assert shoal.LLM(folder, **SMALL_ABACUS).generate("a", max_tokens=1)[0].token_ids
    monkeypatch.setattr("shoal_abacus.Abacus.extras", frozenset({"attention sinks"}))
    with pytest.raises(shoal.StartupError, match=r"has experts with biases, which device 'abacus' lacks.*`extras`"):
        shoal.LLM(folder, **SMALL_ABACUS)


def test_a_plugin_that_declares_nothing_serves_only_plain_models(seeded, installed, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    windowed = seeded("gemma3_text")[0]
    prompt = list(range(100))
    expected = shoal.LLM(windowed, **SMALL_ABACUS).generate(prompt, max_tokens=3, temperature=0)[0].token_ids
    monkeypatch.delattr("shoal_abacus.Abacus.extras")
    assert shoal.LLM(windowed, **SMALL_ABACUS).generate(prompt, max_tokens=3, temperature=0)[0].token_ids == expected
    with pytest.raises(shoal.StartupError, match="has attention sinks and experts with biases, which device"):
        shoal.LLM(seeded("gpt_oss")[0], **SMALL_ABACUS)


@pytest.mark.parametrize(
    ("declared", "encodes", "sheds"),
    [
        ({}, False, False),
        ({"extras": frozenset({"encoders"})}, True, False),
        ({"extras": frozenset({"a sliding-window cache"})}, False, True),
        ({"extras": shoal.ReferenceBackend.ALL_EXTRAS}, True, True),
        ({"encodes": True, "sheds": True}, True, True),
    ],
)
def test_encoders_and_the_window_cache_must_be_declared(declared, encodes, sheds):
    backend = type("Plugin", (shoal.ReferenceBackend,), declared)(torch.float32)
    assert (backend.encodes, backend.sheds) == (encodes, sheds)


def test_the_shapes_and_formats_import_without_torch():
    modules = ", ".join(f"shoal.kernels.interface.{name}" for name in ("shapes", "quantization", "page_selector"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)


class Doubled(shoal.ReferenceBackend):
    """A backend whose activations are float64, and whose `linear` accepts no other dtype."""

    extras = shoal.ReferenceBackend.ALL_EXTRAS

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
    doubled, plain = (sample_output(new_engine(seeded(family)[0], backend, **SMALL_SETTINGS)) for backend in backends)
    assert [logprob for _, logprob in doubled] == pytest.approx([logprob for _, logprob in plain], abs=1e-4)
