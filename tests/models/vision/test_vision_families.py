"""What sets Mistral 3, Kimi K2.5, GLM-4.1V and Llama 4 apart: their processors and their published forms."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shoal.configs.errors import StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.families import read_spec
from shoal.models.families.vision import VISION_FAMILIES
from shoal.models.families.vision.family import ProcessorSettings
from shoal.models.families.vision.qwen import patches_by_cell
from shoal.models.spec import QueryScaleSpec
from shoal.ops.seeded.checkpoints import oracle_logprobs
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.weight_updates import WeightUpdateHarness
from tests.support.models.adapters import load_adapters, make_peft_model, store_adapter
from tests.support.models.checkpoints import assert_logprobs_match, edit_json, logprobs_of, tiny_checkpoint
from tests.support.models.images import (
    VISION_VOCAB_SIZE,
    bind_images,
    hf_image_processor,
    image_request,
    new_frontend,
    noise_image,
    user_messages,
    vision_checkpoint,
)
from tests.support.models.quantized import quant_formats, quantize_checkpoint

PICTURE = noise_image(70, 40)
SMALL = {"kv_cache_memory_bytes": 8 << 20, "max_num_seqs": 4, "max_model_len": 320}
_RANDOM = random.Random(0)
SIZES = [(1, 1), (48, 48), (96, 96), (190, 2), (3, 250)]
SIZES += [(_RANDOM.randint(3, 250), _RANDOM.randint(3, 250)) for _ in range(40)]


def geometry_of(folder):
    return new_frontend(folder).model_config.spec.vision.geometry


def assert_matches(engine, folder, model, tolerance=3e-4, **changes):
    request = image_request(folder, "a", PICTURE)
    request = replace(request, sampling=replace(request.sampling, prompt_logprobs=0), **changes)
    outputs = run_requests(engine, request)[request.id]
    tokens = request.prompt + [output.token for output in outputs]
    expected = oracle_logprobs(bind_images(model, [PICTURE]), tokens, VISION_VOCAB_SIZE)
    torch.testing.assert_close(logprobs_of(outputs), expected, atol=tolerance, rtol=0)


def test_mistral_has_the_pixels_and_the_prompt_of_its_processor(seeded):
    folder = seeded("mistral3")[0]
    frontend = new_frontend(folder)
    geometry = frontend.model_config.spec.vision.geometry
    for size in SIZES:
        picture = noise_image(*size)
        expected = hf_image_processor("mistral3")([picture], return_tensors="np")
        np.testing.assert_allclose(geometry.preprocess(picture, False), expected.pixel_values, atol=1e-6)
        rows, columns = expected.image_sizes[0] // 16
        # PixtralProcessor, which needs torchvision, writes this.
        text = "[IMG_BREAK]".join(["<image>" * columns] * rows) + "[IMG_END]"
        (request,) = frontend.prepare_chat({"messages": user_messages(picture)}).requests()
        assert frontend.model_config.tokenizer.decode(request.prompt, False) == f"user:[{text}]"


def test_glm_has_the_pixels_and_the_grid_of_its_processor(seeded):
    geometry = geometry_of(seeded("glm4v")[0])
    for size in SIZES:
        picture = noise_image(*size)
        expected = hf_image_processor("glm4v")([picture], return_tensors="pt")
        patches, grid = patches_by_cell(torch.from_numpy(geometry.preprocess(picture, False)[0]), 6, 2, 2)
        torch.testing.assert_close(patches, expected.pixel_values, atol=1e-6, rtol=0)
        layout = geometry.token_layout(size, False)
        assert expected.image_grid_thw.tolist() == [grid]
        assert (4 * layout.tokens_per_run, 2 * layout.num_columns) == (len(patches), grid[2])


@pytest.mark.parametrize(
    ("size", "padded", "num_tokens"),
    [
        ((1, 1), (28, 28), 1),
        ((640, 480), (644, 504), 414),
        ((4032, 3024), (2072, 1568), 4144),
        ((9000, 30), (7168, 28), 256),
    ],
)
def test_kimi_pads_with_black_to_the_sizes_recorded_from_its_processor(size, padded, num_tokens):
    published = {"media_proc_cfg": {"in_patch_limit": 16384, "patch_limit_on_one_side": 512, "merge_kernel_size": 2}}
    geometry = VISION_FAMILIES["kimi_k25"].geometry({}, ProcessorSettings(published, {}))
    (pixels,) = geometry.preprocess(noise_image(1, 1).point(lambda _: 255).resize(size), False)
    assert pixels.shape[:0:-1] == padded and geometry.token_layout(size, False).tokens_per_run == num_tokens
    assert (pixels[0, 0, 0], pixels[0, -1, -1]) == (1, -1)


@pytest.mark.parametrize(
    ("size", "fills", "rows", "columns"),
    [((640, 480), False, 2, 2), ((640, 480), True, 3, 4), ((100, 900), False, 3, 1), ((4032, 3024), False, 3, 4)],
)
def test_llama4_takes_the_canvases_recorded_from_its_processor(size, fills, rows, columns):
    settings = ProcessorSettings({"resize_to_max_canvas": fills}, {})
    layout = (
        VISION_FAMILIES["llama4"].geometry({"vision_config": {"image_size": 336}}, settings).token_layout(size, False)
    )
    row = "<|tile_x_separator|>".join("P" * columns) + "<|tile_y_separator|>"
    assert layout.placeholder.format("P") == f"<|image_start|>{row * rows}<|image|>P<|image_end|>"
    assert (layout.num_runs, layout.tokens_per_run) == (rows * columns + 1, 144)


def test_llama4_normalizes_in_bfloat16_and_pads_with_black(seeded):
    picture = noise_image(96, 40)
    left, right, whole = geometry_of(seeded("llama4")[0]).preprocess(picture, False)
    canvas = torch.zeros(3, 48, 96, dtype=torch.bfloat16)
    canvas[:, :40] = torch.tensor(np.asarray(picture)).permute(2, 0, 1)
    assert np.array_equal(np.concatenate([left, right], 2), ((canvas * (1 / 255) - 0.5) / 0.5).float())
    assert whole[:, -1].max() > -1


@pytest.mark.parametrize("family", ["mistral3", "kimi_k25", "glm4v", "llama4"])
def test_a_token_limit_holds(seeded, family):
    usual = geometry_of(seeded(family)[0])
    limited = usual.with_token_limit(20)
    counts = [
        layout.num_runs * layout.tokens_per_run
        for layout in (geometry.token_layout((200, 170), False) for geometry in (usual, limited))
    ]
    assert counts[0] > 20 >= counts[1] >= 9


@pytest.mark.parametrize(("scheme", "tolerance"), [("W4A16", 0.005), ("NVFP4A16", 0.05)])  # its library rounds
def test_kimi_as_published_with_its_own_keys_and_a_quantized_decoder(seeded, tmp_path, monkeypatch, scheme, tolerance):
    plain = tmp_path / "plain"
    packed = tmp_path / "packed"
    shutil.copytree(seeded("kimi_k25")[0], plain)
    tensors = load_file(plain / "model.safetensors")
    assert "vision_tower.encoder.blocks.1.wqkv.bias" in tensors
    quantized = {name: tensors.pop(name).clone() for name in list(tensors) if ".experts." in name}
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(quantized, plain / "model.safetensors")
    save_file(tensors | quantize_checkpoint(plain, packed, scheme), plain / "model.safetensors", {"format": "pt"})
    stored = {name: tensor.clone() for name, tensor in load_file(packed / "model.safetensors").items()}
    save_file(tensors | stored, packed / "model.safetensors")

    saved = json.loads((packed / "config.json").read_text())
    tower = saved["vision_config"]
    published = {f"vt_{key}": tower[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")}
    published |= {"vt_num_hidden_layers": 2, "init_pos_emb_height": 6, "init_pos_emb_width": 6, "patch_size": 6}
    config = {
        "model_type": "kimi_k25",
        "dtype": "float32",
        "media_placeholder_token_id": saved["image_token_id"],
        "tie_word_embeddings": False,
        "vision_config": published | {"mm_hidden_size": 48, "model_type": "", "merge_type": "sd2_tpool"},
        "text_config": saved["text_config"]
        | {"model_type": "kimi_k2", "quantization_config": saved["quantization_config"]},
    }
    (packed / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(QuantFormat, "quantizes_activations", False)
    engine = new_engine(packed, ReferenceBackend(torch.float32), **SMALL)
    assert quant_formats(engine.runner.model)
    assert_matches(engine, packed, transformers.AutoModelForImageTextToText.from_pretrained(plain), tolerance)


def test_kimi_as_transformers_saves_it(seeded, tmp_path):
    folder, model = seeded("kimi_k25")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for original_format in (True, False):
        model.save_pretrained(tmp_path, save_original_format=original_format)
        assert_matches(new_engine(tmp_path, **SMALL), tmp_path, model)


@async_test
async def test_a_trainer_pushes_kimis_tower_with_its_queries_and_keys_apart(seeded, tmp_path):
    folder = seeded("kimi_k25")[0]
    request = image_request(folder, PICTURE)
    new = vision_checkpoint(tmp_path / "new", "kimi_k25", seed=1)
    async with WeightUpdateHarness(folder, tmp_path) as bench:
        sent = {}
        await bench.push(new, sent=sent)
        name = "model.vision_tower.layers.1.attn.k_proj.weight"
        new.get_parameter(name).data[3] += 1
        await bench.push({name: new.get_parameter(name).data}, sent=sent)
        new.save_pretrained(tmp_path / "new")
        pushed, fresh = (
            run_requests(engine, request)[request.id] for engine in (bench.engine, new_engine(tmp_path / "new"))
        )
        assert output_bits(pushed) == output_bits(fresh)


def test_an_adapter_under_transformers_names_fits_a_checkpoint_under_the_published_ones(seeded, tmp_path):
    folder, model = seeded("mistral3")
    oracle = make_peft_model(model, tmp_path, target_modules=r".*language_model.*q_proj|lm_head")
    engine = new_engine(folder, **SMALL)
    (adapter,) = load_adapters(engine, store_adapter(tmp_path, folder))
    assert_matches(engine, folder, oracle, adapter=adapter)


@pytest.mark.parametrize("family", ["ministral3", "mistral4"])
def test_mistral_in_fp8_with_a_static_scale_for_each_matrix(tmp_path, family):
    model = tiny_checkpoint(tmp_path, family)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith(("_proj", "_proj.weight"))]:
        weight = tensors[name]
        is_stack = weight.dim() == 3
        scale = weight.abs().amax((-2, -1), keepdim=is_stack) / 448
        tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
        weight.copy_(tensors[name].float() * scale)
        tensors[f"{name}_scale_inv"] = scale
        tensors[f"{name}_activation_scale" if is_stack else name.replace("weight", "activation_scale")] = scale.clone()
    save_file(tensors, tmp_path / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_json(tmp_path / "config.json", quantization_config=scheme)
    engine = new_engine(tmp_path, **SMALL)
    request = Request("r", list(range(140)), SamplingParams(2, prompt_logprobs=0, logprobs=0))
    assert quant_formats(engine.runner.model)
    assert_logprobs_match(model, request.prompt, run_requests(engine, request)["r"])


@pytest.mark.parametrize("family", ["ministral3", "mistral4"])
def test_mistrals_defaults_are_those_of_transformers(family):
    full = transformers.AutoConfig.for_model(family).to_dict()
    sizes = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    spec, expected = (read_spec(config) for config in ({key: full[key] for key in sizes}, full))
    assert replace(spec, rope={}) == replace(expected, rope={}) and spec.rope.items() <= expected.rope.items()
    assert spec.layers[0].query_scale == QueryScaleSpec(0.1, 16384 if family == "ministral3" else 8192)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mistral3", "vision_feature_layer": -2}, "vision_feature_layer"),
        ({"model_type": "kimi_k25", "vision_config": {"mm_projector_type": "mlp"}}, "mm_projector_type"),
    ],
)
def test_a_tower_that_would_run_otherwise_is_refused(config, cause):
    with pytest.raises(StartupError, match=cause):
        read_spec(config)
