"""How Gemma 3 and Gemma 4 scale an image. In a placeholder, {1} and {2} are the marks of its beginning and its end."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from shoal.models.vision.geometry import ImageGeometry, ImageSize, ImageTokenLayout

if TYPE_CHECKING:
    from PIL.Image import Image

GEMMA4_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # the sizes of image that Gemma 4 was trained on


@dataclass(frozen=True)
class FixedSizeGeometry(ImageGeometry):
    """Gemma 3's geometry: every image is stretched to one square, and takes the same number of tokens."""

    edge: int
    max_tokens: int

    def token_layout(self, size: ImageSize, low_detail: bool) -> ImageTokenLayout:
        return ImageTokenLayout("\n\n{1}{0}{2}\n\n", 1, self.max_tokens)

    def preprocess(self, picture: "Image", low_detail: bool) -> list[NDArray[np.float32]]:
        return [self._normalized(picture.resize((self.edge, self.edge), self.resample))]

    def with_token_limit(self, tokens: int) -> "FixedSizeGeometry":
        return self


@dataclass(frozen=True)
class TokenBudgetGeometry(ImageGeometry):
    """Gemma 4's geometry: an image keeps its shape, and is scaled up or down until its cells fill a budget."""

    cell_size: int  # the edge in pixels of what becomes one token
    max_tokens: int

    def token_layout(self, size: ImageSize, low_detail: bool) -> ImageTokenLayout:
        return ImageTokenLayout("{1}{0}{2}", 1, math.prod(self._cells(size, low_detail)))

    def preprocess(self, picture: "Image", low_detail: bool) -> list[NDArray[np.float32]]:
        columns, rows = self._cells(picture.size, low_detail)
        return [self._normalized(picture.resize((columns * self.cell_size, rows * self.cell_size), self.resample))]

    def with_token_limit(self, tokens: int) -> "TokenBudgetGeometry":
        budget = max((budget for budget in GEMMA4_TOKEN_BUDGETS if budget <= tokens), default=tokens)
        return replace(self, max_tokens=min(self.max_tokens, budget))

    def _cells(self, size: ImageSize, low_detail: bool) -> ImageSize:
        """Returns the columns and rows of an image's grid."""
        budget = min(self.max_tokens, GEMMA4_TOKEN_BUDGETS[0]) if low_detail else self.max_tokens
        width, height = size
        growth = math.sqrt(budget * self.cell_size**2 / (width * height))
        columns, rows = (math.floor(growth * edge / self.cell_size) for edge in size)
        if not rows:
            return max(1, min(width // height, budget)), 1
        if not columns:
            return 1, min(height // width, budget)
        return columns, rows
