"""`SeededVisionFamily`: how to make a small checkpoint of a vision family, and how its oracle takes images."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image
from torch import Tensor

from shoal.models.loading.normalization import Renames
from shoal.models.spec import HFConfig
from shoal.ops.seeded.shapes import TINY_VOCAB

IMAGE_TOKEN = TINY_VOCAB
VISION_VOCAB_SIZE = TINY_VOCAB + 1


def processor_outputs(outputs: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
    """Returns the inputs of a model that takes just what its image processor gives."""
    return outputs


def with_token_types(outputs: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
    """Returns the inputs of a model that must also be told which tokens are an image's."""
    return outputs | {"mm_token_type_ids": (tokens == IMAGE_TOKEN).int()}


@dataclass(frozen=True)
class SeededVisionFamily:
    """A vision family at a small size."""

    shape: HFConfig  # its config. The text_config adds to `TINY_SHAPE`
    processor_class: str  # the name of transformers' image processor
    processor_settings: HFConfig  # the content of preprocessor_config.json
    # Returns the model's inputs other than its tokens, from the image processor's outputs and the tokens.
    model_inputs: Callable[[dict[str, Any], Tensor], dict[str, Any]] = processor_outputs
    num_probe_images: int = 1  # how many small images fit in 300 tokens, where their marks take a token for each byte
    image_token_key: str = "image_token_id"
    template_image_token: str = "<image>"  # what its chat template writes for an image
    # Stands in for an image processor that needs torchvision, which Shoal does without.
    process_images: Callable[[list[Image]], dict[str, Any]] | None = None
    renames: Renames = ()  # from the names that transformers saves to the published ones, where they differ
    needs_generation_masks: bool = False  # its forward pass would make other attention masks than `generate` does
