"""Quantized checkpoints as they are published, against transformers on their dequantized weights.

The test files were packed by AutoGPTQ (4 bits with activation order), AutoAWQ, compressed-tensors (nine presets),
transformers (fp8) and ModelOpt (NVFP4). Other GPTQ variants, ModelOpt's FP8 and MXFP4 follow their specifications, and
transformers reads the MXFP4 back.
"""

import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.actors.protocol.weight_messages import ReplicaTarget
from shoal.actors.weights.inspection import leading_floats
from shoal.actors.weights.store import WeightVersion
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.config import read_model_config
from shoal.models.loading.headers import MappedFiles
from shoal.models.loading.manifest import read_manifest
from shoal.models.quantization.tensors import CheckpointQuant
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness, sample_output
from tests.support.marks import long
from tests.support.models.checkpoints import TINY_VOCAB, edit_json, logprobs_of, oracle_logprobs, tiny_checkpoint
from tests.support.models.quantized import ONE_LAYER, quant_formats, quantized_checkpoint

SCORED = Request("r", random.Random(0).choices(range(256), k=60), SamplingParams(0, prompt_logprobs=0))
WIDE = {"moe_intermediate_size": 96}
CASES = {  # with the kind that the layers are then held in
    ("gptq", "llama"): "int4",
    ("gptq 2 gptq", "llama"): "int4",
    ("gptq 4 gptq_v2", "qwen3_moe"): "int4",
    ("gptq 8 gptq", "llama"): "int8",
    ("awq", "llama"): "int4",
    ("modelopt FP8", "llama"): "fp8",
    ("modelopt", "llama"): "fp4",
    ("fp8", "llama"): "fp8",
    ("fp8", "deepseek_v3"): "fp8",
    ("mxfp4", "gpt_oss"): "fp4",
    ("W4A16", "phi3"): "int4",
    ("W4A16_ASYM", "qwen3_moe"): "int4",
    ("W8A16", "glm4"): "int8",
    ("W8A8", "qwen3_5_text"): "int8",
    ("FP8", "llama"): "fp8",
    ("FP8_DYNAMIC", "llama"): "fp8",
    ("FP8_BLOCK", "llama"): "fp8",
    ("NVFP4A16", "llama"): "fp4",
    ("MXFP4A16", "llama"): "fp4",
}


def make(folder, scheme, family="llama"):
    return quantized_checkpoint(folder, scheme, family, **WIDE if family == "qwen3_moe" else {})


def distances(outputs, oracle):
    scores = torch.tensor([score.logprob for score in outputs["r"][0].prefill.prompt_logprobs])
    return (scores - oracle_logprobs(oracle, SCORED.prompt, TINY_VOCAB)).abs()


@pytest.mark.parametrize(("scheme", "family"), CASES)
def test_a_format_keeps_its_codes_and_gives_the_dequantized_model(tmp_path, monkeypatch, scheme, family):
    folder, oracle = make(tmp_path, scheme, family)
    engine = new_engine(folder, **SMALL_SETTINGS)
    assert {quant_format.kind for quant_format in quant_formats(engine.runner.model)} == {CASES[scheme, family]}
    assert distances(run_requests(engine, SCORED), oracle).median() < (0.15 if family == "qwen3_5_text" else 0.05)
    # With activations left as they are, only the libraries' own rounding to 16 bits is left.
    monkeypatch.setattr(QuantFormat, "quantizes_activations", False)
    exact = distances(
        run_requests(new_engine(folder, ReferenceBackend(torch.float32), **SMALL_SETTINGS), SCORED), oracle
    )
    assert exact.max() < (0.05 if "NVFP4" in scheme or scheme == "modelopt" else 0.005)


@pytest.mark.parametrize(
    ("scheme", "family", "layout"),
    [
        ("gptq", "llama", {}),
        ("W4A16_ASYM", "qwen3_moe", {"enable_expert_parallel": True}),
        long("mxfp4", "gpt_oss", {}),
        long("FP8_BLOCK", "llama", {}),
    ],
)
def test_on_two_ranks(tmp_path, scheme, family, layout):
    folder, oracle = make(tmp_path, scheme, family)
    with RankProcesses(folder, tensor_parallel_size=2, **layout) as ranks:
        assert distances(ranks.run(SCORED), oracle).median() < 0.05


def stack_in_fp8(folder, plain, flip):
    """Has the experts in stacks, as transformers holds them or flipped, with a scale for each 32 by 32."""
    stacks = {name: tensor for name, tensor in plain.state_dict().items() if name.endswith("_proj")}
    tensors = {
        name: tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if "_proj.weight" not in name or ".experts." not in name
    }
    for name, stack in stacks.items():
        tensor = stack.mT if flip else stack
        scales = tensor.unflatten(2, (-1, 32)).unflatten(1, (-1, 32)).abs().amax((2, 4)) / 448
        each = scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
        tensors |= {
            name: (tensor / each).to(torch.float8_e4m3fn).contiguous(),
            f"{name}_scale_inv": scales.contiguous(),
        }
        tensor.copy_(tensors[name].float() * each)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})


@pytest.mark.parametrize(("flip", "kind"), [(False, "fp8"), (True, "int8")])
def test_stacks_of_experts(tmp_path, flip, kind):
    oracle = tiny_checkpoint(tmp_path, "qwen3_moe", moe_intermediate_size=64)
    stack_in_fp8(tmp_path, oracle, flip)
    engine = new_engine(tmp_path, **SMALL_SETTINGS)
    assert {quant_format.kind for quant_format in quant_formats(engine.runner.model)} == {kind}
    assert distances(run_requests(engine, SCORED), oracle).median() < (0.03 if flip else 0.001)


def test_woven_experts_in_another_format_than_mxfp4_are_refused(tmp_path):
    stack_in_fp8(tmp_path, tiny_checkpoint(tmp_path, "gpt_oss", intermediate_size=64), False)
    with pytest.raises(StartupError, match="only MXFP4"):
        read_model_config(EngineConfig(model=str(tmp_path)))


def test_the_estimate_of_memory_counts_an_expert_that_widens_the_others(tmp_path):
    folder, _ = make(tmp_path, "W4A16", "qwen3_moe")
    left = "model.layers.0.mlp.experts.0.down_proj.weight"
    plain = load_file(tmp_path / "plain/model.safetensors")
    tensors = {name: tensor for name, tensor in load_file(folder / "model.safetensors").items() if left not in name}
    save_file(tensors | {left: plain[left]}, folder / "model.safetensors")
    engine = new_engine(folder, **SMALL_SETTINGS)
    model = engine.runner.model
    assert [quant_format.kind for quant_format in model.expert_store.pool.codings] == ["int4", "int8"]
    assert engine.model_config.bytes_per_param(4) * model.shard.num_params == pytest.approx(
        model.weight_bytes(), rel=0.05
    )


def test_the_older_key_of_compressed_tensors(tmp_path):
    folder, _ = make(tmp_path, "W8A8")
    config = EngineConfig(model=str(folder))
    model_config = read_model_config(config)
    edit_json(folder / "config.json", quantization_config=None, compression_config=model_config.quantization_config)
    assert read_model_config(config).quant_plan == model_config.quant_plan


def test_another_kind_can_be_asked_for_and_the_same_kind_keeps_the_codes(tmp_path):
    folder, _ = make(tmp_path, "awq")
    assert quant_formats(new_engine(folder, quantization="int4").runner.model) == {
        QuantFormat("int4", 32, scale_dtype="float16"),
        QuantFormat("int8", 64),
    }
    assert {
        quant_format.kind for quant_format in quant_formats(new_engine(folder, quantization="fp8").runner.model)
    } == {"fp8", "int8"}


def test_modelopt_may_describe_itself_in_a_file_of_its_own(tmp_path):
    folder, _ = make(tmp_path, "modelopt")
    expected = sample_output(new_engine(folder, **SMALL_SETTINGS))
    edit_json(folder / "config.json", quantization_config=None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert sample_output(new_engine(folder, **SMALL_SETTINGS)) == expected


@pytest.mark.parametrize(("scheme", "family"), [("gptq", "llama"), ("mxfp4", "gpt_oss")])
@async_test
async def test_an_update_is_quantized_as_a_new_replica_has_it_and_can_be_rolled_back(tmp_path, scheme, family):
    folder, dequantized = make(tmp_path, scheme, family)
    new = tiny_checkpoint(
        tmp_path / "new", family, seed=1, **ONE_LAYER if scheme == "gptq" else {"intermediate_size": 192}
    )
    tensor_name = "model.layers.0." + ("self_attn.k_proj.weight" if scheme == "gptq" else "mlp.experts.down_proj")
    async with WeightUpdateHarness(folder, tmp_path) as bench:
        first = bench.weight_store.state.current
        answers = [bench.answer()]
        expected = dequantized.state_dict()[tensor_name].flatten()
        assert leading_floats(MappedFiles(), bench.model_config.headers[tensor_name], len(expected)) == pytest.approx(
            expected, abs=1e-3
        )
        for weights in ({tensor_name: new.state_dict()[tensor_name]}, new):
            await bench.push(weights)
            fresh = Engine(bench.weight_store.config_for_current(bench.config))
            answers.append(bench.answer())
            assert answers[-1] == sample_output(fresh) and answers[-1] not in answers[:-1]
            assert fresh.runner.model_hash == bench.engine.runner.model_hash
            assert quant_formats(fresh.runner.model) == quant_formats(bench.engine.runner.model)
        assert (
            read_model_config(bench.weight_store.config_for_current(bench.config)).required_tensors
            == bench.model_config.required_tensors
        )  # after a restart
        with pytest.raises(StartupError, match="not quantized as the fleet's first"):
            bench.weight_store.verify_against_checkpoint(replace(bench.config, model=str(tmp_path / "plain")))
        scored = replace(SCORED, sampling=replace(SCORED.sampling, max_tokens=1, logprobs=0))
        wanted = oracle_logprobs(new, SCORED.prompt, TINY_VOCAB)
        assert (logprobs_of(run_requests(bench.engine, scored)["r"])[:-1] - wanted).abs().median() < 0.3
        bench.weight_store.save(current=WeightVersion("back", first.manifest))
        await bench.updater.prepare(
            bench.engine.runner, ReplicaTarget(bench.engine_state, bench.store, next_manifest=first.manifest)
        )
        await bench.apply_state(manifest=first.manifest)
        assert bench.answer() == answers[0]


@pytest.mark.parametrize("version", [2, 3])
@async_test
async def test_a_fleet_restarts_from_its_store_in_the_formats_that_it_had(tmp_path, version):
    """A version 2 manifest, which the first release wrote, has no hints. Its weights give the same bits."""
    folder, dequantized = make(tmp_path, "NVFP4A16")
    tensor_name = "model.layers.0.mlp.down_proj.weight"
    async with WeightUpdateHarness(folder, tmp_path) as bench:
        await bench.push({tensor_name: dequantized.state_dict()[tensor_name]})
        store = bench.weight_store
        path = store.folder / store.state.current.manifest
        content = json.loads(path.read_text())
        assert content["version"] == 3
        if version == 2:
            edit_json(path, version=2, forms={name: form[:3] for name, form in content["forms"].items()})
        store.verify_against_checkpoint(bench.config)
        restarted = Engine(store.config_for_current(bench.config))
        assert sample_output(restarted) == bench.answer()
        scale_dtype = "e4m3" if version == 3 else "float32"
        assert quant_formats(restarted.runner.model) == {QuantFormat("fp4", 16, narrow=True, scale_dtype=scale_dtype)}
        assert (restarted.runner.model_hash == bench.engine.runner.model_hash) == (version == 3)


def test_the_second_format_of_a_manifest_opens(tmp_path):
    tensors = {"a.weight": ["w.safetensors", "BF16", [16, 64], 8, "sum"]}
    stored = {"version": 2, "content": "ab", "tensors": tensors, "forms": {"a.weight": ["int4", 32, "0f"]}}
    path = tmp_path / "all.weights.json"
    path.write_text(json.dumps(stored))
    assert read_manifest(path).quant_forms == {"a.weight": CheckpointQuant(kind="int4", group_size=32, order_hash="0f")}
    assert json.loads(read_manifest(path).encode()) == stored


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with 'bitsandbytes' are not supported"),
        ({"bits": 3}, "gptq checkpoints with bits 3"),
        ({"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "other bits or groups for some modules"),
        ({"bits": 8}, "its quantization implies"),
        ({"group_size": "many"}, "does not fit its quantization_config"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "awq checkpoints with version 'gemv'"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "format 'marlin-24'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"u": 1}}, "transforms"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo 'w4a8_awq'"),
        ({"quant_method": "fp8"}, "has type I32"),
    ],
)
def test_what_is_not_known_is_refused_by_name(tmp_path, changes, cause):
    folder, _ = make(tmp_path, "gptq")
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=scheme | changes)
    with pytest.raises(StartupError, match=cause):
        read_model_config(EngineConfig(model=str(folder)))


@pytest.mark.parametrize(("end", "cause"), [("g_idx", "32 inputs in each group"), ("bias", "the model lacks")])
def test_a_spoiled_tensor_is_refused(tmp_path, end, cause):
    folder, _ = make(tmp_path, "gptq")
    tensors = load_file(folder / "model.safetensors")
    tensors[f"model.layers.0.mlp.up_proj.{end}"][3] = 7
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    with pytest.raises(StartupError, match=cause):
        new_engine(folder)
