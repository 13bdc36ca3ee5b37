"""How a family scales a picture and cuts it up. The gateway counts its tokens by the same rules."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # width and height

_LOW_PIXELS = 512 * 512
_LONGEST_EDGE, _WIDEST_RATIO = 4096, 200


class Layout(NamedTuple):
    text: str  # that stands for the picture in a prompt, with {0} for each run of image tokens
    runs: int
    length: int  # of each
    columns: int = 0  # of a run's grid, if its tokens have positions of their own


@dataclass(frozen=True)
class Geometry(ABC):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: int  # as Pillow numbers them

    @abstractmethod
    def layout(self, size: Size, low: bool) -> Layout:
        """In `low` detail it takes fewer tokens. Raises ValueError."""

    @abstractmethod
    def pieces(self, picture: "Image", low: bool) -> list[NDArray[np.float32]]:
        """The tower's input for each run, [3, height, width]."""

    @abstractmethod
    def within(self, tokens: int) -> "Geometry":
        """Which gives a picture no more than that many image tokens, as far as a tile or a row of cells allows."""

    def _normalized(self, picture: "Image") -> NDArray[np.float32]:
        values: NDArray[np.float32] = (np.asarray(picture) / 255).astype(np.float32)
        values -= np.array(self.mean, np.float32)
        values /= np.array(self.std, np.float32)
        return values.transpose(2, 0, 1)


@dataclass(frozen=True)
class Tiles(Geometry):
    """SmolVLM's: square tiles of the picture at a fixed length, and then the whole as one more."""

    longest: int
    tile: int
    tokens: int
    splits: bool

    def layout(self, size: Size, low: bool) -> Layout:
        columns, rows = (edge // self.tile for edge in self._sizes(size, low)[1])
        fence = "<fake_token_around_image>"
        if columns * rows == 1:
            return Layout(f"{fence}<global-img>{{0}}{fence}", 1, self.tokens)
        lines = ("".join(f"{fence}<row_{r + 1}_col_{c + 1}>{{0}}" for c in range(columns)) for r in range(rows))
        return Layout("\n".join([*lines, "", f"{fence}<global-img>{{0}}{fence}"]), columns * rows + 1, self.tokens)

    def pieces(self, picture: "Image", low: bool) -> list[NDArray[np.float32]]:
        for size in self._sizes(picture.size, low):
            picture = picture.resize(size, self.resample)
        corners = ((x, y) for y in range(0, picture.height, self.tile) for x in range(0, picture.width, self.tile))
        tiles = [picture.crop((x, y, x + self.tile, y + self.tile)) for x, y in corners]
        if len(tiles) > 1:
            tiles.append(picture.resize((self.tile, self.tile), self.resample))
        return list(map(self._normalized, tiles))

    def within(self, tokens: int) -> "Tiles":
        edge = math.isqrt(max(0, tokens // self.tokens - 1))
        return replace(self, longest=min(self.longest, edge * self.tile)) if edge > 1 else replace(self, splits=False)

    def _sizes(self, size: Size, low: bool) -> tuple[Size, Size]:
        """It is scaled twice: to its length, and to whole tiles."""

        def scaled(own: Size, longest: int, multiple: int) -> Size:
            ratio = own[0] / own[1]
            shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
            shorter = max(1, shorter + -shorter % multiple) if shorter or multiple <= 2 else multiple
            return (longest, shorter) if ratio >= 1 else (shorter, longest)

        first = scaled(size, min(self.longest, _LONGEST_EDGE), 2)
        if low or not self.splits:
            return first, (self.tile, self.tile)
        return first, scaled(first, math.ceil(max(first) / self.tile) * self.tile, self.tile)


@dataclass(frozen=True)
class Grid(Geometry):
    """Qwen's: about the picture's own size, with a token for each cell."""

    cell: int
    fewest_pixels: int
    most_pixels: int

    def layout(self, size: Size, low: bool) -> Layout:
        columns, rows = self._cells(size, low)
        return Layout("{0}", 1, columns * rows, columns)

    def pieces(self, picture: "Image", low: bool) -> list[NDArray[np.float32]]:
        columns, rows = self._cells(picture.size, low)
        return [self._normalized(picture.resize((columns * self.cell, rows * self.cell), self.resample))]

    def within(self, tokens: int) -> "Grid":
        most = min(self.most_pixels, tokens * self.cell**2)
        return replace(self, fewest_pixels=min(self.fewest_pixels, most // 2), most_pixels=most)

    def _cells(self, size: Size, low: bool) -> Size:
        if max(size) > _WIDEST_RATIO * min(size):
            raise ValueError(f"one of its sides is more than {_WIDEST_RATIO} times the other")
        most = min(self.most_pixels, _LOW_PIXELS) if low else self.most_pixels
        columns, rows = (round(edge / self.cell) for edge in size)
        if (pixels := columns * rows * self.cell**2) > most:
            shrink = math.sqrt(math.prod(size) / most)
            columns, rows = (max(1, math.floor(edge / shrink / self.cell)) for edge in size)
        elif pixels < self.fewest_pixels:
            growth = math.sqrt(self.fewest_pixels / math.prod(size))
            columns, rows = (math.ceil(edge * growth / self.cell) for edge in size)
        return columns, rows
