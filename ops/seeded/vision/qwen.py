"""Qwen's vision families at a small size."""

from shoal.models.spec import HFConfig
from shoal.ops.seeded.shapes import HYBRID_SHAPES
from shoal.ops.seeded.vision.family import SeededVisionFamily, with_token_types

_GRID: HFConfig = {"patch_size": 6, "min_pixels": 24 * 24, "max_pixels": 144 * 144}
_QWEN_ENCODER: HFConfig = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_heads": 2,
    "patch_size": 6,
    "out_hidden_size": 96,
}
QWEN3_ENCODER = _QWEN_ENCODER | {"num_position_embeddings": 36}


def mrope_config(*lengths: int, **others: float) -> HFConfig:
    """Returns the RoPE settings of a decoder with those sections."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": list(lengths)} | others}


def seeded_qwen(vision_config: HFConfig, text_config: HFConfig, **others: object) -> SeededVisionFamily:
    """Returns a family with Qwen2-VL's image processor."""
    shape = {"vision_config": vision_config, "text_config": text_config, **others}
    return SeededVisionFamily(shape, "Qwen2VLImageProcessorPil", _GRID, with_token_types, num_probe_images=2)


QWEN2_5_VL = seeded_qwen(
    _QWEN_ENCODER | {"window_size": 36, "fullatt_block_indexes": [1]},
    mrope_config(2, 3, 3) | {"head_dim": 16},
    tie_word_embeddings=True,
)
QWEN3_VL = seeded_qwen(QWEN3_ENCODER | {"deepstack_visual_indexes": [0, 1]}, mrope_config(6, 5, 5))
QWEN3_VL_MOE = seeded_qwen(
    QWEN3_ENCODER | {"deepstack_visual_indexes": [1]},
    mrope_config(6, 5, 5) | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 80},
)
_QWEN_3_5 = mrope_config(2, 1, 1, partial_rotary_factor=0.25)
QWEN3_5 = seeded_qwen(QWEN3_ENCODER, HYBRID_SHAPES["qwen3_5_text"] | _QWEN_3_5)
QWEN3_5_MOE = seeded_qwen(QWEN3_ENCODER, HYBRID_SHAPES["qwen3_5_moe_text"] | _QWEN_3_5)
QWEN4 = seeded_qwen(QWEN3_ENCODER, HYBRID_SHAPES["qwen4_text"] | _QWEN_3_5)
QWEN4_MOE = seeded_qwen(QWEN3_ENCODER, HYBRID_SHAPES["qwen4_moe_text"] | _QWEN_3_5)
QWEN4_EXP = seeded_qwen(QWEN3_ENCODER, HYBRID_SHAPES["qwen4_exp_text"] | _QWEN_3_5)
