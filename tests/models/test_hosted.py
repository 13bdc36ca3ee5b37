"""Models that transformers runs. `test_families.py` takes some through all that a fleet does."""

from collections import Counter

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shoal
from shoal.actors.weights.folders import list_allowed
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import RefusedError, StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.cuda.backend import TritonBackend
from shoal.models.card import read_card
from shoal.models.hosted.outline import read_outline
from shoal.models.hub import locate
from shoal.models.peft_format import convert_adapter
from shoal.ops.architectures import build, judge
from tests.support.checkpoints import PROSE, TINY_VOCAB, assert_scored_as, edit_json, oracle_logprobs, tiny_checkpoint
from tests.support.engines import new_engine, run
from tests.support.holders import SMALL, Bench
from tests.support.lanes import scene
from tests.support.real import REAL_HOSTED


@pytest.mark.parametrize(
    "kind", ["apertus", "falcon", "gemma3n_text", "granite_swa", "minicpm3", "opt", "phi", "phimoe", "diffllama"]
)
def test_an_architecture_matches_transformers_and_keeps_its_bits(kind):
    assert judge(kind)[0] == "hosted"


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("gpt_neo", "attention interface"),
        ("minimax", "affect each other outside attention"),
        ("bart", "affect each other outside attention"),
        ("camembert", "logits differ"),
        ("llama4_text", "scales its queries by their rows"),
        ("inkling_text", "takes position_bias"),
        ("doge", "_Mask"),
        ("mamba", "has no num_attention_heads"),
    ],
)
def test_what_would_be_served_wrongly_is_refused(kind, cause):
    verdict, detail = judge(kind)
    assert verdict == "refused" and cause in detail


@pytest.mark.long
def test_of_all_the_architectures_none_differs():
    verdicts = Counter(judge(kind)[0] for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    assert not verdicts["differs"] and verdicts["hosted"] >= 60


def test_attention_in_chunks_is_refused_where_there_is_a_second(tmp_path):
    build("llama4_text", tmp_path)
    edit_json(tmp_path / "config.json", floor_scale=8192, attention_chunk_size=100)
    with pytest.raises(StartupError, match="neither causal nor a sliding window"):
        new_engine(tmp_path)
    assert new_engine(tmp_path, max_model_len=100).card.spec.hosted


def test_a_nested_config_may_leave_out_its_defaults():
    spec = read_outline({"model_type": "gemma3", "text_config": {"hidden_size": 2560, "num_hidden_layers": 34}}, {})
    assert (spec.width, spec.kv_heads, spec.head_size, spec.max_positions) == (2560, 4, 256, 131072)


def test_a_rope_that_changes_with_length_is_served_only_where_it_does_not(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 128, "factor": 8.0}
    oracle = tiny_checkpoint(
        tmp_path, "olmo2", rope_parameters=rope | {"short_factor": [1.0] * 16, "long_factor": [5.0] * 16}
    )
    with pytest.raises(StartupError, match="RoPE that changes"):
        new_engine(tmp_path)
    asked = Request("r", [*range(100)], SamplingParams(9, logprobs=0, prompt_logprobs=0))
    assert_scored_as(oracle, asked.prompt, run(new_engine(tmp_path, max_model_len=128), asked)["r"])


def test_in_bfloat16(seeded):
    (folder, oracle), asked = seeded("olmoe"), Request("r", [*range(200)], SamplingParams(0, prompt_logprobs=0))
    (output,) = run(new_engine(folder, dtype="bfloat16"), asked)["r"]
    ours = torch.tensor([score.logprob for score in output.start.prompt_scores])
    assert 1e-4 < (ours - oracle_logprobs(oracle, asked.prompt, TINY_VOCAB)).abs().mean() < 0.06


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_on_the_triton_kernels(tmp_path):
    oracle = tiny_checkpoint(tmp_path, "olmo3", num_hidden_layers=1, sliding_window=8)
    asked = Request("r", [*range(20)], SamplingParams(2, logprobs=0, prompt_logprobs=0))
    engine = new_engine(tmp_path, TritonBackend(torch.float32, "cpu"), **SMALL)
    assert_scored_as(oracle, asked.prompt, run(engine, asked)["r"])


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


def test_what_needs_a_native_model_is_refused(seeded):
    folder = str(seeded("olmo2")[0])
    for setting in ({"pipeline_parallel_size": 2}, {"convert": "embed"}, {"cpu_offload_gb": 1}):
        with pytest.raises(StartupError, match="needs a native model"):
            read_card(EngineConfig(model=folder, **setting))
    with pytest.raises(StartupError, match="need a native model"):
        convert_adapter({}, {}, read_card(EngineConfig(model=folder)), print)


@scene
async def test_it_sleeps_and_takes_only_its_own_kind_from_a_folder(seeded, tmp_path):
    async with Bench(seeded("olmo2")[0], tmp_path) as bench:
        await bench.push(tiny_checkpoint(new := tmp_path / "new", "olmo2", seed=1))
        before = bench.answer()
        await bench.take(asleep=frozenset(["weights", "kv_cache"]))
        await bench.take(asleep=frozenset())
        assert bench.answer() == before and list_allowed(bench.card, str(new), [str(tmp_path)])
        edit_json(new / "config.json", rms_norm_eps=0.5)
        with pytest.raises(RefusedError, match="rms_norm_eps differs"):
            list_allowed(bench.card, str(new), [str(tmp_path)])


def test_the_real_gpt_2():
    llm, folder = shoal.LLM(REAL_HOSTED), locate(REAL_HOSTED)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(PROSE).input_ids[:600]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (scored,) = llm.generate(tokens, max_tokens=0, prompt_logprobs=0)
    distance = (torch.tensor(scored.prompt_logprobs) - oracle_logprobs(oracle, tokens)).abs().mean()
    print(f"{distance:.6f}")
    assert distance < 0.001
    expected = oracle.generate(torch.tensor([tokens[:20]]), max_new_tokens=20, do_sample=False)[0, 20:]
    assert llm.generate(tokens[:20], max_tokens=20, temperature=0)[0].token_ids == expected.tolist()
