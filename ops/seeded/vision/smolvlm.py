"""SmolVLM at a small size."""

from shoal.models.spec import HFConfig
from shoal.ops.seeded.vision.family import SeededVisionFamily

_TILES: HFConfig = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}
_SIGLIP: HFConfig = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
_SMOL: HFConfig = {
    "vision_config": _SIGLIP | {"image_size": 48, "patch_size": 8},
    "scale_factor": 2,
    "pad_token_id": None,
}

SMOLVLM = SeededVisionFamily(_SMOL | {"text_config": {"model_type": "llama"}}, "Idefics3ImageProcessorPil", _TILES)
