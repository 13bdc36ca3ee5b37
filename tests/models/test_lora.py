"""Adapters in one engine and in groups of ranks, against PEFT."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from shoal.actors.lora.sources import read_lora_source
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.cpu.native import supported_isas
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.config import read_model_config
from shoal.models.lora.file import open_adapter
from shoal.models.lora.peft import PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE, convert_adapter
from tests.support.fakes.fake_accelerator import FakeAccelerator
from tests.support.fakes.fake_cuda_graphs import FakeGraphBackend
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests
from tests.support.harness.rank_processes import RankProcesses
from tests.support.marks import long
from tests.support.models.adapters import (
    ATTENTION_MODULES,
    EMBEDDING_MODULES,
    MLP_MODULES,
    load_adapters,
    make_peft_model,
    store_adapter,
)
from tests.support.models.checkpoints import TINY_VOCAB, edit_json, logprobs_of, oracle_logprobs

SMALL = {"max_num_batched_tokens": 48, "max_num_seqs": 8, "max_model_len": 128, "kv_cache_memory_bytes": 8 << 20}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
PATTERNS = {
    "rank_pattern": {"k_proj": 1, r"layers\.1\..*_proj": 20, "lm_head": 3},
    "alpha_pattern": {"v_proj": 3, "^model.layers.2.self_attn.q_proj": 30},
}
EVERYTHING = {
    "llama": {"target_modules": ATTENTION_MODULES + MLP_MODULES + EMBEDDING_MODULES, **PATTERNS},
    "qwen3_moe": {"target_modules": ATTENTION_MODULES + MLP_MODULES + EMBEDDING_MODULES + ["gate"], "use_rslora": True},
    "mixtral": {"target_modules": ["w1", "w2", "w3", "gate", "v_proj"]},
    "dots1": {"target_modules": "all-linear"},
    "granitemoeshared": {
        "target_modules": ["input_linear", "output_linear", "o_proj", *EMBEDDING_MODULES],
        "target_parameters": [*EXPERTS, "router.weight"],
        "rank_pattern": {"experts.down_proj": 17, "router.weight": 2},
        "alpha_pattern": {"gate_up_proj": 3},
    },
    "phi3": {"target_modules": "all-linear"},
    "glm4": {"target_modules": "all-linear"},
    "gemma2": {"target_modules": ATTENTION_MODULES + MLP_MODULES + EMBEDDING_MODULES},
    "qwen2_moe": {"target_modules": ["shared_expert_gate", "v_proj"], "target_parameters": EXPERTS},
    "deepseek_v3": {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]},
    "gpt_oss": {"target_modules": ATTENTION_MODULES, "target_parameters": [*EXPERTS, "router.weight"]},
    "qwen3_5_text": {"target_modules": "all-linear"},
    "nemotron_h": {"target_modules": ["in_proj", "up_proj", "k_proj", "embeddings", "lm_head"]},
    "llama4_text": {"target_modules": ["q_proj", "shared_expert.up_proj"], "target_parameters": EXPERTS},
    "nemotron_3": {
        "target_modules": ["fc1_latent_proj", "fc2_latent_proj", "shared_experts.up_proj"],
        "target_parameters": ["experts.up_proj", "experts.down_proj"],
    },
    "falcon_h1": {"target_modules": ["in_proj", *ATTENTION_MODULES, *MLP_MODULES]},
}


@pytest.fixture(scope="module")
def trio(seeded, tmp_path_factory):
    """For a family: its folder, two stored adapters, and the oracles for those and for the base."""
    made = {}

    def make(family):
        if family not in made:
            folder, base = seeded(family)
            homes = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
            oracles = [
                make_peft_model(base, homes[0], **EVERYTHING[family]),
                make_peft_model(base, homes[1], seed=1, r=8),
                base,
            ]
            made[family] = folder, [store_adapter(home, folder) for home in homes], oracles
        return made[family]

    return make


def mixed(adapters, lengths=(9, 70, 1, 14, 33, 5), salt=""):
    """They take turns at the adapters and the base. All begin alike, so a page shared among them would show."""
    prompt = random.Random(0).choices(range(256), k=max(lengths))
    turns = [*adapters, ""]
    sampling = SamplingParams(max_tokens=4, logprobs=1, prompt_logprobs=0)
    return [
        Request(str(i), prompt[:n], replace(sampling, seed=i), cache_salt=salt, adapter=turns[i % len(turns)])
        for i, n in enumerate(lengths)
    ]


def assert_matches(outputs, requests, oracles, tolerance=5e-4):
    for i, request in enumerate(requests):
        tokens = request.prompt + [output.token for output in outputs[request.id]]
        expected, other = (oracle_logprobs(oracles[j % len(oracles)], tokens, TINY_VOCAB) for j in (i, i + 1))
        torch.testing.assert_close(logprobs_of(outputs[request.id]), expected, atol=tolerance, rtol=0)
        assert (expected - other).abs().max() > 0.02


@pytest.mark.parametrize("family", EVERYTHING)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_mixed_batch_matches_peft(trio, family, backend):
    folder, stored, oracles = trio(family)
    engine = new_engine(folder, ReferenceBackend(torch.float32) if backend == "reference" else None, **SMALL)
    requests = mixed(load_adapters(engine, *stored))
    assert_matches(run_requests(engine, *requests), requests, oracles)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.long
def test_the_triton_kernels_match_peft_with_offloaded_experts(seeded, tmp_path):
    folder, base = seeded("granitemoeshared", num_hidden_layers=2, num_local_experts=4, num_experts_per_tok=2)
    oracle = make_peft_model(base, tmp_path, **EVERYTHING["granitemoeshared"])
    engine = new_engine(folder, FakeGraphBackend(torch.float32), cpu_offload_gb=1e-4, **SMALL)
    requests = mixed(load_adapters(engine, store_adapter(tmp_path, folder)), lengths=(3, 2))
    requests = [replace(request, sampling=replace(request.sampling, max_tokens=2)) for request in requests]
    assert_matches(run_requests(engine, *requests), requests, [oracle, base])


EP = {"enable_expert_parallel": True}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("granitemoeshared", {"tensor_parallel_size": 2}),
        ("qwen3_moe", {"tensor_parallel_size": 2, "enable_dbo": True, **EP}),
        ("dots1", {"data_parallel_size": 2, "make_backend": FakeAccelerator, **EP}),
        ("gpt_oss", {"tensor_parallel_size": 2, "enable_dbo": True, **EP}),
        ("qwen3_5_text", {"tensor_parallel_size": 3}),
        ("nemotron_h", {"pipeline_parallel_size": 4}),
    ],
    ids=[
        *["parts and stages", "slices of experts", "whole experts", "engines, as on a GPU", "experts with biases"],
        *["more ranks than groups", "stages with no cache"],
    ],
)
def test_a_group_matches_peft(trio, family, settings):
    folder, stored, oracles = trio(family)
    with RankProcesses(folder, **SMALL, **settings) as ranks:
        requests = mixed(load_adapters(ranks, *stored))
        before = ranks.run(*requests)
        assert_matches(before, requests, oracles)
        assert_matches(
            ranks.run(*mixed(load_adapters(ranks, *stored), salt="one engine"), num_engines=1), requests, oracles
        )
        if "enable_dbo" in settings:
            ranks.move(np.ascontiguousarray(ranks.placement[:, ::-1, ::-1]))
            moved = ranks.run(*mixed(load_adapters(ranks, *stored), salt="moved"))
            assert {name: output_bits(outputs) for name, outputs in moved.items()} == {
                name: output_bits(outputs) for name, outputs in before.items()
            }


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize(
    "family",
    ["llama", "granitemoeshared", *map(long, ("gemma2", "deepseek_v3", "gpt_oss", "qwen3_5_text", "falcon_h1"))],
)
def test_bits_depend_on_neither_the_batch_nor_the_slot(trio, family, isa):
    folder, stored, oracles = trio(family)
    settings = SMALL | {"dtype": "bfloat16", "cpu_isa": isa}
    engine = new_engine(folder, **settings)
    requests = mixed(load_adapters(engine, *stored), lengths=(40, 70, 33, 14, 1, 5))
    together = run_requests(engine, *requests)
    for i, request in enumerate(requests):
        tokens = request.prompt + [output.token for output in together[request.id]]
        assert (
            logprobs_of(together[request.id]) - oracle_logprobs(oracles[i % 3], tokens, TINY_VOCAB)
        ).abs().mean() < 0.2

    others = [
        new_engine(folder, **settings | {"max_num_batched_tokens": 5, "cpu_threads": 3}),
        new_engine(folder, **settings, enforce_eager=True),
        *([new_engine(folder, PaddedCpuBackend(torch.bfloat16), **SMALL)] if isa == supported_isas()[0] else []),
    ]
    for other in others:
        load_adapters(other, *reversed(stored))
        for request in requests:
            assert torch.equal(logprobs_of(run_requests(other, request)[request.id]), logprobs_of(together[request.id]))
    without = new_engine(folder, **settings, max_loras=0)
    assert torch.equal(logprobs_of(run_requests(without, requests[2])["2"]), logprobs_of(together["2"]))


def test_the_matrix_that_expands_a_latent_cannot_be_adapted(seeded, tmp_path):
    folder, base = seeded("deepseek_v3")
    make_peft_model(base, tmp_path, target_modules=["kv_b_proj"])
    with pytest.raises(StartupError, match="kv_b_proj cannot be adapted"):
        store_adapter(tmp_path, folder)


def test_cached_pages_are_an_adapters_own(trio):
    folder, stored, _ = trio("llama")
    engine = new_engine(folder, **SMALL)
    first, second = load_adapters(engine, *stored)

    def cached(**fields):
        return run_requests(engine, Request("r", [5] * 40, SamplingParams(max_tokens=1), **fields))["r"][
            0
        ].prefill.cached_tokens

    assert [cached(adapter=first), cached(adapter=second), cached(), cached(cache_salt=first)] == [0] * 4
    assert cached(adapter=first) == 32


def test_a_request_waits_for_its_adapter_and_holds_up_no_other(trio):
    folder, stored, oracles = trio("llama")
    engine = new_engine(folder, **SMALL)
    waiting, plain = mixed([stored[0][0]], lengths=(9, 9))
    assert list(run_requests(engine, waiting, plain)) == [plain.id]
    assert list(engine.lora_slots.set_slots({}).waiting_since) == [waiting.adapter]
    load_adapters(engine, stored[0])
    assert_matches(run_requests(engine), [waiting], oracles)
    assert engine.lora_slots.set_slots({}) == ({}, {})


# Files


def rewrite(folder, change):
    tensors = safetensors.torch.load_file(folder / PEFT_WEIGHTS_FILE)
    safetensors.torch.save_file(
        {name: t.contiguous().clone() for name, t in change(tensors).items()}, folder / PEFT_WEIGHTS_FILE
    )


def test_experts_as_earlier_releases_of_peft_and_transformers_saved_them(seeded, tmp_path):
    folder, base = seeded("mixtral")
    new = tmp_path / "new"
    make_peft_model(base, new, target_modules=[], target_parameters=EXPERTS)
    tensors = safetensors.torch.load_file(new / PEFT_WEIGHTS_FILE)
    singles = {}
    swapped = {}
    for key in (key for key in tensors if "lora_A" in key):
        other = key.replace("lora_A", "lora_B")
        a = tensors[key].unflatten(0, (6, 4))
        b = tensors[other].unflatten(1, (4, 6)).permute(2, 0, 1)
        swapped |= {key: b.mT.flatten(0, 1), other: a.permute(2, 1, 0).flatten(1)}
        names = ["w1", "w3"] if "base_layer" in key else ["w2"]
        layer = key.partition(".mlp.")[0]
        for expert in range(6):
            for name, half in zip(names, b[expert].chunk(len(names)), strict=True):
                module = f"{layer}.block_sparse_moe.experts.{expert}.{name}"
                singles |= {f"{module}.lora_A.weight": a[expert], f"{module}.lora_B.weight": half}
    for name, variant in {"singles": singles, "swapped": swapped}.items():
        rewrite(shutil.copytree(new, tmp_path / name), lambda _, variant=variant: variant)
        edit_json(tmp_path / name / PEFT_CONFIG_FILE, peft_version="0.18.1")
        assert store_adapter(tmp_path / name, folder)[0] == store_adapter(new, folder)[0]
        edit_json(tmp_path / name / PEFT_CONFIG_FILE, peft_version=None)
        assert store_adapter(tmp_path / name, folder)[0] == store_adapter(new, folder)[0]


def test_stacked_experts_that_fit_both_ways_need_pefts_version(seeded, tmp_path):
    folder, base = seeded("mixtral", intermediate_size=56)
    make_peft_model(base, tmp_path, target_modules=[], target_parameters=EXPERTS[:1])
    edit_json(tmp_path / PEFT_CONFIG_FILE, peft_version=None)
    with pytest.raises(StartupError, match="needs its peft_version"):
        store_adapter(tmp_path, folder)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"target_modules": MLP_MODULES}),
        ("llama", {"target_modules": r".*\.(q|v)_proj"}),
        ("mixtral", {"target_modules": [], "target_parameters": EXPERTS}),
    ],
)
def test_an_adapter_for_a_shallower_model_is_refused(seeded, tmp_path, family, config):
    make_peft_model(seeded(family, num_hidden_layers=2)[1], tmp_path, **config)
    with pytest.raises(StartupError, match="is for 2 layers"):
        store_adapter(tmp_path, seeded(family)[0])


def test_a_saved_head_is_compared_only_until_the_store_has_the_weights(seeded, tmp_path):
    folder, base = seeded("llama")
    make_peft_model(base, tmp_path, target_modules=["lm_head"])
    changed("base_layer", lambda t: t + 0.01)(tmp_path)
    model_config = replace(read_model_config(EngineConfig(model=str(folder))), weights_hash="ab")
    assert convert_adapter(*read_lora_source(str(tmp_path), None), model_config, print).keys() == {
        "lm_head.A",
        "lm_head.B",
    }


def test_files_as_people_save_them(seeded, tmp_path):
    folder, base = seeded("llama", tie_word_embeddings=True)
    oracle = make_peft_model(base, tmp_path, target_modules=["q_proj", "embed_tokens"], ensure_weight_tying=True)
    rewrite(tmp_path, lambda tensors: {k.removeprefix("base_model.model."): t for k, t in tensors.items()})
    rewrite(tmp_path, lambda tensors: {k: t.bfloat16() if "base_layer" in k else t for k, t in tensors.items()})
    text = json.dumps(json.loads((tmp_path / PEFT_CONFIG_FILE).read_text()) | {"a_later_key": None}, indent=2)
    (tmp_path / PEFT_CONFIG_FILE).write_bytes(b"\xef\xbb\xbf\r\n" + text.replace("\n", "\r\n").encode())
    engine = new_engine(folder, **SMALL)
    requests = mixed(load_adapters(engine, store_adapter(tmp_path, folder)), lengths=(20, 9))
    assert_matches(run_requests(engine, *requests), requests, [oracle, base])


@pytest.mark.parametrize("config", [{"layers_to_transform": 0}, {"target_modules": r".*\.0\.self_attn\.._proj"}])
def test_an_adapter_for_some_layers_is_taken(seeded, tmp_path, config):
    folder, base = seeded("llama")
    make_peft_model(base, tmp_path, **config)
    assert len(open_adapter(*store_adapter(tmp_path, folder)[::-1])) == 8


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"use_dora": True}, "DoRA is not supported"),
        ({"modules_to_save": ["norm"]}, "only the embedding and the head may be trained whole"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"bias": "all"}, "trained biases"),
        ({"lora_bias": True}, "lora_bias"),
        ({"r": 513}, "the limit is 512"),
    ],
)
def test_a_variant_is_refused_by_name(seeded, tmp_path, config, reason):
    folder, base = seeded("llama")
    make_peft_model(base, tmp_path, **config)
    with pytest.raises(StartupError, match=reason):
        store_adapter(tmp_path, folder)


def renamed(old, new):
    return lambda folder: rewrite(folder, lambda tensors: {key.replace(old, new): t for key, t in tensors.items()})


def changed(part, change):
    return lambda folder: rewrite(
        folder, lambda tensors: {key: change(t) if part in key else t for key, t in tensors.items()}
    )


def without(part):
    return lambda folder: rewrite(folder, lambda tensors: {key: t for key, t in tensors.items() if part not in key})


def configured(**values):
    return lambda folder: edit_json(folder / PEFT_CONFIG_FILE, **values)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (
            lambda folder: (folder / PEFT_WEIGHTS_FILE).write_bytes((folder / PEFT_WEIGHTS_FILE).read_bytes()[:-5]),
            "is torn",
        ),
        (lambda folder: (folder / PEFT_WEIGHTS_FILE).rename(folder / "adapter_model.bin"), "is a pickle"),
        (lambda folder: (folder / PEFT_CONFIG_FILE).unlink(), "has no adapter_config.json"),
        (lambda folder: (folder / PEFT_CONFIG_FILE).write_text("{"), "cannot read"),
        (renamed("model.layers", "transformer.h"), "matches no layer"),
        (renamed("layers.2", "layers.3"), "matches no layer"),
        (without("layers.2"), "is for 2 layers, and the model has 3"),
        (without("lora_"), "has no LoRA tensors"),
        (without("1.self_attn.q_proj.lora_B"), "only one of lora_A and lora_B"),
        (changed("k_proj.lora_B", lambda t: t[:-16]), "for another model"),
        (changed("v_proj.lora_A", lambda t: t * torch.nan), "NaN"),
        (changed("v_proj.lora_A", lambda t: t.int()), "has type I32"),
        (changed("base_layer", lambda t: t + 0.01), "differs from the model's"),
        (changed("base_layer", lambda t: t[:-1]), "has shape"),
        (configured(r=8), "rank 8, and its tensors have rank 4"),
        (configured(lora_alpha="8"), "needs a number for lora_alpha"),
        (configured(rank_pattern={"(": 4}), "wrong kind"),
        (configured(rank_pattern={"(a{999}){999}": 4}), "too many repeats"),
        (configured(rank_pattern={"(" * 5000 + ")" * 5000: 4}), "pattern is broken"),
        (configured(rank_pattern={"(.|..|.)+" * 9 + r"\d\d": 4}), "to match"),
        (configured(peft_type="IA3"), "only LORA"),
        (configured(init_lora_weights="pissa_niter_4"), "changed the base model"),
        (configured(use_something_new=True), "use_something_new"),
    ],
)
def test_a_bad_adapter_is_refused_with_its_cause(seeded, tmp_path, monkeypatch, spoil, reason):
    monkeypatch.setattr("shoal.models.lora.patterns.MATCH_TIMEOUT_SECONDS", 1)
    folder, base = seeded("llama")
    make_peft_model(base, tmp_path, target_modules=[*ATTENTION_MODULES, "lm_head"])
    spoil(tmp_path)
    with pytest.raises(StartupError, match=reason):
        store_adapter(tmp_path, folder)


def test_a_hub_name_is_looked_up_as_models_are(seeded, tmp_path, monkeypatch):
    home = tmp_path / "models--team--tuned"
    commit = "0" * 40
    make_peft_model(seeded("llama")[1], home / "snapshots" / commit)
    (home / "refs").mkdir()
    (home / "refs" / "v2").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read_lora_source("team/tuned@v2", allowed=())[0]["r"] == 4
    with pytest.raises(StartupError, match="fetching it from Hugging Face failed"):
        read_lora_source("team/tuned", allowed=())
