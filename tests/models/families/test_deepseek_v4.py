"""What is special to DeepSeek-V4: its published names, configs and quantizations, its cache and its draft head."""

import copy
import random
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from shoal.actors.weights.staging import StagedUpdate
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import RefusedError, StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.models.config import read_model_config
from shoal.models.families import read_spec
from shoal.ops.seeded.deepseek_v4 import published_tensors, quantize_as_published
from shoal.ops.seeded.draft_heads import randomize_weights
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import LocalFleet, async_test, collect_stream, wait_until
from tests.support.harness.rank_processes import RankProcesses
from tests.support.marks import long
from tests.support.models.adapters import load_adapters, make_peft_model, store_adapter
from tests.support.models.checkpoints import TINY_VOCAB, assert_logprobs_match, edit_json, logprobs_of, tiny_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

PROMPT = random.Random(0).choices(range(256), k=140)
SCORED = Request("r", PROMPT, SamplingParams(5, seed=1, logprobs=0, prompt_logprobs=0))
# Among few tokens a seeded head is often right. The output crosses the end of a heavy entry.
NARROW = Request("r", PROMPT[:115], SamplingParams(30, seed=2, logprobs=0, logit_bias={7: 30, 9: 30}))
SETTINGS = {"max_model_len": 192, "max_num_seqs": 8, "max_num_batched_tokens": 70, "kv_cache_memory_bytes": 16 << 20}
DRAFTING = SETTINGS | {"speculative": "mtp", "speculative_length": "fixed", "num_speculative_tokens": 3}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}


def run(folder, request=SCORED, backend=None, **settings):
    return run_requests(new_engine(folder, backend, **SETTINGS | settings), request)["r"]


def copy_with(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", **config)
    return folder


@pytest.fixture(scope="module")
def with_head(seeded, tmp_path_factory):
    """Gives a checkpoint with a multi-token head, and a function that computes the head's logits in transformers."""
    source, target = seeded("deepseek_v4")
    root = tmp_path_factory.mktemp("mtp")
    block = tiny_checkpoint(root / "block", "deepseek_v4", seed=2, num_hidden_layers=1, num_hash_layers=0).model
    size = target.config.hidden_size
    around = {name: randomize_weights(copy.deepcopy(block.norm)) for name in ("enorm", "hnorm")}
    around |= {name: randomize_weights(nn.Linear(size, size, bias=False)) for name in ("e_proj", "h_proj")}
    head = {name.removeprefix("layers.0."): tensor for name, tensor in published_tensors(block.state_dict()).items()}
    head["emb.tok_emb.weight"] = head.pop("embed.weight")
    head |= {f"{name}.weight": module.weight.detach() for name, module in around.items()}
    tensors = load_file(source / "model.safetensors") | {f"mtp.0.{name}": tensor for name, tensor in head.items()}

    def run_streams(model, first=None, **inputs):
        """Returns a model's last streams and its normed output. `first` replaces its first streams."""
        seen = []
        with (
            model.hc_head.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
            model.layers[0].register_forward_pre_hook(lambda _, args: None if first is None else (first,)),
        ):
            output = model(**inputs, use_cache=False).last_hidden_state
        return seen[0], output

    @torch.no_grad()
    def logits(text, draft_tokens):
        features, _ = run_streams(target.model, input_ids=torch.tensor([text[:-1]]))
        for count in range(len(draft_tokens) + 1):
            embedded = target.model.embed_tokens(torch.tensor([text[1:] + draft_tokens[:count]]))
            token = around["e_proj"](around["enorm"](embedded))
            first = around["h_proj"](around["hnorm"](features)) + token[:, :, None]
            streams, output = run_streams(block, first, inputs_embeds=embedded)
            features = torch.cat([features, streams[:, -1:]], 1)
        return target.lm_head(output)[0, -1, :TINY_VOCAB]

    return copy_with(source, root / "target", tensors, num_nextn_predict_layers=1), logits


def test_transformers_reads_the_seeded_names_and_what_it_saves_is_served_alike(seeded, tmp_path):
    source, oracle = seeded("deepseek_v4")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    torch.testing.assert_close(loaded.state_dict(), oracle.state_dict(), atol=0, rtol=0)
    expected = output_bits(run(source))
    for original_format in (True, False):
        folder = shutil.copytree(source, tmp_path / str(original_format))
        loaded.save_pretrained(folder, save_original_format=original_format)
        assert output_bits(run(folder)) == expected


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"compress_rate_csa": 8, "compress_rate_hca": 24, "num_hash_layers": 0, "partial_rotary_factor": 0.25},
        {"rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}, "rope_theta": 500},
    ],
)
def test_a_config_means_what_transformers_makes_of_it(given):
    def meaning(config):
        spec = read_spec(config | {"model_type": "deepseek_v4"})
        return replace(spec, dtype="", rope=spec.rope | {"type": None})

    assert meaning(given) == meaning(transformers.DeepseekV4Config(**copy.deepcopy(given)).to_dict())


def test_sglangs_config_of_pro_gets_the_routing_scale_that_it_leaves_out():
    pro = {"model_type": "deepseek_ref", "hidden_size": 7168, "num_hidden_layers": 61}
    configs = (pro, pro | {"routed_scaling_factor": 2.0}, {"model_type": "deepseek_ref"})
    assert [read_spec(config).moe.routing.scale for config in configs] == [2.5, 2.0, 1.5]


@pytest.mark.parametrize("experts", ["fp4", "nvfp4", "fp8"])
def test_a_published_quantization_loads_with_its_head(with_head, tmp_path, experts):
    source, _ = with_head
    stored, weights = quantize_as_published(load_file(source / "model.safetensors"), experts)
    scheme = FP8 | ({"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4"} if experts == "nvfp4" else {})
    quantized = copy_with(source, tmp_path / "quantized", stored, quantization_config=scheme)
    engine = new_engine(quantized, **DRAFTING)
    assert {coding.kind for coding in engine.runner.model.expert_store.pool.codings} == {experts[-3:]}
    actual = logprobs_of(run_requests(engine, SCORED)["r"])[: len(PROMPT) - 1]

    def error_from(folder):
        return (logprobs_of(run(folder))[: len(actual)] - actual).abs().median()

    # Products with quantized weights round their inputs to 8 bits, so even the same weights leave an error.
    assert error_from(copy_with(source, tmp_path / "dequantized", weights)) < min(0.02, error_from(source) / 2)
    assert engine.stats().drafts.num_draft_tokens


def test_the_head_drafts_as_its_definition_does_and_changes_no_bit(with_head, monkeypatch):
    folder, definition = with_head
    engine = new_engine(folder, **DRAFTING)
    sample = engine.runner.drafter._sample
    seen = []

    def spy(seqs, logits):
        (seq,) = seqs
        seen.append((seq.tokens.tolist(), len((seq.draft.parent or seq).tokens), logits[0].clone()))
        return sample(seqs, logits)

    monkeypatch.setattr(engine.runner.drafter, "_sample", spy)
    quiet = output_bits(run(folder, NARROW))
    assert output_bits(run_requests(engine, NARROW)["r"]) == quiet
    assert engine.stats().drafts.num_draft_tokens > engine.stats().drafts.num_accepted_tokens > 5
    for tokens, num_real, logits in seen[-6:]:
        torch.testing.assert_close(logits, definition(tokens[:num_real], tokens[num_real:]), atol=2e-3, rtol=0)
    assert output_bits(run(folder, NARROW, PaddedCpuBackend(torch.float32), **DRAFTING)) == quiet


def test_the_main_pool_holds_only_entries_and_the_estimates_are_right(seeded):
    folder, oracle = seeded("deepseek_v4")
    runner = new_engine(folder, **SETTINGS).runner
    shard = runner.model.shard
    main_pool, hybrid_pool = runner.kv_memory.pools
    assert main_pool.page_bytes == 4 * (4 * (64 + 32) + 64) == 4 * 16 * shard.kv_elements_per_token(False)
    assert hybrid_pool.page_bytes == 4 * 16 * shard.kv_elements_per_token(True)
    assert shard.num_params == pytest.approx(oracle.num_parameters(), rel=0.03)


@pytest.mark.parametrize(
    "layout", [{"pipeline_parallel_size": 2}, long({"data_parallel_size": 2, "enable_expert_parallel": True})], ids=str
)
def test_streams_and_token_ids_reach_other_ranks(seeded, layout):
    folder, oracle = seeded("deepseek_ref")
    with RankProcesses(folder, **SETTINGS, **layout) as ranks:
        assert_logprobs_match(oracle, PROMPT, ranks.run(SCORED)["r"])


@async_test
async def test_both_caches_move_from_a_prefill_replica(seeded, patience):
    folder, _ = seeded("deepseek_v4")
    request = replace(NARROW, prompt=PROMPT, sampling=replace(NARROW.sampling, max_tokens=50))
    async with LocalFleet(folder, prefill_min_tokens=100, **SETTINGS) as site:
        site.pace = 0.1
        await site.add("prefill", prefills=True)
        decode = await site.add("decode")
        stream = site.gateway.open(request)
        await wait_until(lambda: site.gateway.replica_of(stream) == "decode")
        site.pace = 0
        assert output_bits(await collect_stream(stream)) == output_bits(run(folder, request))
        await site.idle()
        assert decode.engine_loop.stats.work.rows < len(PROMPT)


def test_an_adapter_matches_peft_unless_it_has_the_grouped_matrix(seeded, tmp_path):
    folder, base = seeded("deepseek_v4")
    modules = ["q_a_proj", "q_b_proj", "kv_proj", "gate_proj", "o_b_proj", "weights_proj"]
    oracle = make_peft_model(base, tmp_path / "good", target_modules=modules)
    engine = new_engine(folder, **SETTINGS)
    (adapter,) = load_adapters(engine, store_adapter(tmp_path / "good", folder))
    assert_logprobs_match(oracle, PROMPT, run_requests(engine, replace(SCORED, adapter=adapter))["r"])
    make_peft_model(base, tmp_path / "bad", target_modules=["o_a_proj"])
    with pytest.raises(StartupError, match="o_a_proj cannot be adapted"):
        store_adapter(tmp_path / "bad", folder)


def test_a_routing_table_must_name_experts_and_no_update_changes_it(seeded, tmp_path):
    source, _ = seeded("deepseek_v4")
    tensors = load_file(source / "model.safetensors")
    tensors["layers.0.ffn.gate.tid2eid"][5, 1] = 12
    with pytest.raises(StartupError, match="tid2eid must hold integers from 0 to 11"):
        new_engine(copy_with(source, tmp_path / "bad", tensors), **SETTINGS)
    update = StagedUpdate(tmp_path, read_model_config(EngineConfig(model=str(source))), "float32", {}, "stamp")
    update.add_file(shutil.copy(source / "model.safetensors", update.new_path()), "the same")
    with pytest.raises(RefusedError, match="cannot change a routing table"):
        update.add_file(shutil.copy(tmp_path / "bad/model.safetensors", update.new_path()), "another")


@pytest.mark.parametrize(
    ("config", "settings", "cause"),
    [
        ({}, {"kv_cache_dtype": "fp8"}, "compressed keys"),
        ({}, {"blend": True}, "keeps latents"),
        ({"compress_ratios": [0, 4, 64]}, {}, "only 0, 4 and 128"),
        ({"scoring_func": "relu"}, {}, "scoring_func"),
        ({"o_groups": 4}, {}, "o_groups"),
        ({"index_head_dim": 8}, {}, "index_head_dim"),
    ],
)
def test_refusals(seeded, tmp_path, config, settings, cause):
    folder = shutil.copytree(seeded("deepseek_v4")[0], tmp_path / "model")
    edit_json(folder / "config.json", **config)
    with pytest.raises(StartupError, match=cause):
        read_model_config(EngineConfig(model=str(folder), **settings))
