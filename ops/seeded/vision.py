"""Small seeded checkpoints of the families that take images, and images to give them."""

import copy
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor

from shoal.models.spec import HFConfig
from shoal.ops.seeded.checkpoints import edit_json, save_seeded
from shoal.ops.seeded.shapes import HYBRID_SHAPES, TINY_SHAPE, TINY_VOCAB

IMAGE_TOKEN = TINY_VOCAB
VISION_VOCAB_SIZE = TINY_VOCAB + 1
VISION_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '[<image>]' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}"
)

_TILES: HFConfig = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}
_SIGLIP: HFConfig = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
_SMOL: HFConfig = {
    "vision_config": _SIGLIP | {"image_size": 48, "patch_size": 8},
    "scale_factor": 2,
    "pad_token_id": None,
}
_GRID: HFConfig = {"patch_size": 6, "min_pixels": 24 * 24, "max_pixels": 144 * 144}
_QWEN_ENCODER: HFConfig = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_heads": 2,
    "patch_size": 6,
    "out_hidden_size": 96,
}
_QWEN3_ENCODER = _QWEN_ENCODER | {"num_position_embeddings": 36}


def _mrope_config(*lengths: int, **others: float) -> HFConfig:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": list(lengths)} | others}


_QWEN_3_5 = _mrope_config(2, 1, 1, partial_rotary_factor=0.25)
VISION_SHAPES: dict[str, HFConfig] = {
    "idefics3": _SMOL | {"text_config": {"model_type": "llama"}},
    "smolvlm": _SMOL | {"text_config": {"model_type": "llama"}},
    "qwen2_5_vl": {
        "vision_config": _QWEN_ENCODER | {"window_size": 36, "fullatt_block_indexes": [1]},
        "text_config": _mrope_config(2, 3, 3) | {"head_dim": 16},
        "tie_word_embeddings": True,
    },
    "qwen3_vl": {
        "vision_config": _QWEN3_ENCODER | {"deepstack_visual_indexes": [0, 1]},
        "text_config": _mrope_config(6, 5, 5),
    },
    "qwen3_vl_moe": {
        "vision_config": _QWEN3_ENCODER | {"deepstack_visual_indexes": [1]},
        "text_config": _mrope_config(6, 5, 5)
        | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 80},
    },
    "qwen3_5": {"vision_config": _QWEN3_ENCODER, "text_config": HYBRID_SHAPES["qwen3_5_text"] | _QWEN_3_5},
    "qwen3_5_moe": {"vision_config": _QWEN3_ENCODER, "text_config": HYBRID_SHAPES["qwen3_5_moe_text"] | _QWEN_3_5},
}


def vision_checkpoint(folder: Path | str, family: str, seed: int = 0) -> Any:
    """Saves a small model with a vision tower, and returns transformers' model as the oracle."""
    folder = Path(folder)
    shape = copy.deepcopy(VISION_SHAPES[family])
    shape["text_config"] = TINY_SHAPE | {"pad_token_id": None} | shape["text_config"]
    config = transformers.AutoConfig.for_model(family, image_token_id=IMAGE_TOKEN, **shape)
    model = save_seeded(folder, config, "AutoModelForImageTextToText", seed)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=VISION_CHAT_TEMPLATE)
    (folder / "preprocessor_config.json").write_text(json.dumps(_GRID if "qwen" in family else _TILES))
    return model


def hf_image_processor(family: str, **settings: Any) -> Any:
    """Returns transformers' image processor for the family's seeded checkpoint."""
    if "qwen" in family:
        return transformers.Qwen2VLImageProcessorPil(**_GRID | settings)
    return transformers.Idefics3ImageProcessorPil(**_TILES | settings)


def bind_images(model: Any, images: list[Image.Image]) -> Callable[..., Any]:
    """Wraps the model so that it takes only tokens, and fills their image tokens with those images."""
    family = model.config.model_type
    image_inputs = dict(hf_image_processor(family)(images, return_tensors="pt"))

    def oracle(tokens: Tensor, **options: Any) -> Any:
        kinds = {"mm_token_type_ids": (tokens == IMAGE_TOKEN).int()} if "qwen" in family else {}
        return model(input_ids=tokens, **image_inputs, **kinds, **options)

    return oracle


def noise_image(width: int, height: int, seed: int = 0) -> Image.Image:
    """Returns a image of random pixels."""
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def image_file_bytes(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    """Encodes the image in a file format."""
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
