"""Images in Gemma 3 and 4, whose tokens attend both ways. `test_families.py` takes both through a fleet."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.actors.weights.saved_state import matches_checkpoint
from shoal.api.errors import ApiError
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams
from shoal.models.config import read_model_config
from shoal.models.families.vision import VISION_FAMILIES
from shoal.ops.seeded.shapes import BOS, EOS, GEMMA4_E2B
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import SMALL_SETTINGS, WeightUpdateHarness, sample_output
from tests.support.marks import long
from tests.support.models.adapters import load_adapters, make_peft_model, store_adapter
from tests.support.models.checkpoints import assert_logprobs_match, edit_json
from tests.support.models.images import (
    IMAGE_TOKEN,
    VISION_VOCAB_SIZE,
    bind_images,
    hf_image_processor,
    image_request,
    noise_image,
    vision_checkpoint,
)

FIRST = noise_image(96, 72)
SECOND = noise_image(30, 70, seed=1)
SETTINGS = {"kv_cache_memory_bytes": 8 << 20, "max_num_seqs": 16, "max_model_len": 256}
GEMMAS = ["gemma3", "gemma4"]


def scored(request):
    return replace(request, sampling=replace(request.sampling, prompt_logprobs=0))


def answer(engine, request):
    return run_requests(engine, request)[request.id]


def geometry_of(folder, **settings):
    return read_model_config(EngineConfig(model=str(folder), **settings)).spec.vision.geometry


def test_an_image_gets_the_marks_that_its_processor_writes(seeded):
    gemma3 = image_request(seeded("gemma3")[0], FIRST).prompt
    assert gemma3 == [*b"user:[\n\n", BOS, *[IMAGE_TOKEN] * 49, EOS, *b"\n\n]"]
    gemma4 = image_request(seeded("gemma4")[0], FIRST).prompt
    assert gemma4 == [*b"user:[", BOS, *[IMAGE_TOKEN] * 63, EOS, *b"]"]


@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_gemma4_scales_an_image_as_its_processor_does(seeded, tmp_path, budget):
    folder = shutil.copytree(seeded("gemma4")[0], tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", max_soft_tokens=budget)
    geometry = geometry_of(folder)
    processor = hf_image_processor("gemma4", max_soft_tokens=budget)
    for size in [(1, 1), (64, 64), (140, 200), (333, 77), (3000, 2), (5, 1500), (700, 9)]:
        picture = noise_image(*size)
        expected = processor([picture], return_tensors="np", input_data_format="channels_first")
        (pixels,) = geometry.preprocess(picture, False)
        assert geometry.token_layout(size, False).tokens_per_run == expected["num_soft_tokens_per_image"][0]
        assert list(pixels.shape[:0:-1]) == (4 * expected["image_position_ids"][0].max(0) + 4).tolist()
        np.testing.assert_allclose(pixels[:, :4, :4].transpose(1, 2, 0).ravel(), expected["pixel_values"][0, 0], 1e-6)
    assert geometry.token_layout((70, 100), True).tokens_per_run == 70
    assert geometry_of(folder, max_image_tokens=200).max_tokens == min(budget, 140)


@pytest.mark.parametrize("family", GEMMAS)
def test_the_bits_do_not_depend_on_where_chunks_would_end(seeded, family):
    folder = seeded(family)[0]
    request = image_request(folder, "x" * 9, FIRST, SECOND)
    expected = output_bits(answer(new_engine(folder, **SETTINGS), request))
    engine = new_engine(folder, max_num_batched_tokens=1, speculative="ngram", **SETTINGS)
    assert engine.runner.capacity.rows == geometry_of(folder).max_tokens
    talker = Request("talker", [1], SamplingParams(12))  # it leaves too little room for an image in each step
    others = [replace(request, id=str(n), cache_salt=str(n), max_chunk_tokens=n) for n in (1, 30)]
    outputs = run_requests(engine, talker, request, *others)
    assert [output_bits(outputs[each.id]) for each in (request, *others)] == [expected] * 3


@pytest.mark.parametrize(("family", "length"), [("gemma3", 12), ("gemma4", 14)])
def test_a_prefix_hit_may_end_within_an_image_and_no_other_image_hits_it(seeded, family, length):
    folder = seeded(family)[0]
    request, other = (image_request(folder, "x" * length, picture) for picture in (FIRST, noise_image(96, 72, seed=2)))
    engine = new_engine(folder, **SETTINGS)
    cold, warm, missed = (answer(engine, each) for each in (request, request, other))
    assert warm[0].prefill.cached_tokens - 1 in request.images[0].runs[0][:-1]
    assert output_bits(cold) == output_bits(warm) != output_bits(missed)
    assert missed[0].prefill.cached_tokens <= request.images[0].run_starts[0]


def test_e2b_gives_an_image_its_per_layer_inputs_and_leaves_its_audio_tower_unread(tmp_path):
    text = GEMMA4_E2B | {"pad_token_id": 5}
    tower = {"use_clipped_linears": True, "standardize": False}
    model = vision_checkpoint(tmp_path, "gemma4", text_config=text, vision_config=tower)
    audio = {"model.audio_tower.output_proj.weight": torch.ones(4, 4), "model.embed_audio.x.weight": torch.ones(4)}
    save_file(load_file(tmp_path / "model.safetensors") | audio, tmp_path / "model.safetensors")
    request = scored(image_request(tmp_path, FIRST))
    outputs = answer(new_engine(tmp_path, max_num_batched_tokens=20, **SETTINGS), request)
    assert_logprobs_match(bind_images(model, [FIRST]), request.prompt, outputs, VISION_VOCAB_SIZE)


@long
def test_on_a_pipeline(seeded):
    folder, model = seeded("gemma4")
    request = scored(image_request(folder, FIRST))
    with RankProcesses(folder, pipeline_parallel_size=2, **SETTINGS) as ranks:
        outputs = ranks.run(request)[request.id]
    assert_logprobs_match(bind_images(model, [FIRST]), request.prompt, outputs, VISION_VOCAB_SIZE)


def test_an_adapter_of_the_whole_models_decoder(seeded, tmp_path):
    folder, model = seeded("gemma3")
    adapted = make_peft_model(model, tmp_path, target_modules=r".*language_model.*\.(q|v|down)_proj")
    engine = new_engine(folder, **SETTINGS)
    (adapter,) = load_adapters(engine, store_adapter(tmp_path, folder))
    request = replace(scored(image_request(folder, FIRST)), adapter=adapter)
    assert_logprobs_match(bind_images(adapted, [FIRST]), request.prompt, answer(engine, request), VISION_VOCAB_SIZE)


@pytest.mark.parametrize("family", GEMMAS)
def test_a_checkpoint_without_an_image_processor_serves_text(seeded, tmp_path, family):
    original, model = seeded(family)
    folder = shutil.copytree(original, tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    request = Request("r", list(range(60)), SamplingParams(4, logprobs=1, prompt_logprobs=0, temperature=0))
    assert_logprobs_match(model, request.prompt, answer(new_engine(folder, **SETTINGS), request), VISION_VOCAB_SIZE)
    with pytest.raises(ApiError, match="takes no images"):
        image_request(folder, FIRST)


def test_sparse_attention_is_refused(seeded):
    with pytest.raises(StartupError, match="attend both ways"):
        read_model_config(EngineConfig(model=str(seeded("gemma3")[0]), sparse_attention="esa"))


def published_gemma3(folder, seed):
    """Saves Gemma 3 under the names that transformers 4 wrote, with its tied head too, and returns its tensors."""
    vision_checkpoint(folder, "gemma3", seed)
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    tensors["language_model.lm_head.weight"] = tensors["language_model.model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


@async_test
async def test_weights_that_were_pushed_to_gemma3_on_the_transformers_backend_carry_over(tmp_path, monkeypatch):
    first, second, third = (tmp_path / name for name in ("first", "second", "third"))
    published_gemma3(first, seed=0)
    pushed = published_gemma3(second, seed=1)
    with monkeypatch.context() as earlier_release:
        earlier_release.delitem(VISION_FAMILIES, "gemma3")
        async with WeightUpdateHarness(first, tmp_path) as old:
            assert not old.model_config.spec.is_native
            await old.push(pushed)
        old.weight_store.close_store()

    async with WeightUpdateHarness(first, tmp_path) as new:
        store = new.weight_store
        store.verify_against_checkpoint(new.config)
        assert matches_checkpoint(store.folder, first) and matches_checkpoint(store.folder, second)
        expected = sample_output(new_engine(second, **SMALL_SETTINGS))
        assert sample_output(Engine(store.config_for_current(new.config))) == expected
        await new.apply_state(manifest=store.state.current.manifest)
        assert new.answer() == expected

        names = ["language_model.model.norm.weight", "vision_tower.vision_model.post_layernorm.weight"]
        changed = {name: -pushed[name] for name in names}
        await new.push(changed)
        save_file(pushed | changed, shutil.copytree(second, third) / "model.safetensors")
        assert expected != new.answer() == sample_output(new_engine(third, **SMALL_SETTINGS))
        assert matches_checkpoint(store.folder, third)
