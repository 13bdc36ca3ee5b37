"""Gemma 3 and Gemma 4 with images. In most of these models, an image's tokens attend to each other both ways."""

from dataclasses import replace
from typing import Any

from shoal.configs.errors import StartupError
from shoal.models.families.config_keys import read_positive_int
from shoal.models.families.vision.family import (
    BICUBIC,
    BILINEAR,
    HALF_MEAN_STD,
    NESTED_HEAD_RENAMES,
    ProcessorSettings,
    Tensor,
    TowerModule,
    TowerParts,
    VisionFamily,
    whole_config,
)
from shoal.models.spec import BidirectionalImageSpec, HFConfig
from shoal.models.vision.gemma_geometry import FixedSizeGeometry, TokenBudgetGeometry
from shoal.models.vision.geometry import ImageGeometry

# Gemma 3's published text configs leave out the keys that have transformers' defaults.
_GEMMA3_TEXT: HFConfig = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
}
_UNNORMALIZED = (0.0,) * 3, (1.0,) * 3


def _gemma3_geometry(config: HFConfig, settings: ProcessorSettings) -> FixedSizeGeometry:
    """Reads Gemma 3's geometry. Its processor turns pan and scan off, whatever the image processor's file says."""
    edge = read_positive_int(config["vision_config"], "image_size", 224)
    size = settings.image.get("size") or {"height": 224, "width": 224}
    if size not in (edge, {"height": edge, "width": edge}):
        raise StartupError(f"the image processor's size is {size}, and the vision tower takes {edge} by {edge} pixels")
    num_tokens = read_positive_int(config, "mm_tokens_per_image", 256)
    return FixedSizeGeometry(*settings.normalization(HALF_MEAN_STD, BILINEAR), edge, num_tokens)


def _gemma3_bidirectional(config: HFConfig, geometry: ImageGeometry) -> BidirectionalImageSpec:
    assert isinstance(geometry, FixedSizeGeometry)
    return BidirectionalImageSpec(geometry.max_tokens, only_in_windows=False)


def _gemma3_encode(tower: TowerParts, pixels: Tensor) -> list[Tensor]:
    """Returns an image's features. SigLIP's pooling head, if the checkpoint has one, takes no part."""
    siglip, projector = tower.modules
    encoded = siglip.encoder(inputs_embeds=siglip.embeddings(pixels[None].contiguous())).last_hidden_state
    return [projector(siglip.post_layernorm(encoded))[0]]


def _gemma4_geometry(config: HFConfig, settings: ProcessorSettings) -> TokenBudgetGeometry:
    cell_size = 1
    for key, default in {"patch_size": 16, "pooling_kernel_size": 3}.items():
        value = read_positive_int(settings.image, key, default)
        if value != read_positive_int(config["vision_config"], key, default):
            raise StartupError(f"the image processor's {key} is {value}, and config.json has another for the tower")
        cell_size *= value
    mean, std, resample = settings.normalization(_UNNORMALIZED, BICUBIC)
    if not settings.image.get("do_normalize"):  # unlike other processors, it does not by default
        mean, std = _UNNORMALIZED
    max_tokens = read_positive_int(settings.image, "max_soft_tokens", 280)
    return TokenBudgetGeometry(mean, std, resample, cell_size, max_tokens)


def _gemma4_bidirectional(config: HFConfig, geometry: ImageGeometry) -> BidirectionalImageSpec | None:
    assert isinstance(geometry, TokenBudgetGeometry)
    if config["text_config"].get("use_bidirectional_attention") != "vision":  # as in E2B and E4B
        return None
    return BidirectionalImageSpec(geometry.max_tokens, only_in_windows=True)


def _gemma4_patches(tower: TowerParts, pixels: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns an image's square patches of that size, row by row, and the column and row of each."""
    rows, columns = (edge // size for edge in pixels.shape[1:])
    patches = pixels.reshape(3, rows, size, columns, size).permute(1, 3, 2, 4, 0).reshape(1, rows * columns, -1)
    return patches, tower.integers([[(column, row) for row in range(rows) for column in range(columns)]])


def _gemma4_encode(tower: TowerParts, pixels: Tensor) -> list[Tensor]:
    encoder, embedder = tower.modules
    patches, positions = _gemma4_patches(tower, pixels, tower.config.vision_config.patch_size)
    return [embedder(encoder(pixel_values=patches, pixel_position_ids=positions).last_hidden_state)]


def _unified_encode(tower: TowerParts, pixels: Tensor) -> list[Tensor]:
    """Returns an image's features. There is no encoder: each token is a projection of its own pixels."""
    (embedder,) = tower.modules
    patches, positions = _gemma4_patches(tower, pixels, tower.config.vision_config.model_patch_size)
    return [embedder(patches, positions, return_dict=True).pooler_output[0]]


def _unified_bidirectional(config: HFConfig, geometry: ImageGeometry) -> BidirectionalImageSpec | None:
    """Follows transformers' `generate`. Its forward pass alone would also look both ways in full-attention layers."""
    text = {"use_bidirectional_attention": "vision"} | config["text_config"]
    return _gemma4_bidirectional({"text_config": text}, geometry)


def _embedder_configs(config: Any) -> tuple[Any, ...]:
    return config.vision_config, config.text_config


GEMMA3 = VisionFamily(
    "gemma3_text",
    (
        TowerModule("model.vision_tower", "siglip.modeling_siglip:SiglipVisionModel"),
        TowerModule("model.multi_modal_projector", "Gemma3MultiModalProjector", whole_config),
    ),
    _gemma3_geometry,
    _gemma3_encode,
    _GEMMA3_TEXT,
    text_overrides={"final_logit_softcapping": None},  # transformers applies it only in the model without a tower
    tied_by_default=True,
    default_image_token=262144,
    mark_tokens={"boi_token": 255999, "eoi_token": 256000},
    template_writes_first_mark=True,
    renames=(*NESTED_HEAD_RENAMES, (r"\bvision_tower\.vision_model\.", "vision_tower.")),
    may_be_text_only=True,
    bidirectional=_gemma3_bidirectional,
)
GEMMA4 = VisionFamily(
    "gemma4_text",
    (
        TowerModule("model.vision_tower", "Gemma4VisionModel"),
        TowerModule("model.embed_vision", "Gemma4MultimodalEmbedder", _embedder_configs),
    ),
    _gemma4_geometry,
    _gemma4_encode,
    tied_by_default=True,
    default_image_token=258880,
    mark_tokens={"boi_token": 255999, "eoi_token": 258882},
    unused_prefixes=("model.audio_tower.", "model.embed_audio."),
    may_be_text_only=True,
    bidirectional=_gemma4_bidirectional,
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    text_model_type="gemma4_unified_text",
    modules=(TowerModule("model.embed_vision", "Gemma4UnifiedVisionEmbedder", _embedder_configs),),
    encode=_unified_encode,
    renames=(
        (r"\bvision_embedder\.", "embed_vision."),
        (r"\bembed_vision\.embedding_projection\.", "embed_vision.multimodal_embedder.embedding_projection."),
    ),
    bidirectional=_unified_bidirectional,
)
