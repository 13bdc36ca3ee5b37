"""Qwen's vision families, whose towers take a whole image, and whose decoders give its tokens positions on a grid."""

from dataclasses import replace

from shoal.models.families.config_keys import read_positive_int
from shoal.models.families.vision.family import (
    BICUBIC,
    CLIP_MEAN_STD,
    ProcessorSettings,
    Tensor,
    TowerModule,
    TowerParts,
    VisionFamily,
)
from shoal.models.spec import HFConfig
from shoal.models.vision.geometry import GridGeometry

_QWEN_2 = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "max_window_layers": 80}
_QWEN_3: HFConfig = {"rope_theta": 5e5, "max_position_embeddings": 128000}
_QWEN_3_MOE = {
    **_QWEN_3,
    "num_key_value_heads": 16,
    "num_local_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "norm_topk_prob": True,
}


def read_grid_geometry(config: HFConfig, settings: ProcessorSettings) -> GridGeometry:
    """Reads the settings of Qwen2-VL's image processor, which later families use too."""
    image = settings.image
    size = image.get("size") or {}
    return GridGeometry(
        *settings.normalization(CLIP_MEAN_STD, BICUBIC),
        cell_size=read_positive_int(image, "patch_size", 14) * read_positive_int(image, "merge_size", 2),
        min_pixels=read_positive_int(image, "min_pixels", size.get("shortest_edge", 56 * 56)),
        max_pixels=read_positive_int(image, "max_pixels", size.get("longest_edge", 28 * 28 * 1280)),
    )


def patches_by_cell(pixels: Tensor, size: int, merge_size: int, num_frames: int) -> tuple[Tensor, list[int]]:
    """Returns an image's flattened patches, cell by cell, and its frames, rows and columns of patches.

    Each patch is repeated `num_frames` times, since the tower takes the frames of a video in groups.
    """
    rows, columns = (edge // size for edge in pixels.shape[1:])
    patches = pixels.reshape(3, rows // merge_size, merge_size, size, columns // merge_size, merge_size, size)
    patches = patches.permute(1, 4, 2, 5, 0, 3, 6).reshape(rows * columns, 3, 1, size, size)
    return patches.expand(-1, -1, num_frames, -1, -1).flatten(1), [1, rows, columns]


def encode_grid(tower: TowerParts, pixels: Tensor) -> list[Tensor]:
    """Returns an image's features from a tower that is called as Qwen2-VL's is."""
    config = tower.config.vision_config
    patches, grid = patches_by_cell(pixels, config.patch_size, config.spatial_merge_size, config.temporal_patch_size)
    result = tower.modules[0](patches, grid_thw=tower.integers([grid]))
    return [result.pooler_output, *(getattr(result, "deepstack_features", None) or ())]


def qwen_family(text_model_type: str, tower_class: str, mrope_section: tuple[int, ...]) -> VisionFamily:
    """Returns a family like Qwen3.5, with interleaved M-RoPE."""
    modules = (TowerModule("model.visual", tower_class),)
    return VisionFamily(
        text_model_type, modules, read_grid_geometry, encode_grid, mrope_section=mrope_section, mrope_interleaved=True
    )


def _qwen3_family(text_model_type: str, tower_class: str, defaults: HFConfig) -> VisionFamily:
    return replace(
        qwen_family(text_model_type, tower_class, (24, 20, 20)),
        defaults=defaults,
        num_deepstack_layers=lambda tower: len(tower.get("deepstack_visual_indexes", (8, 16, 24))),
    )


QWEN2_5_VL = replace(
    qwen_family("qwen2", "Qwen2_5_VisionTransformerPretrainedModel", (16, 24, 24)),
    defaults=_QWEN_2,
    mrope_interleaved=False,
)
QWEN3_VL = _qwen3_family("qwen3", "Qwen3VLVisionModel", _QWEN_3)
QWEN3_VL_MOE = _qwen3_family("qwen3_moe", "Qwen3VLMoeVisionModel", _QWEN_3_MOE)
QWEN3_5 = qwen_family("qwen3_5_text", "Qwen3_5VisionModel", (11, 11, 10))
QWEN3_5_MOE = qwen_family("qwen3_5_moe_text", "Qwen3_5MoeVisionModel", (11, 11, 10))
