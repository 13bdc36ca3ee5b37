"""Turns a trainer's images into the URLs that a fleet takes. It needs no imaging library of its own."""

import base64
import io
import os
from pathlib import Path
from typing import Any

from shoal.client.http_client import Json


def encode_image(image: Any) -> str:
    """Returns a URL for a PIL image, a file's bytes or a `Path`. A string is taken to be a URL already."""
    if isinstance(image, str):
        return image
    if isinstance(image, os.PathLike):
        image = Path(image).read_bytes()
    elif hasattr(image, "save"):
        file = io.BytesIO()
        # PNG loses nothing, but cannot hold these modes.
        lossless = image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV", "F") else image
        lossless.save(file, "PNG", compress_level=1)
        image = file.getvalue()
    if not isinstance(image, bytes | bytearray | memoryview):
        raise TypeError(f"an image is a PIL image, bytes, a Path or a URL, not a {type(image).__name__}")
    return f"data:;base64,{base64.b64encode(image).decode()}"


def encode_prompt_images(images: Any) -> list[str]:
    """Returns the URLs of one prompt's images, given a list of them, one image, or None."""
    if images is None:
        return []
    return list(map(encode_image, images if isinstance(images, list | tuple) else [images]))


def encode_chat_images(messages: list[Json]) -> list[Json]:
    """Returns the messages with OpenAI's `image_url` parts in place of transformers' `image` parts."""
    return [
        message | {"content": list(map(_encode_part, message["content"]))}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def _encode_part(part: Any) -> Any:
    if not (isinstance(part, dict) and part.get("type") == "image"):
        return part
    image = Path(part["path"]) if part.get("path") else part.get("url") or part.get("image")
    return {"type": "image_url", "image_url": {"url": encode_image(image)}}
