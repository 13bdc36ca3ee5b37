"""Shoal on the oldest versions that it allows. Only `make test-floors` runs these."""

import importlib.metadata
import json
import sysconfig

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

import shoal
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.models.config import read_model_config
from shoal.models.tokenizer import read_tokenizer
from tests.support.models.checkpoints import edit_json, tiny_checkpoint
from tests.support.models.real import chat_model
from tests.support.services.server import serving


def test_each_dependency_is_at_its_floor():
    required = [need for need in map(Requirement, importlib.metadata.requires("shoal")) if not need.marker]
    floors = {need.name: Version(end.version) for need in required for end in need.specifier if end.operator == ">="}
    packages = [sysconfig.get_path("purelib")]  # Ray puts a psutil of its own on the path
    installed = {need.name: next(importlib.metadata.distributions(name=need.name, path=packages)) for need in required}
    assert {name: Version(found.version) for name, found in installed.items()} == floors


def test_two_ranks_chat_follow_a_schema_and_take_an_update():
    small = ["--max-num-seqs", 2, "--max-model-len", 256, "--kv-cache-memory-bytes", "48MiB"]
    with serving(chat_model(), "--tensor-parallel-size", 2, *small) as server:

        def answer(**options):
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            body = {"messages": messages, "temperature": 0, "max_tokens": 12} | options
            return server.call("/v1/chat/completions", body).json["choices"][0]["message"]["content"]

        assert "Paris" in answer()
        schema = {"name": "city", "schema": {"enum": ["Lyon", "Nice"]}}
        assert json.loads(answer(response_format={"type": "json_schema", "json_schema": schema})) in ("Lyon", "Nice")
        assert b"shoal" in server.call("/metrics").data

        hidden_size = read_model_config(EngineConfig(model=chat_model())).spec.hidden_size
        with shoal.Client(f"http://127.0.0.1:{server.port}") as client:
            client.update_weights({"model.norm.weight": -torch.ones(hidden_size)}, "negated")
        assert "Paris" not in answer()


def test_a_model_that_transformers_would_run_asks_for_a_newer_one(tmp_path):
    tiny_checkpoint(tmp_path)
    edit_json(tmp_path / "config.json", model_type="gpt2")
    with pytest.raises(StartupError, match=r"'gpt2'.* needs transformers 5\.6 or later, and 4\.57"):
        read_model_config(EngineConfig(model=str(tmp_path)))


def test_a_vision_tower_asks_for_a_newer_transformers(tiny_copy):
    text_config = json.loads((tiny_copy / "config.json").read_text())
    config = {"model_type": "idefics3", "text_config": text_config, "vision_config": {}}
    (tiny_copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"vision tower .* needs transformers 5\.6 or later"):
        read_model_config(EngineConfig(model=str(tiny_copy)))


def test_a_tokenizer_setting_that_transformers_would_ignore_is_refused(tiny_copy):
    edit_json(tiny_copy / "tokenizer_config.json", sanitize_control_tokens=True)
    with pytest.raises(StartupError, match="sanitize_control_tokens, which needs a newer transformers"):
        read_tokenizer(tiny_copy)
