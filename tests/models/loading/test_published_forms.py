"""Checkpoints load in every form that transformers accepts: under other names, in any shards, and as torch's files."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import shoal
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import RefusedError, StartupError
from shoal.models import config as config_module
from shoal.models.config import read_model_config
from shoal.models.loading.hub import download_model
from tests.support.harness.engines import new_engine
from tests.support.harness.local_fleet import async_test
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness, sample_output
from tests.support.models.adapters import make_peft_model, store_adapter
from tests.support.models.checkpoints import PROSE
from tests.support.models.real import REAL_BERT
from tests.support.services.hub import REPOSITORY, running_hub

VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 96), "v_head.summary.bias": torch.ones(1)}
WRAPPERS = {
    "compiled": lambda name: f"_orig_mod.{name}",
    "compiled under DDP": lambda name: f"module._orig_mod.{name}",
    "by layer": lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp."),
    "value head": lambda name: f"pretrained_model.{name}",
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path_factory.getbasetemp() / "assets"))


@pytest.fixture
def untied(seeded, tmp_path):
    """Gives a copy of a checkpoint with a head of its own."""
    return shutil.copytree(seeded("llama", tie_word_embeddings=False)[0], tmp_path / "model")


def behaviour(model):
    """Returns a model's answer, and the hash that its KV is cached under."""
    engine = new_engine(model, **SMALL_SETTINGS)
    return sample_output(engine), engine.runner.model_hash


def rewrite(path, rename=str, extra=None):
    save_file({rename(name): tensor.clone() for name, tensor in load_file(path).items()} | (extra or {}), path)


def reshard(folder, names, index_name="model.safetensors.index.json", save=save_file):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    weight_map = {tensor: names[number % len(names)] for number, tensor in enumerate(tensors)}
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        save({tensor: tensors[tensor] for tensor in tensors if weight_map[tensor] == name}, folder / name)
    if index_name:
        (folder / index_name).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_wrappers_of_training_change_neither_the_answer_nor_the_kv_keys(untied, wrapper):
    expected = behaviour(untied)
    rewrite(untied / "model.safetensors", WRAPPERS[wrapper], VALUE_HEAD)
    assert behaviour(untied) == expected


def test_a_module_beside_the_model_is_passed_over_and_one_within_it_is_refused(untied, caplog):
    expected = behaviour(untied)
    rewrite(untied / "model.safetensors", extra={"score.weight": torch.ones(1, 96)})
    assert behaviour(untied) == expected
    assert "such as score.weight" in caplog.text
    rewrite(untied / "model.safetensors", extra={"lm_head.bias": torch.ones(96)})
    with pytest.raises(StartupError, match=r"the model lacks, such as lm_head\.bias"):
        behaviour(untied)


def test_a_tensor_under_two_names_is_refused(untied):
    rewrite(untied / "model.safetensors", extra={"_orig_mod.model.norm.weight": torch.ones(96)})
    with pytest.raises(StartupError, match=r"two names for model\.norm\.weight"):
        behaviour(untied)


@async_test
async def test_a_tied_table_may_have_the_name_of_the_head(seeded, tmp_path):
    folder = shutil.copytree(seeded("llama", tie_word_embeddings=True)[0], tmp_path / "model")
    expected = behaviour(folder)
    rewrite(folder / "model.safetensors", lambda name: name.replace("model.embed_tokens", "lm_head"))
    assert behaviour(folder) == expected
    async with WeightUpdateHarness(folder, tmp_path) as fleet:
        await fleet.push({"model.norm.weight": torch.ones(96)})
        assert fleet.answer() != expected[0]


@pytest.fixture
def family_renames(monkeypatch):
    """Gives Llama a second spelling, as DeepSeek V4 has one."""
    read_spec = config_module.read_spec
    renames = ((r"^layers\.", "model.layers."), (r"\.attn\.wq\.", ".self_attn.q_proj."))

    def with_renames(config):
        spec = read_spec(config)
        return replace(spec, names=replace(spec.names, renames=renames))

    monkeypatch.setattr(config_module, "read_spec", with_renames)
    return lambda name: name.replace("model.layers.", "layers.").replace(".self_attn.q_proj.", ".attn.wq.")


@async_test
async def test_one_normalizer_serves_checkpoints_adapters_and_pushes(seeded, untied, tmp_path, family_renames):
    def respell(name):
        return "_orig_mod." + family_renames(name)

    make_peft_model(seeded("llama", tie_word_embeddings=False)[1], tmp_path / "lora")
    adapter_id, _ = store_adapter(tmp_path / "lora", untied)
    rewrite(tmp_path / "lora/adapter_model.safetensors", lambda name: respell(name.removeprefix("base_model.model.")))
    assert store_adapter(tmp_path / "lora", untied)[0] == adapter_id

    name = "model.layers.0.self_attn.q_proj.weight"
    changed = {name: -load_file(untied / "model.safetensors")[name]}
    trained = shutil.copytree(untied, tmp_path / "trained")
    rewrite(trained / "model.safetensors", extra=changed)
    expected = behaviour(untied)
    rewrite(untied / "model.safetensors", respell)
    assert behaviour(untied) == expected
    async with WeightUpdateHarness(untied, tmp_path) as fleet:
        bucket = safetensors.torch.save({respell(name): changed[name]} | VALUE_HEAD)
        await fleet.apply_state(manifest=await fleet.stage(bucket))
        assert fleet.answer() == behaviour(trained)[0] != expected[0]


def test_the_real_bert_embeds_as_under_transformers():
    folder = download_model(REAL_BERT)
    assert b"LayerNorm.gamma" in (folder / "model.safetensors").open("rb").read(1 << 16)
    sentences = PROSE.split(". ")[:3]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    oracle = transformers.AutoModel.from_pretrained(folder)
    with torch.no_grad():
        means = [oracle(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in sentences]
    expected = torch.nn.functional.normalize(torch.stack(means))
    np.testing.assert_allclose(shoal.LLM(REAL_BERT, dtype="float32").embed(sentences), expected, atol=1e-5)


def test_the_shards_that_the_index_names_are_downloaded_and_no_others(untied, tmp_path, monkeypatch):
    expected = behaviour(untied)
    shutil.copy(untied / "model.safetensors", untied / "model-copy.safetensors")
    shards = ["layers-0.safetensors", "mtp.safetensors", "more/[1].safetensors"]
    reshard(untied, shards)
    with running_hub(untied, tmp_path / "home", monkeypatch) as hub:
        assert behaviour(REPOSITORY) == expected
        assert behaviour(download_model(REPOSITORY)) == expected
    assert {name for name in hub.bytes_sent if name.endswith(".safetensors")} == set(shards)


@async_test
async def test_torchs_shards_load_by_hub_name_and_take_updates(untied, tmp_path, monkeypatch):
    def save(tensors, path):
        tensors = {f"module.{name}": tensor.t().contiguous().t() for name, tensor in tensors.items()}
        torch.save(tensors, path, _use_new_zipfile_serialization="1" in path.name)

    expected = behaviour(untied)
    reshard(untied, ["pytorch_model-1.bin", "pytorch_model-2.bin"], "pytorch_model.bin.index.json", save)
    with running_hub(untied, tmp_path / "home", monkeypatch):
        async with WeightUpdateHarness(REPOSITORY, tmp_path) as fleet:
            assert (fleet.answer(), fleet.engine.runner.model_hash) == expected
            await fleet.push({"model.norm.weight": torch.ones(96)})
            assert fleet.answer() != expected[0]
            update = fleet.weight_store.open_staging(fleet.config, fleet.model_config)
            with pytest.raises(RefusedError, match="safetensors only"):
                await fleet.weight_store.add_folder(update, fleet.model_config, str(untied), [str(untied)], print)


class _MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_torchs_file_is_read_again_when_it_changes_and_none_of_its_code_runs(untied, tmp_path):
    expected = behaviour(untied)
    reshard(untied, ["pytorch_model.bin"], None, torch.save)
    assert behaviour(untied) == expected
    torch.save({"model.norm.weight": _MakesAFolder(tmp_path / "ran")}, untied / "pytorch_model.bin")
    with pytest.raises(StartupError, match=r"pytorch_model\.bin is torn, or holds more than tensors"):
        behaviour(untied)
    assert not (tmp_path / "ran").exists()


def test_a_gguf_is_refused_with_the_way_to_get_safetensors(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    with running_hub(folder, tmp_path / "home", monkeypatch) as hub:
        for model in (folder, folder / "model-Q4_K_M.gguf", REPOSITORY, "some/model-GGUF:Q4_K_M"):
            with pytest.raises(StartupError, match=r"GGUF is not supported.*base_model.*save_pretrained"):
                read_model_config(EngineConfig(model=str(model)))
    assert not hub.bytes_sent
