"""From a file's bytes to the picture that a viewer would show, in RGB."""

import contextlib
import io
import warnings

from PIL import Image, ImageOps, UnidentifiedImageError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def decode(data: bytes, most_pixels: int | None = None) -> Image.Image:
    """Upright, on white, and of an animation the first frame. Raises ValueError."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            picture: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if most_pixels and picture.width * picture.height > most_pixels:
            raise ValueError(f"it has {picture.width} by {picture.height} pixels, and the limit is {most_pixels:,}")
        picture.load()
        with contextlib.suppress(Exception):  # damaged EXIF data, which a viewer passes over
            picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith("I"):  # 16 bits of grey, which converting would clip
            picture = picture.convert("I").point(lambda value: value / 257).convert("L")
        if not picture.has_transparency_data:
            return picture.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
    except UnidentifiedImageError:
        raise ValueError(f"it is in none of the formats {', '.join(FORMATS)}") from None
    except ValueError:
        raise
    except Exception as error:  # each decoder has its own
        raise ValueError(f"it cannot be read: {error}") from None
