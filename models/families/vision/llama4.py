"""Llama 4, whose tower takes square tiles: those of the image on the canvas that fits it best, and then the whole."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal.configs.errors import StartupError
from shoal.models.families.config_keys import read_positive_float, read_positive_int
from shoal.models.families.vision.family import (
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
from shoal.models.key_format import describe, describe_record
from shoal.models.spec import HFConfig
from shoal.models.vision.geometry import ImageGeometry, ImageSize, ImageTokenLayout, pad_with_black, split_into_tiles

if TYPE_CHECKING:
    from PIL.Image import Image


def _round_to_bfloat16(values: ArrayLike) -> NDArray[np.float32]:
    """Returns the nearest numbers that bfloat16 has. A tie goes to the even one."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return np.asarray(rounded, np.uint32).view(np.float32)


@dataclass(frozen=True)
class CanvasGeometry(ImageGeometry):
    """Puts an image, with its shape kept, on a black canvas of whole tiles."""

    tile_size: int
    tokens_per_tile: int
    max_tiles: int  # of a canvas; the whole image is one more
    fills_canvas: bool  # an image is enlarged to the largest canvas, and not just to one tile

    template_token = "<|image|>"

    def token_layout(self, size: ImageSize, low_detail: bool) -> ImageTokenLayout:
        columns, rows = self._tiles(size, low_detail)
        num_tiles = columns * rows if columns * rows > 1 else 0
        row = "<|tile_x_separator|>".join(["{0}"] * columns) + "<|tile_y_separator|>"
        placeholder = f"<|image_start|>{row * rows if num_tiles else ''}<|image|>{{0}}<|image_end|>"
        return ImageTokenLayout(placeholder, num_tiles + 1, self.tokens_per_tile)

    def preprocess(self, picture: "Image", low_detail: bool) -> list[NDArray[np.float32]]:
        columns, rows = self._tiles(picture.size, low_detail)
        canvas = (columns * self.tile_size, rows * self.tile_size)
        scaled = picture.resize(self._scaled(picture.size, canvas), self.resample)
        tiles = split_into_tiles(pad_with_black(scaled, canvas), self.tile_size)
        if len(tiles) > 1:
            tiles.append(picture.resize((self.tile_size, self.tile_size), self.resample))
        return list(map(self._normalized, tiles))

    def with_token_limit(self, tokens: int) -> "CanvasGeometry":
        return replace(self, max_tiles=max(1, min(self.max_tiles, tokens // self.tokens_per_tile - 1)))

    def _normalized(self, picture: "Image") -> NDArray[np.float32]:
        """Normalizes in bfloat16, as Llama 4's processor does."""
        values = _round_to_bfloat16(np.asarray(picture, np.float32) * np.float32(1 / 255))
        values = _round_to_bfloat16(values - _round_to_bfloat16(self.mean))
        return _round_to_bfloat16(values / _round_to_bfloat16(self.std)).transpose(2, 0, 1)

    def _tiles(self, size: ImageSize, low_detail: bool) -> ImageSize:
        """Returns the columns and rows of the smallest canvas that holds the image, or else that shrinks it least."""
        max_tiles = 1 if low_detail else self.max_tiles
        scales = {
            (columns, rows): min(columns * self.tile_size / size[0], rows * self.tile_size / size[1])
            for columns in range(1, max_tiles + 1)
            for rows in range(1, max_tiles // columns + 1)
        }
        enlarging = [scale for scale in scales.values() if scale >= 1]
        best = min(enlarging) if enlarging and not self.fills_canvas else max(scales.values())
        return min((tiles for tiles, scale in scales.items() if scale == best), key=math.prod)

    def _scaled(self, size: ImageSize, canvas: ImageSize) -> ImageSize:
        """Returns the size of the image on the canvas."""
        width, height = size
        box_width, box_height = canvas
        if not self.fills_canvas:
            box_width = min(max(width, self.tile_size), box_width)
            box_height = min(max(height, self.tile_size), box_height)
        if box_width / width < box_height / height:
            return box_width, max(1, min(math.floor(height * (box_width / width)), box_height))
        return max(1, min(math.floor(width * (box_height / height)), box_width)), box_height


@describe.register
def _(geometry: CanvasGeometry) -> str:
    return describe_record(
        "CanvasGeometry",
        mean=geometry.mean,
        std=geometry.std,
        resample=geometry.resample,
        tile_size=geometry.tile_size,
        tokens_per_tile=geometry.tokens_per_tile,
        max_tiles=geometry.max_tiles,
        fills_canvas=geometry.fills_canvas,
    )


def _read_geometry(config: HFConfig, settings: ProcessorSettings) -> CanvasGeometry:
    tower = {"pixel_shuffle_ratio": 0.5} | config["vision_config"]
    tile_size = read_positive_int(tower, "image_size", 448)
    size = settings.image.get("size") or {"height": 336, "width": 336}
    if size != {"height": tile_size, "width": tile_size}:
        raise StartupError(f"the image processor's size is {size}, and the vision tower takes tiles of {tile_size}")
    patches_per_edge = tile_size // read_positive_int(tower, "patch_size", 14)
    return CanvasGeometry(
        *settings.normalization(HALF_MEAN_STD, BILINEAR),
        tile_size=tile_size,
        tokens_per_tile=int(patches_per_edge * read_positive_float(tower, "pixel_shuffle_ratio")) ** 2,
        max_tiles=read_positive_int(settings.image, "max_patches", 16),
        fills_canvas=bool(settings.image.get("resize_to_max_canvas")),
    )


def _encode_tile(tower: TowerParts, pixels: Tensor) -> list[Tensor]:
    encoder, projector = tower.modules
    return [projector(encoder(pixels[None]).last_hidden_state)[0]]


LLAMA4 = VisionFamily(
    text_model_type="llama4_text",
    modules=(
        TowerModule("vision_model", "Llama4VisionModel"),
        TowerModule("multi_modal_projector", "Llama4MultiModalProjector", whole_config),
    ),
    geometry=_read_geometry,
    encode=_encode_tile,
    default_image_token=200092,
    decoder_prefix="language_model.model.",
    renames=NESTED_HEAD_RENAMES,
    may_be_text_only=True,
)
