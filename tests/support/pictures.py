"""Requests with pictures, for the small seeded checkpoints that see them."""

import base64

from shoal.api.frontend import Frontend
from shoal.configs.settings import model_settings
from shoal.models.card import read_card
from shoal.ops.seeded.pictures import (
    IMAGE_TOKEN,
    SEEING,
    SEEING_VOCAB,
    TEMPLATE,
    as_file,
    noise,
    processor,
    seeing,
    seeing_checkpoint,
)

__all__ = [
    "IMAGE_TOKEN",
    "SEEING",
    "SEEING_VOCAB",
    "TEMPLATE",
    "as_file",
    "asking",
    "data_url",
    "message",
    "new_frontend",
    "noise",
    "processor",
    "seeing",
    "seeing_checkpoint",
]


def data_url(picture):
    file = picture if isinstance(picture, bytes) else as_file(picture)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def message(*parts, **options):
    """Of texts, and of pictures, files or URLs."""

    def part(given):
        if isinstance(given, str) and not given.startswith(("http", "data:", "file:")):
            return {"type": "text", "text": given}
        return {
            "type": "image_url",
            "image_url": {"url": given if isinstance(given, str) else data_url(given)} | options,
        }

    return [{"role": "user", "content": list(map(part, parts))}]


def new_frontend(folder, **settings):
    checked = model_settings({"model": str(folder)} | settings)
    return Frontend(checked, read_card(checked))


def asking(folder, *parts):
    """The request of a chat with one message."""
    body = {
        "messages": message(*parts),
        "max_tokens": 8,
        "seed": 1,
        "logprobs": True,
        "logit_bias": {IMAGE_TOKEN: -100},
    }
    return new_frontend(folder).chat(body).requests()[0]
