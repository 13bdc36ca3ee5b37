"""Pictures, and small seeded checkpoints that see them."""

import base64
import copy
import io
import json
from pathlib import Path

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer

from shoal.api.frontend import Frontend
from shoal.configs.settings import model_settings
from shoal.models.card import read_card
from tests.support.checkpoints import HYBRIDS, TINY_SHAPE, TINY_VOCAB, edit_json, save_seeded

IMAGE_TOKEN, SEEING_VOCAB = TINY_VOCAB, TINY_VOCAB + 1
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '[<image>]' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}"
)

_TILES = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}
_SIGLIP = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
_SMOL = {"vision_config": _SIGLIP | {"image_size": 48, "patch_size": 8}, "scale_factor": 2, "pad_token_id": None}
_GRID = {"patch_size": 6, "min_pixels": 24 * 24, "max_pixels": 144 * 144}
_TOWER = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_heads": 2,
    "patch_size": 6,
    "out_hidden_size": 96,
}
_TOWER_3 = _TOWER | {"num_position_embeddings": 36}


def _sections(*lengths, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": list(lengths)} | others}


_QWEN_3_5 = _sections(2, 1, 1, partial_rotary_factor=0.25)
SEEING = {
    "idefics3": _SMOL | {"text_config": {"model_type": "llama"}},
    "smolvlm": _SMOL | {"text_config": {"model_type": "llama"}},
    "qwen2_5_vl": {
        "vision_config": _TOWER | {"window_size": 36, "fullatt_block_indexes": [1]},
        "text_config": _sections(2, 3, 3) | {"head_dim": 16},
        "tie_word_embeddings": True,
    },
    "qwen3_vl": {"vision_config": _TOWER_3 | {"deepstack_visual_indexes": [0, 1]}, "text_config": _sections(6, 5, 5)},
    "qwen3_vl_moe": {
        "vision_config": _TOWER_3 | {"deepstack_visual_indexes": [1]},
        "text_config": _sections(6, 5, 5) | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 80},
    },
    "qwen3_5": {"vision_config": _TOWER_3, "text_config": HYBRIDS["qwen3_5_text"] | _QWEN_3_5},
    "qwen3_5_moe": {"vision_config": _TOWER_3, "text_config": HYBRIDS["qwen3_5_moe_text"] | _QWEN_3_5},
}


def seeing_checkpoint(folder, family, seed=0):
    folder, own = Path(folder), copy.deepcopy(SEEING[family])
    own["text_config"] = TINY_SHAPE | {"pad_token_id": None} | own["text_config"]
    config = transformers.AutoConfig.for_model(family, image_token_id=IMAGE_TOKEN, **own)
    model = save_seeded(folder, config, "AutoModelForImageTextToText", seed)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    (folder / "preprocessor_config.json").write_text(json.dumps(_GRID if "qwen" in family else _TILES))
    return model


def processor(family, **settings):
    if "qwen" in family:
        return transformers.Qwen2VLImageProcessorPil(**_GRID | settings)
    return transformers.Idefics3ImageProcessorPil(**_TILES | settings)


def seeing(model, pictures):
    """An oracle that takes only tokens, in which it finds those pictures."""
    given = dict(processor(family := model.config.model_type)(pictures, return_tensors="pt"))

    def oracle(tokens, **options):
        kinds = {"mm_token_type_ids": (tokens == IMAGE_TOKEN).int()} if "qwen" in family else {}
        return model(input_ids=tokens, **given, **kinds, **options)

    return oracle


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def as_file(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(picture):
    file = picture if isinstance(picture, bytes) else as_file(picture)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def message(*parts, **options):
    """Of texts, and of pictures, files or URLs."""

    def part(given):
        if isinstance(given, str) and not given.startswith(("http", "data:", "file:")):
            return {"type": "text", "text": given}
        return {
            "type": "image_url",
            "image_url": {"url": given if isinstance(given, str) else data_url(given)} | options,
        }

    return [{"role": "user", "content": list(map(part, parts))}]


def new_frontend(folder, **settings):
    checked = model_settings({"model": str(folder)} | settings)
    return Frontend(checked, read_card(checked))


def asking(folder, *parts):
    """The request of a chat with one message."""
    body = {
        "messages": message(*parts),
        "max_tokens": 8,
        "seed": 1,
        "logprobs": True,
        "logit_bias": {IMAGE_TOKEN: -100},
    }
    return new_frontend(folder).chat(body).requests()[0]
