"""Mistral 3 at a small size, over Ministral 3's decoder."""

from shoal.models.spec import HFConfig
from shoal.ops.seeded.shapes import FAMILY_SHAPES
from shoal.ops.seeded.vision.family import SeededVisionFamily

_PIXTRAL: HFConfig = {
    "model_type": "pixtral",
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 96,
    "patch_size": 8,
    "hidden_act": "silu",
}

MISTRAL3 = SeededVisionFamily(
    {
        "vision_config": _PIXTRAL,
        "text_config": FAMILY_SHAPES["ministral3"] | {"model_type": "ministral3"},
        "tie_word_embeddings": False,
    },
    "PixtralImageProcessorPil",
    {"size": {"longest_edge": 96}, "patch_size": 16},  # the whole processor passes the size of a cell as the patch's
    num_probe_images=2,
    image_token_key="image_token_index",
)
