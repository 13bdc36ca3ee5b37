"""GLM's vision families at a small size."""

from shoal.models.spec import HFConfig
from shoal.ops.seeded.shapes import MOE_SHAPES
from shoal.ops.seeded.vision.family import SeededVisionFamily, with_token_types
from shoal.ops.seeded.vision.qwen import mrope_config

_ENCODER: HFConfig = {
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_heads": 2,
    "patch_size": 6,
    "image_size": 36,
    "out_hidden_size": 96,
}
_PROCESSOR: HFConfig = {"patch_size": 6, "size": {"shortest_edge": 2 * 24 * 24, "longest_edge": 2 * 144 * 144}}


def _seeded(text_config: HFConfig) -> SeededVisionFamily:
    shape = {"vision_config": _ENCODER, "text_config": text_config}
    return SeededVisionFamily(shape, "Glm4vImageProcessorPil", _PROCESSOR, with_token_types, num_probe_images=2)


GLM4V = _seeded(mrope_config(1, 1, 2, partial_rotary_factor=0.5) | {"head_dim": 16})
GLM4V_MOE = _seeded(MOE_SHAPES["glm4_moe"] | {"use_qk_norm": False} | mrope_config(2, 3, 3, partial_rotary_factor=0.5))
GLM46V = _seeded(GLM4V.shape["text_config"] | {"model_type": "glm4v_text"})
