"""Kimi K2.5 at a small size."""

from typing import Any

import torch
from PIL.Image import Image

from shoal.models.families.vision.family import ProcessorSettings
from shoal.models.families.vision.kimi_k25 import KIMI_K25 as FAMILY
from shoal.models.families.vision.kimi_k25 import split_into_patches
from shoal.models.spec import HFConfig
from shoal.ops.seeded.shapes import FAMILY_SHAPES
from shoal.ops.seeded.vision.family import SeededVisionFamily

_PATCH_SIZE = 6
_MOONVIT: HFConfig = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": _PATCH_SIZE,
    "pos_emb_height": 6,
    "pos_emb_width": 6,
}
_PROCESSOR: HFConfig = {"patch_size": _PATCH_SIZE, "max_patches": 128, "size": {"max_height": 20, "max_width": 20}}
_PUBLISHED_NAMES = (
    (r"^language_model\.model\.blocks", "language_model.model.layers"),
    (r"^model\.mm_projector", "mm_projector"),
    (r"^vision_tower\.encoder\.patch_embed", "vision_tower.patch_embed"),
)


def _process_images(images: list[Image]) -> dict[str, Any]:
    geometry = FAMILY.geometry({}, ProcessorSettings(_PROCESSOR, {}))
    pixels = (torch.from_numpy(geometry.preprocess(image, False)[0]) for image in images)
    patches, grids = zip(*(split_into_patches(image, _PATCH_SIZE) for image in pixels), strict=True)
    return {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)}


KIMI_K25 = SeededVisionFamily(
    {
        "vision_config": _MOONVIT,
        "text_config": FAMILY_SHAPES["kimi_k2"] | {"model_type": "deepseek_v3", "moe_intermediate_size": 96},
        "projection_hidden_size": _MOONVIT["hidden_size"],
        "tie_word_embeddings": False,
    },
    "Kimi_K25ImageProcessor",
    _PROCESSOR,
    num_probe_images=2,
    process_images=_process_images,
    renames=_PUBLISHED_NAMES,
)
