"""Llama 4 at a small size."""

from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from shoal.models.families.vision.family import ProcessorSettings
from shoal.models.families.vision.llama4 import LLAMA4 as FAMILY
from shoal.models.spec import HFConfig
from shoal.ops.seeded.shapes import FAMILY_SHAPES
from shoal.ops.seeded.vision.family import SeededVisionFamily

_ENCODER: HFConfig = {
    "hidden_size": 48,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 48,
    "patch_size": 8,
    "projector_input_dim": 64,
    "projector_output_dim": 64,
    "vision_output_dim": 64,
}
_PROCESSOR: HFConfig = {"size": {"height": 48, "width": 48}, "max_patches": 4}


def _process_images(images: list[Image]) -> dict[str, Any]:
    geometry = FAMILY.geometry({"vision_config": _ENCODER}, ProcessorSettings(_PROCESSOR, {}))
    return {"pixel_values": torch.tensor(np.concatenate([geometry.preprocess(image, False) for image in images]))}


LLAMA4 = SeededVisionFamily(
    {"vision_config": _ENCODER, "text_config": FAMILY_SHAPES["llama4_text"]},
    "Llama4ImageProcessor",
    _PROCESSOR,
    image_token_key="image_token_index",
    template_image_token="<|image|>",
    process_images=_process_images,
)
