"""The geometry of `glm5_next`, which pads an image where Qwen's would stretch it."""

import bisect
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from shoal.models.vision.geometry import LOW_DETAIL_PIXELS, ImageGeometry, ImageSize, ImageTokenLayout

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class PaddedGridGeometry(ImageGeometry):
    """The image keeps its proportions, and is padded with black at the right and the bottom to a grid of cells.

    It has a token for each cell, and is scaled only if there would be too few or too many.
    """

    cell_size: int
    min_tokens: int
    max_tokens: int

    def token_layout(self, size: ImageSize, low_detail: bool) -> ImageTokenLayout:
        return ImageTokenLayout("{0}", 1, math.prod(self._cells(size, low_detail)))

    def preprocess(self, picture: "Image", low_detail: bool) -> list[NDArray[np.float32]]:
        width, height = picture.size
        grid_width, grid_height = (count * self.cell_size for count in self._cells(picture.size, low_detail))
        scale = min(grid_width / width, grid_height / height)
        if width * height >= self.min_tokens * self.cell_size**2:
            scale = min(1.0, scale)
        scaled_width = max(1, min(grid_width, math.floor(width * scale)))
        scaled_height = max(1, min(grid_height, math.floor(height * scale)))
        scaled = picture.resize((scaled_width, scaled_height), self.resample)
        return [self._normalized(scaled.crop((0, 0, grid_width, grid_height)))]  # a crop is black beyond the image

    def with_token_limit(self, tokens: int) -> "PaddedGridGeometry":
        return replace(self, min_tokens=min(self.min_tokens, tokens), max_tokens=min(self.max_tokens, tokens))

    def _cells(self, size: ImageSize, low_detail: bool) -> ImageSize:
        """Returns the columns and rows of an image's grid."""
        width, height = size
        max_tokens = self.max_tokens
        if low_detail:
            max_tokens = min(max_tokens, max(1, LOW_DETAIL_PIXELS // self.cell_size**2))
        cells = self._covering(width, height)
        if math.prod(cells) < self.min_tokens:
            growth = math.sqrt(self.min_tokens * self.cell_size**2 / (width * height))
            cells = self._covering(math.ceil(width * growth), math.ceil(height * growth))
        if math.prod(cells) <= max_tokens:
            return cells

        def cells_at(scaled_height: int) -> ImageSize:
            return self._covering(max(1, math.floor(width * scaled_height / height)), scaled_height)

        tallest = bisect.bisect_right(range(1, height + 1), max_tokens, key=lambda tall: math.prod(cells_at(tall)))
        return cells_at(tallest) if tallest else (1, 1)

    def _covering(self, width: int, height: int) -> ImageSize:
        return math.ceil(width / self.cell_size), math.ceil(height / self.cell_size)
