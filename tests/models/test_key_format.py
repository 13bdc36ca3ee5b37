"""The keys of stored KV pages stay what the first release made them. `data/kv-keys-1.json` holds its answers."""

import dataclasses
import hashlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from shoal.configs.engine import EngineConfig
from shoal.engine.cache.keys import page_keys
from shoal.engine.request import PromptImage, Request
from shoal.models import key_format
from shoal.models.config import read_model_config
from shoal.models.loading import checkpoint as checkpoint_module
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.loading.headers import read_headers
from shoal.models.loading.loader import hash_model, kv_compat_hash
from shoal.models.long_context.config import read_long_context_config
from shoal.models.quantization.plan import QuantPlan
from shoal.models.quantization.tensors import CheckpointQuant
from shoal.ops.seeded.shapes import FAMILY_SHAPES
from shoal.ops.seeded.vision import VISION_SHAPES

RELEASED = json.loads((Path(__file__).parents[1] / "data/kv-keys-1.json").read_text())


def model_hashes(folder, **settings):
    """Returns both hashes of a model, on a backend and with weights that are the same on every machine."""
    config = EngineConfig(model=str(folder), **settings)
    model_config = read_model_config(config)
    model = SimpleNamespace(
        shard=SimpleNamespace(spec=model_config.spec, layout=SimpleNamespace(numerics_suffix="/tp2")),
        hash_inputs=([[0.5, 1e-07]], read_long_context_config(config, model_config.spec).fingerprint),
        backend=SimpleNamespace(numerics="backend/1", dtype=torch.bfloat16, page_size=32),
        quant_plan=model_config.quant_plan,
    )
    return hash_model(model, b"weights").hex()[:16] + kv_compat_hash(model, b"weights").hex()[:16]


@pytest.mark.parametrize("family", sorted(RELEASED["families"]))
def test_a_familys_hashes(seeded, family):
    overrides = {"intermediate_size": 40} if family == "olmoe" else {}  # too narrow for the expert kernels
    assert model_hashes(seeded(family, **overrides)[0]) == RELEASED["families"][family]


def test_every_family_has_hashes_on_record():
    assert RELEASED["families"].keys() >= {*FAMILY_SHAPES, *VISION_SHAPES}


@pytest.mark.parametrize("settings", RELEASED["settings"])
def test_the_hashes_under_settings_that_change_bits(tiny_folder, settings):
    assert model_hashes(tiny_folder, **json.loads(settings)) == RELEASED["settings"][settings]


def published_formats_hash():
    return QuantPlan(None, {"a": CheckpointQuant("int4", 128, "f00d"), "b": CheckpointQuant("fp8", 64)}).fingerprint


def weights_hash(folder, scale=1):
    tensors = {"w": scale * torch.arange(24.0).view(4, 6), "b": torch.ones(4)}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    checkpoint = Checkpoint(read_headers(folder), True)
    checkpoint.read("w", WeightSlice(4, range(2, 4)), WeightSlice(6, range(6), (1, 0)))
    checkpoint.read("b", WeightSlice(4, range(4)))
    return checkpoint.content_hash(lambda digests: [digests]).hex()


def last_page_key():
    request = Request(
        "id",
        list(range(100)),
        cache_salt="salt",
        adapter="adapter",
        prefilled_by=b"other",
        images=(PromptImage(b"", False, b"digest", (3, 40), 4),),
        sparse_from=70,
        documents=((10, 20), (20, 30)),
        recompute_ratio=0.15,
    )
    return page_keys(b"model", request, 32)[-1].hex()


def test_the_hashes_of_formats_weights_and_pages(tmp_path):
    assert [published_formats_hash(), weights_hash(tmp_path), last_page_key()] == RELEASED["parts"]


def test_a_large_checkpoints_hash_follows_its_content(tmp_path, monkeypatch):
    small = weights_hash(tmp_path)
    monkeypatch.setattr(checkpoint_module, "_FAST_HASH_MIN_PARAMS", 10)
    assert weights_hash(tmp_path) == weights_hash(tmp_path) != small
    assert weights_hash(tmp_path, scale=2) != weights_hash(tmp_path)


def field_names(kind):
    return kind._fields if issubclass(kind, tuple) else [field.name for field in dataclasses.fields(kind)]


@pytest.mark.parametrize("kind", [kind for kind in key_format.describe.registry if kind not in (object, WeightSlice)])
def test_every_field_is_described(kind):
    """A field that is left out would let two models share pages."""
    names = field_names(kind)
    text = key_format.describe(kind(*(hashlib.sha256(name.encode()).hexdigest() for name in names)))
    assert [name for name in names if hashlib.sha256(name.encode()).hexdigest() not in text] == []


def test_a_type_with_no_stored_form_is_refused():
    with pytest.raises(TypeError, match="SimpleNamespace has no stored form"):
        key_format.describe((1, SimpleNamespace()))
