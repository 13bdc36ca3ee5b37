"""Models that transformers runs. `test_families.py` takes some through all that a fleet does."""

from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shoal
from shoal.actors.weights.checkpoint_folders import list_checkpoint_files
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import RefusedError, StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.cuda.backend import TritonBackend
from shoal.models.config import read_model_config
from shoal.models.families import FAMILIES
from shoal.models.loading.hub import download_model
from shoal.models.lora.peft import convert_adapter
from shoal.models.transformers.spec import estimate_spec
from shoal.ops.architectures import build_checkpoint, check_architecture
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness
from tests.support.models.checkpoints import (
    PROSE,
    TINY_VOCAB,
    assert_logprobs_match,
    edit_json,
    oracle_logprobs,
    tiny_checkpoint,
)
from tests.support.models.real import REAL_TRANSFORMERS_MODEL


@pytest.mark.parametrize(
    "kind", ["apertus", "falcon", "gemma3n_text", "granite_swa", "minicpm3", "opt", "phi", "phimoe", "diffllama"]
)
def test_an_architecture_matches_transformers_and_keeps_its_bits(kind):
    assert check_architecture(kind)[0] == "transformers"


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("gpt_neo", "attention interface"),
        ("minimax", "affect each other outside attention"),
        ("bart", "affect each other outside attention"),
        ("camembert", "logits differ"),
        ("inkling_text", "takes position_bias"),
        ("doge", "_Mask"),
        ("mamba", "has no num_attention_heads"),
    ],
)
def test_what_would_be_served_wrongly_is_refused(kind, cause):
    verdict, detail = check_architecture(kind)
    assert verdict == "refused" and cause in detail


@pytest.mark.long
def test_of_all_the_architectures_none_differs():
    verdicts = Counter(check_architecture(kind)[0] for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    assert not verdicts["differs"] and verdicts["transformers"] >= 60


def test_attention_in_chunks_is_refused_where_there_is_a_second(tmp_path, monkeypatch):
    monkeypatch.delitem(FAMILIES, "llama4_text")
    build_checkpoint("llama4_text", tmp_path)
    edit_json(tmp_path / "config.json", floor_scale=8192, attention_chunk_size=100)
    with pytest.raises(StartupError, match="neither causal nor a sliding window"):
        new_engine(tmp_path)
    assert not new_engine(tmp_path, max_model_len=100).model_config.spec.is_native


def test_a_nested_config_may_leave_out_its_defaults():
    spec = estimate_spec({"model_type": "gemma3", "text_config": {"hidden_size": 2560, "num_hidden_layers": 34}}, {})
    assert (spec.hidden_size, spec.num_kv_heads, spec.head_size, spec.max_positions) == (2560, 4, 256, 131072)


def test_a_rope_that_changes_with_length_is_served_only_where_it_does_not(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 128, "factor": 8.0}
    oracle = tiny_checkpoint(
        tmp_path, "olmo2", rope_parameters=rope | {"short_factor": [1.0] * 16, "long_factor": [5.0] * 16}
    )
    with pytest.raises(StartupError, match="RoPE that changes"):
        new_engine(tmp_path)
    request = Request("r", [*range(100)], SamplingParams(9, logprobs=0, prompt_logprobs=0))
    assert_logprobs_match(oracle, request.prompt, run_requests(new_engine(tmp_path, max_model_len=128), request)["r"])


def test_in_bfloat16(seeded):
    folder, oracle = seeded("olmoe")
    request = Request("r", [*range(200)], SamplingParams(0, prompt_logprobs=0))
    (output,) = run_requests(new_engine(folder, dtype="bfloat16"), request)["r"]
    actual = torch.tensor([score.logprob for score in output.prefill.prompt_logprobs])
    assert 1e-4 < (actual - oracle_logprobs(oracle, request.prompt, TINY_VOCAB)).abs().mean() < 0.06


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_on_the_triton_kernels(tmp_path):
    oracle = tiny_checkpoint(tmp_path, "olmo3", num_hidden_layers=1, sliding_window=8)
    request = Request("r", [*range(20)], SamplingParams(2, logprobs=0, prompt_logprobs=0))
    engine = new_engine(tmp_path, TritonBackend(torch.float32, "cpu"), **SMALL_SETTINGS)
    assert_logprobs_match(oracle, request.prompt, run_requests(engine, request)["r"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 64}, r"has shape \[.*but config.json implies"),
        ({"num_hidden_layers": 4}, "has no tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "tensors that the model lacks"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "a checkpoint's code is not run"),
        ({"model_type": "vit"}, "no causal language model"),
        ({"model_type": "telechat"}, "TeleChat2's names for its tensors"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, changes, cause):
    tiny_checkpoint(tmp_path, "olmo2")
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        new_engine(tmp_path)


def test_another_tasks_head_is_passed_over(tmp_path, caplog):
    oracle = tiny_checkpoint(tmp_path, "olmo2")
    weights = tmp_path / "model.safetensors"
    save_file(load_file(weights) | {"score.weight": torch.ones(2, 96)}, weights)
    request = Request("r", [*range(20)], SamplingParams(2, logprobs=0, prompt_logprobs=0))
    assert_logprobs_match(oracle, request.prompt, run_requests(new_engine(tmp_path), request)["r"])
    assert "score.weight" in caplog.text


def test_what_needs_a_native_model_is_refused(seeded):
    folder = str(seeded("olmo2")[0])
    for setting in ({"pipeline_parallel_size": 2}, {"convert": "embed"}, {"cpu_offload_gb": 1}):
        with pytest.raises(StartupError, match="needs a native model"):
            read_model_config(EngineConfig(model=folder, **setting))
    with pytest.raises(StartupError, match="need a native model"):
        convert_adapter({}, {}, read_model_config(EngineConfig(model=folder)), print)


@async_test
async def test_it_sleeps_and_takes_only_its_own_kind_from_a_folder(seeded, tmp_path):
    async with WeightUpdateHarness(seeded("olmo2")[0], tmp_path) as bench:
        new = tmp_path / "new"
        await bench.push(tiny_checkpoint(new, "olmo2", seed=1))
        before = bench.answer()
        await bench.apply_state(asleep=frozenset(["weights", "kv_cache"]))
        await bench.apply_state(asleep=frozenset())
        assert bench.answer() == before and list_checkpoint_files(bench.model_config, str(new), [str(tmp_path)])
        edit_json(new / "config.json", rms_norm_eps=0.5)
        with pytest.raises(RefusedError, match="rms_norm_eps differs"):
            list_checkpoint_files(bench.model_config, str(new), [str(tmp_path)])


def test_the_real_gpt_2():
    llm = shoal.LLM(REAL_TRANSFORMERS_MODEL)
    folder = download_model(REAL_TRANSFORMERS_MODEL)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(PROSE).input_ids[:600]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (scored,) = llm.generate(tokens, max_tokens=0, prompt_logprobs=0)
    distance = (torch.tensor(scored.prompt_logprobs) - oracle_logprobs(oracle, tokens)).abs().mean()
    print(f"{distance:.6f}")
    assert distance < 0.001
    expected = oracle.generate(torch.tensor([tokens[:20]]), max_new_tokens=20, do_sample=False)[0, 20:]
    assert llm.generate(tokens[:20], max_tokens=20, temperature=0)[0].token_ids == expected.tolist()
