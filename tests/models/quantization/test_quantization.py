"""Quantizing at load, with all else that a fleet does."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.numpy import save_file

from shoal.configs.errors import StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.ops.cli.main import main
from tests.support.fakes.fake_cuda_graphs import FakeGraphBackend
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import LocalFleet, async_test, finish_streams, start_streams
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness, sample_output
from tests.support.models.adapters import (
    ATTENTION_MODULES,
    EMBEDDING_MODULES,
    MLP_MODULES,
    load_adapters,
    make_peft_model,
    store_adapter,
)
from tests.support.models.checkpoints import PROSE, TINY_VOCAB, logprobs_of, oracle_logprobs, tiny_checkpoint

PROBE = Request("r", random.Random(0).choices(range(256), k=300), SamplingParams(20, seed=1, logprobs=1))
SCORED = replace(PROBE, sampling=replace(PROBE.sampling, prompt_logprobs=0))
CHUNKED = {"max_num_batched_tokens": 70, "max_num_seqs": 4, "max_model_len": 336, "kv_cache_memory_bytes": 16 << 20}
WAYS = {  # and how far from transformers each leaves a seeded model, whose weights are all noise
    "int8": ({"quantization": "int8"}, 0.08),
    "int4": ({"quantization": "int4"}, 0.6),
    "fp8": ({"quantization": "fp8"}, 0.25),
    "int8 KV": ({"kv_cache_dtype": "int8"}, 0.04),
    "fp8 KV": ({"kv_cache_dtype": "fp8"}, 0.15),
}
BOTH = {"quantization": "int8", "kv_cache_dtype": "int8"}


def distance(outputs, oracle, prompt=PROBE.prompt):
    expected = oracle_logprobs(oracle, prompt + [output.token for output in outputs], TINY_VOCAB)
    return (logprobs_of(outputs) - expected).abs().median()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_next", "olmoe"])
def test_it_is_close_takes_less_memory_and_keeps_its_bits_in_any_batch(seeded, family, way):
    folder, oracle = seeded(family)
    settings, bound = WAYS[way]
    plain, engine = (new_engine(folder, **CHUNKED, **flags).runner for flags in ({}, settings))
    assert plain.model_hash != engine.model_hash and plain.kv_compat_hash != engine.kv_compat_hash
    if "quantization" in settings:
        assert engine.model.weight_bytes() < 0.35 * plain.model.weight_bytes()
    else:
        assert engine.kv_memory.pools[0].page_bytes < 0.32 * plain.kv_memory.pools[0].page_bytes
    alone = run_requests(new_engine(folder, kv_cache_memory_bytes=16 << 20, **settings), SCORED)["r"]
    assert 1e-3 < distance(alone, oracle) < bound * (3 if family == "qwen3_next" else 1)  # which is touchier
    crowd = [replace(PROBE, id=str(length), prompt=PROBE.prompt[:length]) for length in (1, 17, 290)]
    crowded = run_requests(new_engine(folder, PaddedCpuBackend(torch.float32), **CHUNKED, **settings), *crowd, PROBE)[
        "r"
    ]
    assert output_bits(crowded) == output_bits(alone)


@pytest.mark.parametrize("layout", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}], ids=str)
def test_an_adapter_on_a_quantized_group(seeded, tmp_path, layout):
    folder, base = seeded("llama")
    tuned = make_peft_model(base, tmp_path, target_modules=ATTENTION_MODULES + MLP_MODULES + EMBEDDING_MODULES)
    with RankProcesses(folder, **BOTH, **layout) as ranks:
        (name,) = load_adapters(ranks, store_adapter(tmp_path, folder))
        outputs = ranks.run(replace(SCORED, adapter=name))["r"]
    assert distance(outputs, tuned) < 0.1 < 0.5 < distance(outputs, base)


def test_an_adapter_on_quantized_experts(seeded, tmp_path):
    folder, base = seeded("qwen3_moe")
    tuned = make_peft_model(
        base, tmp_path, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )
    engine = new_engine(folder, quantization="int8")
    (name,) = load_adapters(engine, store_adapter(tmp_path, folder))
    outputs = run_requests(engine, replace(SCORED, adapter=name))["r"]
    assert 3 * distance(outputs, tuned) < distance(outputs, base)


def test_quantized_experts_move_and_keep_their_bits(seeded):
    layout = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "redundant_experts": 2}
    with RankProcesses(seeded("mixtral")[0], quantization="int4", **layout) as ranks:
        before = output_bits(ranks.run(PROBE)["r"])
        ranks.move(ranks.placement[:, ::-1].copy())
        assert output_bits(ranks.run(replace(PROBE, cache_salt="again"))["r"]) == before


@async_test
async def test_a_store_and_a_failover(seeded, tmp_path, patience):
    folder = seeded("gemma2")[0]
    settings = CHUNKED | {"quantization": "int4", "kv_cache_dtype": "fp8"}
    alone = output_bits(run_requests(new_engine(folder, **settings), PROBE)["r"])
    async with LocalFleet(folder, kv_store=f"file://{tmp_path}?timeout=20", **settings) as site:
        await site.add("first")
        await site.ask(PROBE)
        await site.retire("first")
        doomed = await site.add("second")
        assert await site.ask(PROBE) == (alone, 288)
        await site.add("third")
        streams = await start_streams(site, [PROBE])
        doomed.stop()
        assert await finish_streams(site, streams) == [alone]


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_page_with_a_nan_is_not_given_out(tiny_copy, kind):
    model = tiny_checkpoint(tiny_copy)
    model.model.embed_tokens.weight.data[9, 5] = torch.nan
    model.save_pretrained(tiny_copy)
    engine = new_engine(tiny_copy, quantization=kind, kv_cache_dtype=kind, kv_cache_memory_bytes=4 << 20)
    outputs = run_requests(engine, *(Request(str(token), [token] * 16, SamplingParams(1)) for token in (8, 9)))
    assert [outputs[name][0].finish_reason for name in "89"] == ["length", "error"]
    assert (
        sum(page is None for page in engine.runner.kv_memory.pools[0].read_pages(list(range(engine.cache.num_pages))))
        == 1
    )


@pytest.fixture(scope="module")
def calibration(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    (folder / "text").write_text(PROSE[:400].replace("\n", "\r\n"), encoding="utf-16")
    assert main(["calibrate", str(tiny_folder), "--text", str(folder / "text"), "--output", str(folder / "file")]) == 0
    return str(folder / "file")


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
@async_test
async def test_an_update_and_a_sleep_give_a_fresh_start(tiny_folder, tmp_path, calibration, kind):
    settings = {"quantization": kind} | ({"calibration": calibration} if kind == "int4" else {})
    new = tiny_checkpoint(tmp_path / "new", seed=1)
    async with WeightUpdateHarness(tiny_folder, tmp_path, dtype="bfloat16", **settings) as bench:
        before = bench.answer()
        await bench.push(new)
        after = bench.answer()
        assert (
            before
            != after
            == sample_output(new_engine(tmp_path / "new", dtype="bfloat16", **SMALL_SETTINGS, **settings))
        )
        await bench.apply_state(asleep=frozenset({"weights", "kv_cache"}))
        await bench.apply_state(asleep=frozenset())
        assert bench.answer() == after


def test_calibration_mends_an_outlying_input(tmp_path):
    model = tiny_checkpoint(tmp_path)
    for layer in model.model.layers:  # the same model, with every eighth input a hundred times as large
        layer.post_attention_layernorm.weight.data[::8] *= 100
        for matrix in (layer.mlp.gate_proj, layer.mlp.up_proj):
            matrix.weight.data[:, ::8] /= 100
    model.save_pretrained(tmp_path)
    text = tmp_path / "text"
    text.write_text(PROSE[:400])
    file = tmp_path / "peaks"
    assert main(["calibrate", str(tmp_path), "--text", str(text), "--output", str(file)]) == 0
    plain, smoothed = (new_engine(tmp_path, quantization="int8", calibration=path) for path in (None, str(file)))
    assert plain.runner.model_hash != smoothed.runner.model_hash
    assert 4 * distance(run_requests(smoothed, SCORED)["r"], model) < distance(run_requests(plain, SCORED)["r"], model)


def test_the_first_format_of_a_calibration_opens(tiny_folder):
    engine = new_engine(
        tiny_folder, quantization="int8", calibration=str(Path(__file__).parents[2] / "data/calibration-1")
    )
    assert len(engine.model_config.quant_plan.activation_peaks) == 12 and sample_output(engine) != sample_output(
        new_engine(tiny_folder, quantization="int8")
    )


@pytest.mark.long
def test_through_the_triton_kernels_with_offload(seeded):
    folder, oracle = seeded("mixtral")
    request = Request("r", PROBE.prompt[:9], replace(SCORED.sampling, max_tokens=2))
    settings = {"max_num_seqs": 2, "kv_cache_memory_bytes": 4 << 20, "cpu_offload_gb": 1e-4}
    engine = new_engine(folder, FakeGraphBackend(torch.float32), **settings, **BOTH)
    assert distance(run_requests(engine, request)["r"], oracle, request.prompt) < 0.1


def test_what_cannot_work_is_refused(seeded, tiny_folder, calibration, tmp_path, capsys):
    class Own(ReferenceBackend):
        def linear(self, x, matrix):
            return super().linear(x, matrix)

    assert "quantized weights" in ReferenceBackend(torch.float32).extras - Own(torch.float32).extras
    save_file({"x": torch.ones(1).numpy()}, tmp_path / "later", {"shoal_calibration": "2"})
    int8 = {"quantization": "int8"}
    weights = str(tiny_folder / "model.safetensors")
    for folder, settings, cause in [
        (tiny_folder, {"calibration": calibration}, "needs --quantization int8 or int4"),
        (tiny_folder, int8 | {"calibration": str(tmp_path / "none")}, "there is no file"),
        (tiny_folder, int8 | {"calibration": weights}, "not written by `shoal calibrate`"),
        (tiny_folder, int8 | {"calibration": str(tmp_path / "later")}, "format version 2"),
        (seeded("mixtral")[0], int8 | {"calibration": calibration}, "for another model"),
    ]:
        with pytest.raises(StartupError, match=cause):
            new_engine(folder, **settings)
    (tmp_path / "short").write_text("Too few.")
    assert (
        main(["calibrate", str(tiny_folder), "--text", str(tmp_path / "short"), "--output", str(tmp_path / "o")]) == 1
    )
    assert "at least 128 tokens" in capsys.readouterr().err
