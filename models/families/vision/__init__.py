"""The vision-language families: a native decoder, with a vision tower from transformers in front of it."""

from shoal.models.families.vision import gemma, glm4v, glm5_next, kimi_k25, llama4, minimax_m3, mistral3, qwen, smolvlm
from shoal.models.families.vision.family import VisionFamily

VISION_FAMILIES: dict[str, VisionFamily] = {
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4,
    "gemma4_unified": gemma.GEMMA4_UNIFIED,
    "idefics3": smolvlm.IDEFICS3,
    "smolvlm": smolvlm.SMOLVLM,
    "qwen2_5_vl": qwen.QWEN2_5_VL,
    "qwen3_vl": qwen.QWEN3_VL,
    "qwen3_vl_moe": qwen.QWEN3_VL_MOE,
    "qwen3_5": qwen.QWEN3_5,
    "qwen3_5_moe": qwen.QWEN3_5_MOE,
    "minimax_m3_vl": minimax_m3.MINIMAX_M3_VL,
    "qwen4": qwen.qwen_family("qwen4_text", "Qwen4VisionModel", (11, 11, 10)),
    "qwen4_moe": qwen.qwen_family("qwen4_moe_text", "Qwen4MoeVisionModel", (11, 11, 10)),
    "qwen4_exp": qwen.qwen_family("qwen4_exp_text", "Qwen4ExpVisionModel", (11, 11, 10)),
    "mistral3": mistral3.MISTRAL3,
    "kimi_k25": kimi_k25.KIMI_K25,
    "glm4v": glm4v.GLM4V,
    "glm4v_moe": glm4v.GLM4V_MOE,
    "glm46v": glm4v.GLM46V,
    "glm5_next": glm5_next.GLM5_NEXT,
    "llama4": llama4.LLAMA4,
}
