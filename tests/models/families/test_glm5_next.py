"""What is special to `glm5_next`, beyond what `test_families.py` asks of every family."""

import copy
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.config import read_model_config
from shoal.models.families import read_spec
from shoal.models.families.vision.qwen import patches_by_cell
from shoal.ops.seeded.draft_heads import randomize_weights
from shoal.ops.seeded.shapes import FAMILY_SHAPES
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.rank_processes import RankProcesses
from tests.support.marks import long
from tests.support.models.checkpoints import (
    TINY_SHAPE,
    TINY_VOCAB,
    assert_logprobs_match,
    edit_json,
    logprobs_of,
    tiny_checkpoint,
)
from tests.support.models.images import hf_image_processor, noise_image
from tests.support.models.quantized import quant_formats, quantize_checkpoint

TEXT = "glm5_next_text"
PROMPT = random.Random(0).choices(range(256), k=70)  # longer than the 44 keys that the indexer chooses
SCORED = Request("r", PROMPT, SamplingParams(6, seed=1, logprobs=0, prompt_logprobs=0))
SMALL = {"max_num_batched_tokens": 49, "max_num_seqs": 8, "max_model_len": 128, "kv_cache_memory_bytes": 8 << 20}


def test_pools_of_a_whole_page_and_a_shared_indexer(tmp_path):
    layers = {"layer_types": ["linear_attention", "full_attention", "full_attention"], "index_topk_pattern": "SFS"}
    oracle = tiny_checkpoint(tmp_path, TEXT, index_kpool=16, index_topk=32, attention_bias=True, **layers)
    assert_logprobs_match(oracle, PROMPT, run_requests(new_engine(tmp_path, **SMALL), SCORED)["r"])


def test_a_checkpoint_with_the_names_that_transformers_has_in_memory(tmp_path):
    oracle = tiny_checkpoint(tmp_path, TEXT)
    assert any(name.endswith("q_conv1d.weight") for name in load_file(tmp_path / "model.safetensors"))
    save_file(oracle.state_dict(), tmp_path / "model.safetensors")
    assert_logprobs_match(oracle, PROMPT, run_requests(new_engine(tmp_path, **SMALL), SCORED)["r"])


def test_in_the_published_block_fp8_on_the_reference_backend(tmp_path, monkeypatch):
    oracle = tiny_checkpoint(tmp_path / "plain", TEXT, intermediate_size=96, moe_intermediate_size=96, q_lora_rank=96)
    dequantized = quantize_checkpoint(tmp_path / "plain", tmp_path / "packed", "fp8")
    oracle = type(oracle).from_pretrained(None, config=oracle.config, state_dict=dequantized, dtype=torch.float32)
    monkeypatch.setattr(QuantFormat, "quantizes_activations", False)
    engine = new_engine(tmp_path / "packed", ReferenceBackend(torch.float32), **SMALL)
    assert {quant_format.kind for quant_format in quant_formats(engine.runner.model)} == {"fp8"}
    assert_logprobs_match(oracle, PROMPT, run_requests(engine, SCORED)["r"])


def test_the_estimated_sizes_are_those_that_are_loaded(seeded):
    folder, oracle = seeded(TEXT)
    model = new_engine(folder, **SMALL).runner.model
    matrices = [weight for name, weight in oracle.named_parameters() if weight.dim() > 1 and "conv1d" not in name]
    assert model.shard.num_params == pytest.approx(sum(weight.numel() for weight in matrices), rel=0.003)
    assert model.shard.kv_elements_per_token(False) == sum(cache.size for cache in model.cache_specs[0].values())


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"kv_cache_dtype": "int8"}], ids=str)
def test_coarser_numbers_stay_close_and_keep_their_bits_in_chunks(seeded, settings):
    folder, _ = seeded(TEXT)
    exact, whole, chunked = (
        run_requests(new_engine(folder, **SMALL | own), SCORED)["r"]
        for own in ({}, settings | {"max_num_batched_tokens": 128}, settings)
    )
    assert output_bits(whole) == output_bits(chunked)
    assert 0 < (logprobs_of(whole) - logprobs_of(exact))[: len(PROMPT) - 1].abs().median() < 0.05


@pytest.mark.parametrize(
    "layout", [long({"pipeline_parallel_size": 2}), long({"tensor_parallel_size": 2, "enable_expert_parallel": True})]
)
def test_other_layouts(seeded, layout):
    folder, oracle = seeded(TEXT)
    with RankProcesses(folder, **SMALL, **layout) as ranks:
        assert_logprobs_match(oracle, PROMPT, ranks.run(SCORED)["r"])


def add_mtp_head(target, folder):
    """Adds the published kind of head, whose layer has one residual stream. Returns its logits for a first draft."""
    decoder = target.model.language_model
    layer = copy.deepcopy(decoder.layers[1])
    head = nn.Module()
    head.enorm, head.hnorm = (randomize_weights(copy.deepcopy(decoder.norm)) for _ in range(2))
    head.shared_head = nn.ModuleDict({"norm": randomize_weights(copy.deepcopy(decoder.norm))})
    head.eh_proj = randomize_weights(nn.Linear(2 * TINY_SHAPE["hidden_size"], TINY_SHAPE["hidden_size"], bias=False))
    tensors = load_file(folder / "model.safetensors")
    added = {f"model.language_model.layers.3.{name}": tensor for name, tensor in head.state_dict().items()}
    for name, tensor in tensors.items():
        if ".layers.1." in name and ".hc_" not in name:
            added[name.replace(".layers.1.", ".layers.3.")] = tensor.clone()
    save_file(tensors | added, folder / "model.safetensors")
    edit_json(folder / "config.json", num_nextn_predict_layers=1)

    @torch.no_grad()
    def logits(tokens):
        tokens = torch.tensor([tokens])
        features = decoder(tokens[:, :-1], use_cache=False).last_hidden_state
        hidden = head.eh_proj(torch.cat([head.enorm(decoder.embed_tokens(tokens[:, 1:])), head.hnorm(features)], -1))
        token_counts = torch.arange(tokens.shape[1])[None]  # the mask that transformers' indexer takes
        hidden += layer.self_attn(layer.input_layernorm(hidden), token_counts)[0]
        hidden += layer.mlp(layer.post_attention_layernorm(hidden))
        return target.lm_head(head.shared_head.norm(hidden))[0, -1, :TINY_VOCAB]

    return logits


def test_its_multi_token_head_drafts_as_defined_and_changes_no_output(tmp_path, monkeypatch):
    definition = add_mtp_head(tiny_checkpoint(tmp_path, TEXT), tmp_path)
    request = Request("r", PROMPT, SamplingParams(24, seed=2, logprobs=0, logit_bias={7: 30, 9: 30}))
    engine = new_engine(tmp_path, speculative="mtp", speculative_length="fixed", num_speculative_tokens=3, **SMALL)
    sample = engine.runner.drafter._sample
    first_drafts = []

    def spy(tips, logits):
        (tip,) = tips
        if not tip.draft.parent:
            first_drafts.append((tip.tokens.tolist(), logits[0].clone()))
        return sample(tips, logits)

    monkeypatch.setattr(engine.runner.drafter, "_sample", spy)
    drafted = run_requests(engine, request)["r"]
    assert output_bits(drafted) == output_bits(run_requests(new_engine(tmp_path, **SMALL), request)["r"])
    assert engine.stats().drafts.num_draft_tokens > engine.stats().drafts.num_accepted_tokens > 0
    assert len(first_drafts) > 3
    for tokens, logits in first_drafts[-3:]:
        torch.testing.assert_close(logits, definition(tokens), atol=2e-3, rtol=0)


@pytest.mark.parametrize("size", [(48, 60), (50, 61), (7, 9), (47, 47), (130, 95), (900, 13), (5, 700), (2000, 3)])
def test_an_image_is_scaled_and_padded_as_transformers_does_it(seeded, size):
    geometry = read_model_config(EngineConfig(model=str(seeded("glm5_next")[0]))).spec.vision.geometry
    image = noise_image(*size)
    expected = hf_image_processor("glm5_next")([image], return_tensors="pt")
    (pixels,) = geometry.preprocess(image, low_detail=False)
    patches, grid = patches_by_cell(torch.from_numpy(pixels), 6, 2, 2)
    assert [grid] == expected["image_grid_thw"].tolist()
    assert geometry.token_layout(size, low_detail=False).tokens_per_run == len(patches) // 4
    torch.testing.assert_close(patches, expected["pixel_values"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"qk_rope_head_dim": 16}, "no RoPE"),
        ({"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail"),
        ({"index_topk": 45}, "does not divide"),
        ({"linear_attn_config": {"gate_lower_bound": None, "safe_gate": False}}, "negative gate_lower_bound"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer type"),
    ],
)
def test_a_variant_that_would_change_the_answer_is_refused(changes, cause):
    with pytest.raises(StartupError, match=cause):
        read_spec(TINY_SHAPE | FAMILY_SHAPES[TEXT] | {"model_type": TEXT} | changes)
