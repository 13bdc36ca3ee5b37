"""`VisionFamily`, the description of a vision-language family, and the readers that the families share.

The gateway reads these descriptions too, so no module of this package imports torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shoal.models.spec import BidirectionalImageSpec, FusedRows, HFConfig
from shoal.models.vision.geometry import ImageGeometry

Tensor = Any  # torch's, which the gateway's modules may not import, even for annotations
Colors = tuple[float, ...]  # a value for each of red, green and blue

CLIP_MEAN_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
HALF_MEAN_STD = (0.5,) * 3, (0.5,) * 3
# Pillow's numbers for its resampling filters.
LANCZOS = 1
BILINEAR = 2
BICUBIC = 3
# The renames of a checkpoint that holds a whole causal model beside its tower, as LLaVA's does.
NESTED_HEAD_RENAMES = ((r"^language_model\.lm_head\.", "lm_head."),)


class ProcessorSettings(NamedTuple):
    """The files in which a checkpoint describes its processor."""

    image: HFConfig  # the image processor's settings
    processor: HFConfig  # processor_config.json, which may be empty

    def normalization(self, default_mean_std: tuple[Colors, Colors], default_filter: int) -> tuple[Colors, Colors, int]:
        """Returns the mean, the standard deviation and the resampling filter, with which every geometry begins."""
        mean = tuple(map(float, self.image.get("image_mean", default_mean_std[0])))
        std = tuple(map(float, self.image.get("image_std", default_mean_std[1])))
        return mean, std, self.image.get("resample", default_filter)


class TowerParts(NamedTuple):
    """A built tower, as a family's `encode` gets it."""

    modules: Sequence[Any]  # in the order of `VisionFamily.modules`
    config: Any  # transformers' config of the whole model
    integers: Callable[[Any], Tensor]  # makes an int64 tensor on the tower's device, from lists


def _vision_config(config: Any) -> tuple[Any, ...]:
    return (config.vision_config,)


def whole_config(config: Any) -> tuple[Any, ...]:
    """Returns the arguments of a module that is built from the whole model's config."""
    return (config,)


@dataclass(frozen=True)
class TowerModule:
    """One of the modules from transformers that a tower consists of."""

    name: str  # within transformers' model. A checkpoint may leave out a leading "model."
    class_name: str  # in the family's modeling file, or else as "package.modeling_file:Class"
    arguments: Callable[[Any], tuple[Any, ...]] = _vision_config  # of the class, from the whole model's config


@dataclass(frozen=True)
class VisionFamily:
    """How a vision-language family is made of a text decoder and a vision tower."""

    text_model_type: str  # the decoder's family; empty if its text_config names that
    modules: tuple[TowerModule, ...]
    geometry: Callable[[HFConfig, ProcessorSettings], ImageGeometry]  # takes the whole of config.json
    # Turns one of the geometry's pieces into features, [tokens, hidden_size]: one for the embedding, and then one for
    # each deepstack layer.
    encode: Callable[[TowerParts, Tensor], Sequence[Tensor]]
    defaults: HFConfig = field(default_factory=dict)  # the decoder's defaults, where they differ from its family's
    # Whether the head is tied if the top of config.json does not say. None leaves it to the decoder's config.
    tied_by_default: bool | None = None
    image_token_keys: tuple[str, ...] = ("image_token_id", "image_token_index")  # the first that config.json has
    default_image_token: int | None = None
    decoder_prefix: str = "model.language_model."  # of the decoder's tensors within transformers' model
    # As `TopLevelNames.renames`. They must give the head the name lm_head, and the tower's tensors transformers' names,
    # with or without a leading "model.". The decoder's tensors may stay under any prefix.
    renames: tuple[tuple[str, str], ...] = ()
    unused_prefixes: tuple[str, ...] = ()  # of tensors that are never loaded, such as an audio tower's
    num_deepstack_layers: Callable[[HFConfig], int] | None = None  # takes the vision config
    mrope_section: tuple[int, ...] = ()  # how many of RoPE's pairs rotate by time, by row and by column
    mrope_interleaved: bool = False  # whether the three kinds of pair alternate
    text_overrides: HFConfig = field(default_factory=dict)  # replace what the decoder's config says
    # The tokens that are {1}, {2} and so on in the geometry's placeholders: each one's key in config.json, without its
    # ending of _id or _index, and its default.
    mark_tokens: dict[str, int] = field(default_factory=dict)
    template_writes_first_mark: bool = False  # a chat template writes that for an image, and not the image token
    may_be_text_only: bool = False  # a checkpoint without a tower or an image processor is served without images
    # Says whether and how an image's tokens attend both ways, given the whole of config.json and the geometry.
    bidirectional: Callable[[HFConfig, ImageGeometry], BidirectionalImageSpec | None] | None = None
    # Returns the whole of config.json as transformers should read it, or raises StartupError for what is not supported.
    normalize_config: Callable[[HFConfig], HFConfig] = dict
    # Returns the decoder's config as its family in Shoal should read it, where `text_model_type` is empty.
    normalize_text_config: Callable[[HFConfig], HFConfig] = dict
    fused_rows: Callable[[HFConfig], list[FusedRows]] | None = None  # lists those that a checkpoint may have
