"""Decodes an image file to the picture that a viewer would show, in RGB."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")

_PIXEL_BYTES = {"JPEG": 12, "WEBP": 20}  # memory for each pixel while a file is decoded
_PLAIN_PIXEL_BYTES = 8  # the other formats need the picture and a rotated copy


def decode_image(data: bytes) -> Image.Image:
    """Returns the picture upright and on white. An animation gives its first frame. Raises ValueError."""
    with _errors_as_value_error():
        picture = _upright(_open(data))
        if picture.mode.startswith("I"):  # 16 bits of grey, which converting would clip
            picture = picture.convert("I").point(lambda value: value / 257).convert("L")
        if not picture.has_transparency_data:
            return picture.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")


def check_image(data: bytes, admit: Callable[[int, int, int], None]) -> tuple[int, int]:
    """Returns the size that `decode_image` would give, once the whole file has proved readable. Raises ValueError.

    Before any pixel is decoded, `admit` gets the header's width and height and the bytes that decoding will take.
    """
    with _errors_as_value_error():
        picture = _open(data)
    pixel_bytes = _PIXEL_BYTES.get((picture.format or "").replace("MPO", "JPEG"), _PLAIN_PIXEL_BYTES)
    admit(picture.width, picture.height, pixel_bytes * picture.width * picture.height)
    with _errors_as_value_error():
        return _upright(picture).size


def _open(data: bytes) -> Image.Image:
    """Opens an image, reading only its header."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)


def _upright(picture: Image.Image) -> Image.Image:
    """Decodes the picture, and applies its EXIF orientation."""
    picture.load()
    with contextlib.suppress(Exception):  # damaged EXIF data, which a viewer passes over
        if picture.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return ImageOps.exif_transpose(picture)
    return picture


@contextlib.contextmanager
def _errors_as_value_error() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(f"it is in none of the formats {', '.join(IMAGE_FORMATS)}") from None
    except ValueError:
        raise
    except Exception as error:  # each decoder has its own
        raise ValueError(f"it cannot be read: {error}") from None
