"""`glm5_next`'s tower, which takes a whole image that is padded to a grid. Its decoder has no positions to give it."""

from shoal.models.families.config_keys import read_positive_int
from shoal.models.families.vision.family import BICUBIC, CLIP_MEAN_STD, ProcessorSettings, TowerModule, VisionFamily
from shoal.models.families.vision.qwen import encode_grid
from shoal.models.spec import HFConfig
from shoal.models.vision.padded_grid import PaddedGridGeometry


def _geometry(config: HFConfig, settings: ProcessorSettings) -> PaddedGridGeometry:
    image = settings.image
    return PaddedGridGeometry(
        *settings.normalization(CLIP_MEAN_STD, BICUBIC),
        cell_size=read_positive_int(image, "patch_size", 14) * read_positive_int(image, "merge_size", 2),
        min_tokens=read_positive_int(image, "min_image_tokens", 16),
        max_tokens=read_positive_int(image, "max_image_tokens", 8000),
    )


GLM5_NEXT = VisionFamily(
    "glm5_next_text",
    (TowerModule("model.visual", "Glm5NextVisionModel"),),
    _geometry,
    encode_grid,
    tied_by_default=False,
    default_image_token=154854,
)
