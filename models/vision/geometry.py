"""How a family scales a picture and cuts it up. The gateway counts its tokens by the same rules."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSize = tuple[int, int]  # width and height

_LOW_PIXELS = 512 * 512
_LONGEST_EDGE, _WIDEST_RATIO = 4096, 200


class ImageTokenLayout(NamedTuple):
    placeholder: str  # that stands for the picture in a prompt, with {0} for each run of image tokens
    num_runs: int
    tokens_per_run: int  # of each
    num_columns: int = 0  # of a run's grid, if its tokens have positions of their own


@dataclass(frozen=True)
class ImageGeometry(ABC):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: int  # as Pillow numbers them

    @abstractmethod
    def token_layout(self, size: ImageSize, low: bool) -> ImageTokenLayout:
        """In `low` detail it takes fewer tokens. Raises ValueError."""

    @abstractmethod
    def preprocess(self, picture: "Image", low: bool) -> list[NDArray[np.float32]]:
        """The tower's input for each run, [3, height, width]."""

    @abstractmethod
    def with_token_limit(self, tokens: int) -> "ImageGeometry":
        """Which gives a picture no more than that many image tokens, as far as a tile or a row of cells allows."""

    def _normalized(self, picture: "Image") -> NDArray[np.float32]:
        values: NDArray[np.float32] = (np.asarray(picture) / 255).astype(np.float32)
        values -= np.array(self.mean, np.float32)
        values /= np.array(self.std, np.float32)
        return values.transpose(2, 0, 1)


@dataclass(frozen=True)
class TileGeometry(ImageGeometry):
    """SmolVLM's: square tiles of the picture at a fixed length, and then the whole as one more."""

    longest_edge: int
    tile_size: int
    tokens_per_tile: int
    splits_image: bool

    def token_layout(self, size: ImageSize, low: bool) -> ImageTokenLayout:
        columns, rows = (edge // self.tile_size for edge in self._sizes(size, low)[1])
        fence = "<fake_token_around_image>"
        if columns * rows == 1:
            return ImageTokenLayout(f"{fence}<global-img>{{0}}{fence}", 1, self.tokens_per_tile)
        lines = ("".join(f"{fence}<row_{r + 1}_col_{c + 1}>{{0}}" for c in range(columns)) for r in range(rows))
        return ImageTokenLayout(
            "\n".join([*lines, "", f"{fence}<global-img>{{0}}{fence}"]), columns * rows + 1, self.tokens_per_tile
        )

    def preprocess(self, picture: "Image", low: bool) -> list[NDArray[np.float32]]:
        for size in self._sizes(picture.size, low):
            picture = picture.resize(size, self.resample)
        corners = (
            (x, y) for y in range(0, picture.height, self.tile_size) for x in range(0, picture.width, self.tile_size)
        )
        tiles = [picture.crop((x, y, x + self.tile_size, y + self.tile_size)) for x, y in corners]
        if len(tiles) > 1:
            tiles.append(picture.resize((self.tile_size, self.tile_size), self.resample))
        return list(map(self._normalized, tiles))

    def with_token_limit(self, tokens: int) -> "TileGeometry":
        edge = math.isqrt(max(0, tokens // self.tokens_per_tile - 1))
        return (
            replace(self, longest_edge=min(self.longest_edge, edge * self.tile_size))
            if edge > 1
            else replace(self, splits_image=False)
        )

    def _sizes(self, size: ImageSize, low: bool) -> tuple[ImageSize, ImageSize]:
        """It is scaled twice: to its length, and to whole tiles."""

        def scaled(own: ImageSize, longest: int, multiple: int) -> ImageSize:
            ratio = own[0] / own[1]
            shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
            shorter = max(1, shorter + -shorter % multiple) if shorter or multiple <= 2 else multiple
            return (longest, shorter) if ratio >= 1 else (shorter, longest)

        first = scaled(size, min(self.longest_edge, _LONGEST_EDGE), 2)
        if low or not self.splits_image:
            return first, (self.tile_size, self.tile_size)
        return first, scaled(first, math.ceil(max(first) / self.tile_size) * self.tile_size, self.tile_size)


@dataclass(frozen=True)
class GridGeometry(ImageGeometry):
    """Qwen's: about the picture's own size, with a token for each cell."""

    cell_size: int
    min_pixels: int
    max_pixels: int

    def token_layout(self, size: ImageSize, low: bool) -> ImageTokenLayout:
        columns, rows = self._cells(size, low)
        return ImageTokenLayout("{0}", 1, columns * rows, columns)

    def preprocess(self, picture: "Image", low: bool) -> list[NDArray[np.float32]]:
        columns, rows = self._cells(picture.size, low)
        return [self._normalized(picture.resize((columns * self.cell_size, rows * self.cell_size), self.resample))]

    def with_token_limit(self, tokens: int) -> "GridGeometry":
        most = min(self.max_pixels, tokens * self.cell_size**2)
        return replace(self, min_pixels=min(self.min_pixels, most // 2), max_pixels=most)

    def _cells(self, size: ImageSize, low: bool) -> ImageSize:
        if max(size) > _WIDEST_RATIO * min(size):
            raise ValueError(f"one of its sides is more than {_WIDEST_RATIO} times the other")
        most = min(self.max_pixels, _LOW_PIXELS) if low else self.max_pixels
        columns, rows = (round(edge / self.cell_size) for edge in size)
        if (pixels := columns * rows * self.cell_size**2) > most:
            shrink = math.sqrt(math.prod(size) / most)
            columns, rows = (max(1, math.floor(edge / shrink / self.cell_size)) for edge in size)
        elif pixels < self.min_pixels:
            growth = math.sqrt(self.min_pixels / math.prod(size))
            columns, rows = (math.ceil(edge * growth / self.cell_size) for edge in size)
        return columns, rows
