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
from safetensors.torch import load, save_file
from tokenizers import Tokenizer
from torch import Tensor

from shoal.models.loading.normalization import rename_tensors
from shoal.models.spec import HFConfig
from shoal.ops.seeded.checkpoints import edit_json, save_seeded
from shoal.ops.seeded.shapes import TINY_SHAPE
from shoal.ops.seeded.vision import gemma, glm4v, glm5_next, kimi_k25, llama4, minimax_m3, mistral3, qwen, smolvlm
from shoal.ops.seeded.vision.family import IMAGE_TOKEN as IMAGE_TOKEN
from shoal.ops.seeded.vision.family import VISION_VOCAB_SIZE as VISION_VOCAB_SIZE
from shoal.ops.seeded.vision.family import SeededVisionFamily

VISION_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '[<image>]' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}"
)

VISION_SHAPES: dict[str, SeededVisionFamily] = {
    "gemma3": gemma.GEMMA3_VISION,
    "gemma4": gemma.GEMMA4_VISION,
    "gemma4_unified": gemma.GEMMA4_UNIFIED_VISION,
    "idefics3": smolvlm.SMOLVLM,
    "smolvlm": smolvlm.SMOLVLM,
    "qwen2_5_vl": qwen.QWEN2_5_VL,
    "qwen3_vl": qwen.QWEN3_VL,
    "qwen3_vl_moe": qwen.QWEN3_VL_MOE,
    "qwen3_5": qwen.QWEN3_5,
    "qwen3_5_moe": qwen.QWEN3_5_MOE,
    "minimax_m3_vl": minimax_m3.MINIMAX_M3_VL,
    "qwen4": qwen.QWEN4,
    "qwen4_moe": qwen.QWEN4_MOE,
    "qwen4_exp": qwen.QWEN4_EXP,
    "mistral3": mistral3.MISTRAL3,
    "kimi_k25": kimi_k25.KIMI_K25,
    "glm4v": glm4v.GLM4V,
    "glm4v_moe": glm4v.GLM4V_MOE,
    "glm46v": glm4v.GLM46V,
    "glm5_next": glm5_next.GLM5_NEXT,
    "llama4": llama4.LLAMA4,
}


def vision_checkpoint(folder: Path | str, family: str, seed: int = 0, **overrides: HFConfig) -> Any:
    """Saves a small model with a vision tower, and returns transformers' model as the oracle.

    `overrides` changes keys of the nested configs, such as the `text_config`.
    """
    folder = Path(folder)
    seeded = VISION_SHAPES[family]
    shape: HFConfig = copy.deepcopy(seeded.shape) | {seeded.image_token_key: IMAGE_TOKEN}
    shape["text_config"] = TINY_SHAPE | {"pad_token_id": None} | shape["text_config"]
    shape |= {key: shape[key] | changes for key, changes in overrides.items()}
    config = transformers.AutoConfig.for_model(family, **shape)
    model = save_seeded(folder, config, "AutoModelForImageTextToText", seed)
    if seeded.renames:
        weights = folder / "model.safetensors"
        save_file(rename_tensors(load(weights.read_bytes()), seeded.renames), weights, {"format": "pt"})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json",
        chat_template=VISION_CHAT_TEMPLATE.replace("<image>", seeded.template_image_token),
    )
    (folder / "preprocessor_config.json").write_text(json.dumps(seeded.processor_settings))
    return model


def hf_image_processor(family: str, **settings: Any) -> Any:
    """Returns transformers' image processor for the family's seeded checkpoint."""
    seeded = VISION_SHAPES[family]
    return getattr(transformers, seeded.processor_class)(**seeded.processor_settings | settings)


def bind_images(model: Any, images: list[Image.Image]) -> Callable[..., Any]:
    """Wraps the model so that it takes only tokens, and fills their image tokens with those images."""
    family = model.config.model_type
    process = VISION_SHAPES[family].process_images
    image_inputs = process(images) if process else dict(hf_image_processor(family)(images, return_tensors="pt"))

    def oracle(tokens: Tensor, **options: Any) -> Any:
        inputs = VISION_SHAPES[family].model_inputs(image_inputs, tokens)
        if VISION_SHAPES[family].needs_generation_masks:
            embedded = model.get_input_embeddings()(tokens)
            masks = model.create_masks_for_generate(
                model.config, embedded, None, None, None, mm_token_type_ids=inputs["mm_token_type_ids"]
            )
            inputs = inputs | {"attention_mask": masks}
        return model(input_ids=tokens, **inputs, **options)

    return oracle


def noise_image(width: int, height: int, seed: int = 0) -> Image.Image:
    """Returns a image of random pixels."""
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def image_file_bytes(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    """Encodes the image in a file format."""
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
