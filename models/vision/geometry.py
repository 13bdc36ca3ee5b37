"""How each family scales an image and cuts it up. The gateway counts an image's tokens by the same rules."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSize = tuple[int, int]  # width and height

LOW_DETAIL_PIXELS = 512 * 512
_LONGEST_EDGE = 4096
_MAX_ASPECT_RATIO = 200


def pad_with_black(picture: "Image", size: ImageSize) -> "Image":
    """Returns the picture at the top left of a black one of that size."""
    return picture.crop((0, 0, *size))


def split_into_tiles(picture: "Image", size: int) -> list["Image"]:
    """Returns the picture's square tiles, row by row."""
    corners = ((x, y) for y in range(0, picture.height, size) for x in range(0, picture.width, size))
    return [picture.crop((x, y, x + size, y + size)) for x, y in corners]


class ImageTokenLayout(NamedTuple):
    """The tokens that stand for one image in a prompt."""

    placeholder: str  # the image's text in a prompt, with {0} for each run of image tokens
    num_runs: int
    tokens_per_run: int
    num_columns: int = 0  # of a run's grid, if its tokens have positions of their own


@dataclass(frozen=True)
class ImageGeometry(ABC):
    """A family's rules for resizing and normalizing images."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: int  # as Pillow numbers them

    template_token: ClassVar[str] = ""  # what a chat template writes for an image, if config.json has no id for it

    @abstractmethod
    def token_layout(self, size: ImageSize, low_detail: bool) -> ImageTokenLayout:
        """Returns the tokens of an image of that size, which are fewer in low detail. Raises ValueError."""

    @abstractmethod
    def preprocess(self, picture: "Image", low_detail: bool) -> list[NDArray[np.float32]]:
        """Returns the pieces that the tower takes one by one, usually [3, height, width].

        Their features, end to end, are those of the image's tokens in order.
        """

    @abstractmethod
    def with_token_limit(self, tokens: int) -> "ImageGeometry":
        """Returns a geometry that gives an image at most that many tokens, as far as whole tiles or cells allow."""

    def _normalized(self, picture: "Image") -> NDArray[np.float32]:
        values: NDArray[np.float32] = (np.asarray(picture) / 255).astype(np.float32)
        values -= np.array(self.mean, np.float32)
        values /= np.array(self.std, np.float32)
        return values.transpose(2, 0, 1)


@dataclass(frozen=True)
class TileGeometry(ImageGeometry):
    """SmolVLM's geometry: square tiles of the image scaled to a fixed length, and then the whole image as one more."""

    longest_edge: int
    tile_size: int
    tokens_per_tile: int
    splits_image: bool

    def token_layout(self, size: ImageSize, low_detail: bool) -> ImageTokenLayout:
        columns, rows = (edge // self.tile_size for edge in self._sizes(size, low_detail)[1])
        separator = "<fake_token_around_image>"
        if columns * rows == 1:
            return ImageTokenLayout(f"{separator}<global-img>{{0}}{separator}", 1, self.tokens_per_tile)
        lines = ("".join(f"{separator}<row_{r + 1}_col_{c + 1}>{{0}}" for c in range(columns)) for r in range(rows))
        return ImageTokenLayout(
            "\n".join([*lines, "", f"{separator}<global-img>{{0}}{separator}"]),
            columns * rows + 1,
            self.tokens_per_tile,
        )

    def preprocess(self, picture: "Image", low_detail: bool) -> list[NDArray[np.float32]]:
        for size in self._sizes(picture.size, low_detail):
            picture = picture.resize(size, self.resample)
        tiles = split_into_tiles(picture, self.tile_size)
        if len(tiles) > 1:
            tiles.append(picture.resize((self.tile_size, self.tile_size), self.resample))
        return list(map(self._normalized, tiles))

    def with_token_limit(self, tokens: int) -> "TileGeometry":
        edge = math.isqrt(max(0, tokens // self.tokens_per_tile - 1))
        if edge > 1:
            return replace(self, longest_edge=min(self.longest_edge, edge * self.tile_size))
        return replace(self, splits_image=False)

    def _sizes(self, size: ImageSize, low_detail: bool) -> tuple[ImageSize, ImageSize]:
        """Returns the two sizes that an image is scaled to in turn: its fixed length, and then whole tiles."""

        def scaled(original: ImageSize, longest: int, multiple: int) -> ImageSize:
            ratio = original[0] / original[1]
            shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
            shorter = max(1, shorter + -shorter % multiple) if shorter or multiple <= 2 else multiple
            return (longest, shorter) if ratio >= 1 else (shorter, longest)

        first = scaled(size, min(self.longest_edge, _LONGEST_EDGE), 2)
        if low_detail or not self.splits_image:
            return first, (self.tile_size, self.tile_size)
        return first, scaled(first, math.ceil(max(first) / self.tile_size) * self.tile_size, self.tile_size)


@dataclass(frozen=True)
class GridGeometry(ImageGeometry):
    """Qwen's geometry: the image keeps about its own size, and has a token for each cell of a grid."""

    cell_size: int
    min_pixels: int
    max_pixels: int

    def token_layout(self, size: ImageSize, low_detail: bool) -> ImageTokenLayout:
        columns, rows = self._cells(size, low_detail)
        return ImageTokenLayout("{0}", 1, columns * rows, columns)

    def preprocess(self, picture: "Image", low_detail: bool) -> list[NDArray[np.float32]]:
        columns, rows = self._cells(picture.size, low_detail)
        return [self._normalized(picture.resize((columns * self.cell_size, rows * self.cell_size), self.resample))]

    def with_token_limit(self, tokens: int) -> "GridGeometry":
        max_pixels = min(self.max_pixels, tokens * self.cell_size**2)
        return replace(self, min_pixels=min(self.min_pixels, max_pixels // 2), max_pixels=max_pixels)

    def _cells(self, size: ImageSize, low_detail: bool) -> ImageSize:
        """Returns the columns and rows of an image's grid."""
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            raise ValueError(f"one of its sides is more than {_MAX_ASPECT_RATIO} times the other")
        max_pixels = min(self.max_pixels, LOW_DETAIL_PIXELS) if low_detail else self.max_pixels
        columns, rows = (round(edge / self.cell_size) for edge in size)
        pixels = columns * rows * self.cell_size**2
        if pixels > max_pixels:
            shrink = math.sqrt(math.prod(size) / max_pixels)
            columns, rows = (max(1, math.floor(edge / shrink / self.cell_size)) for edge in size)
        elif pixels < self.min_pixels:
            growth = math.sqrt(self.min_pixels / math.prod(size))
            columns, rows = (math.ceil(edge * growth / self.cell_size) for edge in size)
        return columns, rows
