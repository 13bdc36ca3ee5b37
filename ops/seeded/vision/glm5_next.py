"""`glm5_next` at a small size."""

from shoal.models.spec import HFConfig
from shoal.ops.seeded.shapes import FAMILY_SHAPES
from shoal.ops.seeded.vision.family import SeededVisionFamily

_TOWER: HFConfig = {
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_heads": 2,
    "patch_size": 6,
    "out_hidden_size": 96,
    "projection_intermediate_size": 80,
    "swiglu_limit": 1.5,
}

GLM5_NEXT = SeededVisionFamily(
    {"vision_config": _TOWER, "text_config": FAMILY_SHAPES["glm5_next_text"]},
    "Glm5NextImageProcessorPil",
    {"patch_size": 6, "min_image_tokens": 16, "max_image_tokens": 40},
    num_probe_images=2,
)
