"""MiniMax M3's vision family at a small size."""

from shoal.ops.seeded.shapes import FAMILY_SHAPES
from shoal.ops.seeded.vision.family import SeededVisionFamily

_TOWER = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 6}

# transformers has its image processor only for torchvision. Qwen2-VL's does the same with Pillow.
MINIMAX_M3_VL = SeededVisionFamily(
    {"vision_config": _TOWER, "text_config": FAMILY_SHAPES["minimax_m3"], "projector_hidden_size": 64},
    "Qwen2VLImageProcessorPil",
    {"patch_size": 6, "min_pixels": 24 * 24, "max_pixels": 144 * 144},
    num_probe_images=2,
    image_token_key="image_token_index",
)
