"""SmolVLM and Idefics3: a SigLIP encoder and a connector, which take an image as square tiles."""

from shoal.models.families.config_keys import read_positive_int
from shoal.models.families.vision.family import (
    HALF_MEAN_STD,
    LANCZOS,
    ProcessorSettings,
    Tensor,
    TowerModule,
    TowerParts,
    VisionFamily,
    whole_config,
)
from shoal.models.spec import HFConfig
from shoal.models.vision.geometry import TileGeometry

# Nested configs are often saved without the keys that have transformers' defaults.
_LLAMA: HFConfig = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def _read_geometry(config: HFConfig, settings: ProcessorSettings) -> TileGeometry:
    tile_size = read_positive_int(settings.image.get("max_image_size") or {}, "longest_edge", 364)
    patches_per_edge = tile_size // read_positive_int(config["vision_config"], "patch_size", 32)
    return TileGeometry(
        *settings.normalization(HALF_MEAN_STD, LANCZOS),
        longest_edge=read_positive_int(settings.image.get("size") or {}, "longest_edge", 4 * 364),
        tile_size=tile_size,
        tokens_per_tile=(patches_per_edge // read_positive_int(config, "scale_factor", 2)) ** 2,
        splits_image=bool(settings.image.get("do_image_splitting", True)),
    )


def _encode_tile(tower: TowerParts, pixels: Tensor) -> list[Tensor]:
    encoder, connector = tower.modules
    return [connector(encoder(pixel_values=pixels[None].contiguous()).last_hidden_state)[0]]


def _family(class_prefix: str) -> VisionFamily:
    modules = (
        TowerModule("model.vision_model", f"{class_prefix}VisionTransformer"),
        TowerModule("model.connector", f"{class_prefix}Connector", whole_config),
    )
    return VisionFamily(
        "", modules, _read_geometry, _encode_tile, _LLAMA, tied_by_default=False, decoder_prefix="model.text_model."
    )


IDEFICS3 = _family("Idefics3")
SMOLVLM = _family("SmolVLM")
