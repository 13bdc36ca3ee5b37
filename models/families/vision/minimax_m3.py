"""MiniMax M3's vision family. It cuts an image as Qwen2-VL does, but the image's tokens have ordinary positions."""

from dataclasses import astuple

from shoal.models.families.vision.family import (
    NESTED_HEAD_RENAMES,
    ProcessorSettings,
    Tensor,
    TowerModule,
    TowerParts,
    VisionFamily,
    whole_config,
)
from shoal.models.families.vision.qwen import patches_by_cell, read_grid_geometry
from shoal.models.spec import HFConfig
from shoal.models.vision.minimax_geometry import MiniMaxGeometry

_DEFAULT_SIZE = {"shortest_edge": 56 * 56, "longest_edge": 672 * 672}  # in pixels

# From the published names to transformers'.
_RENAMES = (
    *NESTED_HEAD_RENAMES,
    (r"^vision_tower\.vision_model\.(encoder\.)?", "vision_tower."),
    (r"^vision_tower\.embeddings\.patch_embedding\.", "vision_tower.embeddings.proj."),
    (r"^patch_merge_mlp\.", "multi_modal_projector.merge_"),
)


def _read_geometry(config: HFConfig, settings: ProcessorSettings) -> MiniMaxGeometry:
    """Reads the image processor. The published one has a list for `size`, which transformers passes over too."""
    if not isinstance(settings.image.get("size"), dict):
        settings = settings._replace(image=settings.image | {"size": _DEFAULT_SIZE})
    return MiniMaxGeometry(*astuple(read_grid_geometry(config, settings)))


def _encode(tower: TowerParts, pixels: Tensor) -> list[Tensor]:
    encoder, projector = tower.modules
    config = tower.config.vision_config
    patches, grid = patches_by_cell(pixels, config.patch_size, config.spatial_merge_size, config.temporal_patch_size)
    return [projector(encoder(patches, grid_thw=tower.integers([grid])).last_hidden_state[0])]


MINIMAX_M3_VL = VisionFamily(
    "minimax_m3",
    (
        TowerModule("model.vision_tower", "MiniMaxM3VLVisionModel"),
        TowerModule("model.multi_modal_projector", "MiniMaxM3VLMultiModalProjector", whole_config),
    ),
    _read_geometry,
    _encode,
    default_image_token=200025,
    renames=_RENAMES,
    may_be_text_only=True,
)
