"""Mistral 3, whose tower is Pixtral's. An image keeps its shape, and a token ends each of its rows in the prompt."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from shoal.configs.errors import StartupError
from shoal.models.families.config_keys import read_positive_int
from shoal.models.families.vision.family import (
    BICUBIC,
    CLIP_MEAN_STD,
    NESTED_HEAD_RENAMES,
    ProcessorSettings,
    Tensor,
    TowerModule,
    TowerParts,
    VisionFamily,
    whole_config,
)
from shoal.models.key_format import describe, describe_record
from shoal.models.spec import HFConfig
from shoal.models.vision.geometry import LOW_DETAIL_PIXELS, ImageGeometry, ImageSize, ImageTokenLayout

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class PixtralGeometry(ImageGeometry):
    """Shrinks an image until it fits in a box, and then stretches it to whole cells, each of which is a token."""

    cell_size: int
    box: ImageSize
    row_end_token: str
    image_end_token: str  # follows the last row, in place of `row_end_token`

    def token_layout(self, size: ImageSize, low_detail: bool) -> ImageTokenLayout:
        columns, rows = self._cells(size, low_detail)
        return ImageTokenLayout(self.row_end_token.join(["{0}"] * rows) + self.image_end_token, rows, columns)

    def preprocess(self, picture: "Image", low_detail: bool) -> list[NDArray[np.float32]]:
        columns, rows = self._cells(picture.size, low_detail)
        return [self._normalized(picture.resize((columns * self.cell_size, rows * self.cell_size), self.resample))]

    def with_token_limit(self, tokens: int) -> "PixtralGeometry":
        return replace(self, box=self._box_within(math.isqrt(tokens) * self.cell_size))

    def _box_within(self, edge: int) -> ImageSize:
        return min(self.box[0], edge), min(self.box[1], edge)

    def _cells(self, size: ImageSize, low_detail: bool) -> ImageSize:
        """Returns the columns and rows of an image's grid."""
        box = self._box_within(math.isqrt(LOW_DETAIL_PIXELS)) if low_detail else self.box
        shrink = max(1, size[0] / box[0], size[1] / box[1])
        columns, rows = (max(1, math.ceil(math.floor(edge / shrink) / self.cell_size)) for edge in size)
        return columns, rows


@describe.register
def _(geometry: PixtralGeometry) -> str:
    return describe_record(
        "PixtralGeometry",
        mean=geometry.mean,
        std=geometry.std,
        resample=geometry.resample,
        cell_size=geometry.cell_size,
        box=geometry.box,
        row_end_token=geometry.row_end_token,
        image_end_token=geometry.image_end_token,
    )


def _checked_config(config: HFConfig) -> HFConfig:
    """Returns the config unchanged, after refusing the variants that no published model has."""
    if config.get("vision_feature_layer", -1) != -1:
        raise StartupError("a vision_feature_layer other than -1 is not supported in a mistral3 model")
    if (config.get("vision_config") or {}).get("model_type", "pixtral") != "pixtral":
        raise StartupError("the vision tower of a mistral3 model must be of the type pixtral")
    return config


def _read_geometry(config: HFConfig, settings: ProcessorSettings) -> PixtralGeometry:
    size = settings.image.get("size") or {"longest_edge": 1024}
    width, height = (read_positive_int(size, "longest_edge", size.get(side)) for side in ("width", "height"))
    patch_size = read_positive_int(config["vision_config"], "patch_size", 16)
    return PixtralGeometry(
        *settings.normalization(CLIP_MEAN_STD, BICUBIC),
        cell_size=patch_size * read_positive_int(config, "spatial_merge_size", 2),
        box=(width, height),
        row_end_token=settings.processor.get("image_break_token", "[IMG_BREAK]"),
        image_end_token=settings.processor.get("image_end_token", "[IMG_END]"),
    )


def _encode(tower: TowerParts, pixels: Tensor) -> list[Tensor]:
    """Runs the encoder's parts in turn, since its `forward` would build a mask of 600 MB for the largest image."""
    encoder, projector = tower.modules
    grid = encoder.patch_conv(pixels[None])
    rows, columns = grid.shape[2:]
    patches = encoder.ln_pre(grid.flatten(2).mT)
    positions = tower.integers([divmod(index, columns) for index in range(rows * columns)])
    encoded = encoder.transformer(patches, position_embeddings=encoder.rotary_emb(patches, positions))
    return [projector(encoded.last_hidden_state[0], [pixels.shape[1:]])]


MISTRAL3 = VisionFamily(
    text_model_type="",
    modules=(
        TowerModule("model.vision_tower", "pixtral.modeling_pixtral:PixtralVisionModel"),
        TowerModule("model.multi_modal_projector", "Mistral3MultiModalProjector", whole_config),
    ),
    geometry=_read_geometry,
    encode=_encode,
    defaults={"model_type": "mistral", "tie_word_embeddings": True},
    default_image_token=10,
    renames=NESTED_HEAD_RENAMES,
    normalize_config=_checked_config,
)
