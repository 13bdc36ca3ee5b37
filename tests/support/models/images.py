"""Requests with pictures, for the small seeded checkpoints that see them."""

import base64

from shoal.api.frontend import Frontend
from shoal.configs.settings import build_model_settings
from shoal.models.config import read_model_config
from shoal.ops.seeded.vision import (
    IMAGE_TOKEN,
    VISION_CHAT_TEMPLATE,
    VISION_SHAPES,
    VISION_VOCAB_SIZE,
    bind_images,
    hf_image_processor,
    image_file_bytes,
    noise_image,
    vision_checkpoint,
)

__all__ = [
    "IMAGE_TOKEN",
    "VISION_CHAT_TEMPLATE",
    "VISION_SHAPES",
    "VISION_VOCAB_SIZE",
    "bind_images",
    "data_url",
    "hf_image_processor",
    "image_file_bytes",
    "image_request",
    "new_frontend",
    "noise_image",
    "user_messages",
    "vision_checkpoint",
]


def data_url(picture):
    file = picture if isinstance(picture, bytes) else image_file_bytes(picture)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def user_messages(*parts, **options):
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
    checked = build_model_settings({"model": str(folder)} | settings)
    return Frontend(checked, read_model_config(checked))


def image_request(folder, *parts):
    """The request of a chat with one message."""
    body = {
        "messages": user_messages(*parts),
        "max_tokens": 8,
        "seed": 1,
        "logprobs": True,
        "logit_bias": {IMAGE_TOKEN: -100},
    }
    return new_frontend(folder).prepare_chat(body).requests()[0]
