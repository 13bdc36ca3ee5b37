"""Gemma's vision families at a small size. The tokens <s> and </s> stand in for the marks around an image."""

from typing import Any

import transformers
from PIL.Image import Image
from torch import Tensor

from shoal.models.spec import HFConfig
from shoal.ops.seeded.shapes import BOS, EOS, FAMILY_SHAPES, GEMMA4
from shoal.ops.seeded.vision.family import IMAGE_TOKEN, SeededVisionFamily, with_token_types

_ENCODER: HFConfig = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}


def _gemma3_inputs(outputs: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
    return {"pixel_values": outputs["pixel_values"], "token_type_ids": (tokens == IMAGE_TOKEN).int()}


def _gemma4_inputs(outputs: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
    return with_token_types({key: outputs[key] for key in ("pixel_values", "image_position_ids")}, tokens)


def _process_unified(images: list[Image]) -> dict[str, Any]:
    """Gemma 4's processor gives the same patches as the unified one, if told not to pool patches of a cell's size."""
    processor = transformers.Gemma4ImageProcessorPil(patch_size=12, pooling_kernel_size=1, max_soft_tokens=70)
    return dict(processor(images, return_tensors="pt"))


# An image has more tokens than a window.
_GEMMA3_SHAPE: HFConfig = {
    "text_config": FAMILY_SHAPES["gemma3_text"],
    "vision_config": _ENCODER | {"image_size": 56, "patch_size": 4, "vision_use_head": False},
    "mm_tokens_per_image": 49,
    "boi_token_index": BOS,
    "eoi_token_index": EOS,
}
_GEMMA4_SHAPE: HFConfig = {
    "text_config": GEMMA4 | {"pad_token_id": 0},
    "vision_config": _ENCODER
    | {"num_key_value_heads": 2, "head_dim": 24, "patch_size": 4, "standardize": True, "position_embedding_size": 256},
    "boi_token_id": BOS,
    "eoi_token_id": EOS,
}
_UNIFIED_SHAPE: HFConfig = _GEMMA4_SHAPE | {
    "text_config": FAMILY_SHAPES["gemma4_unified_text"] | {"pad_token_id": 0},
    "vision_config": {"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 70},
    "audio_config": {"audio_embed_dim": 16},
}

GEMMA3_VISION = SeededVisionFamily(
    _GEMMA3_SHAPE,
    "Gemma3ImageProcessorPil",
    {"size": {"height": 56, "width": 56}},
    _gemma3_inputs,
    num_probe_images=2,
    image_token_key="image_token_index",
    template_image_token="<s>",
)
GEMMA4_VISION = SeededVisionFamily(
    _GEMMA4_SHAPE,
    "Gemma4ImageProcessorPil",
    {"patch_size": 4, "max_soft_tokens": 70},
    _gemma4_inputs,
    num_probe_images=2,
)
GEMMA4_UNIFIED_VISION = SeededVisionFamily(
    _UNIFIED_SHAPE,
    "Gemma4UnifiedImageProcessor",
    GEMMA4_VISION.processor_settings,
    _gemma4_inputs,
    num_probe_images=2,
    process_images=_process_unified,
    needs_generation_masks=True,
)
