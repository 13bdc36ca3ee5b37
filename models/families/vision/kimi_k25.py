"""Kimi K2.5, whose tower is MoonViT. An image keeps its size up to a limit, and is padded to whole cells."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from shoal.configs.errors import StartupError
from shoal.models.families.config_keys import read_choice, read_positive_int
from shoal.models.families.vision.family import (
    BICUBIC,
    HALF_MEAN_STD,
    NESTED_HEAD_RENAMES,
    ProcessorSettings,
    Tensor,
    TowerModule,
    TowerParts,
    VisionFamily,
    whole_config,
)
from shoal.models.key_format import describe, describe_record
from shoal.models.spec import FusedRows, HFConfig
from shoal.models.vision.geometry import LOW_DETAIL_PIXELS, ImageGeometry, ImageSize, ImageTokenLayout, pad_with_black

if TYPE_CHECKING:
    from PIL.Image import Image

# transformers' name for each key of the published vision config.
_TOWER_KEYS = {
    "vt_hidden_size": "hidden_size",
    "vt_intermediate_size": "intermediate_size",
    "vt_num_attention_heads": "num_attention_heads",
    "vt_num_hidden_layers": "num_hidden_layers",
    "init_pos_emb_height": "pos_emb_height",
    "init_pos_emb_width": "pos_emb_width",
    "init_pos_emb_time": "pos_emb_time",
}
_TOP_KEYS = {"mm_hidden_size": "projection_hidden_size", "projector_ln_eps": "projection_layer_norm_eps"}
# The published code has other choices for these keys, and transformers has only this one.
_ONLY_CHOICES = {
    "merge_type": "sd2_tpool",
    "mm_projector_type": "patchmerger",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}

_BLOCK = r"^(vision_tower\.encoder\.blocks\.\d+)\."
_RENAMES = (
    *NESTED_HEAD_RENAMES,
    (r"^language_model\.model\.blocks\.", "language_model.model.layers."),  # as transformers 5.27 saves them
    # The published names count norms and matrices from 0, and transformers' count from 1.
    (_BLOCK + r"(norm|mlp\.fc)1\.", r"\1.\g<2>2."),
    (_BLOCK + r"(norm|mlp\.fc)0\.", r"\1.\g<2>1."),
    (_BLOCK + r"wo\.", r"\1.attn.proj."),
    (r"^vision_tower\.encoder\.blocks\.", "model.vision_tower.layers."),
    (r"^vision_tower\.patch_embed\.pos_emb\.weight$", "vision_tower.patch_embed.pos_emb.position_embeddings"),
    (r"^vision_tower\.(encoder\.)?", "model.vision_tower."),
    (r"^mm_projector\.proj\.0\.", "mm_projector.in_proj."),
    (r"^mm_projector\.proj\.2\.", "mm_projector.out_proj."),
    (r"^mm_projector\.", "model.mm_projector."),
)


@dataclass(frozen=True)
class MoonVitGeometry(ImageGeometry):
    """Shrinks an image to about `max_patches`, and pads it to whole cells, each of which is a token."""

    patch_size: int
    merge_size: int  # patches along the side of a cell
    max_patches: int
    max_patches_per_side: int
    max_tokens: int = 0  # if set, a limit that holds after padding too

    def token_layout(self, size: ImageSize, low_detail: bool) -> ImageTokenLayout:
        return ImageTokenLayout("{0}", 1, math.prod(self._cells(self._scaled(size, low_detail))))

    def preprocess(self, picture: "Image", low_detail: bool) -> list[NDArray[np.float32]]:
        size = self._scaled(picture.size, low_detail)
        width, height = (count * self.patch_size * self.merge_size for count in self._cells(size))
        return [self._normalized(pad_with_black(picture.resize(size, self.resample), (width, height)))]

    def with_token_limit(self, tokens: int) -> "MoonVitGeometry":
        return replace(self, max_tokens=tokens)

    def _cells(self, size: ImageSize) -> ImageSize:
        columns, rows = (math.ceil(edge / (self.patch_size * self.merge_size)) for edge in size)
        return columns, rows

    def _scaled(self, size: ImageSize, low_detail: bool) -> ImageSize:
        """Returns the size of the image before it is padded."""
        max_patches = min(self.max_patches, LOW_DETAIL_PIXELS // self.patch_size**2) if low_detail else self.max_patches
        num_patches = math.prod(max(1, edge // self.patch_size) for edge in size)
        longest_edge = self.max_patches_per_side * self.patch_size
        scale = min(1.0, math.sqrt(max_patches / num_patches), longest_edge / max(size))
        while True:
            width, height = (max(1, int(edge * scale)) for edge in size)
            if not self.max_tokens or math.prod(self._cells((width, height))) <= self.max_tokens:
                return width, height
            scale *= 0.99


@describe.register
def _(geometry: MoonVitGeometry) -> str:
    return describe_record(
        "MoonVitGeometry",
        mean=geometry.mean,
        std=geometry.std,
        resample=geometry.resample,
        patch_size=geometry.patch_size,
        merge_size=geometry.merge_size,
        max_patches=geometry.max_patches,
        max_patches_per_side=geometry.max_patches_per_side,
        max_tokens=geometry.max_tokens,
    )


def _with_transformers_keys(config: HFConfig) -> HFConfig:
    """Returns the config with transformers' keys beside the published ones, which transformers would ignore."""
    tower = {key: value for key, value in (config.get("vision_config") or {}).items() if key != "model_type"}
    for key, choice in _ONLY_CHOICES.items():
        read_choice(tower, key, choice)
    tower |= {new: tower[published] for published, new in _TOWER_KEYS.items() if published in tower}
    top = {new: tower[published] for published, new in _TOP_KEYS.items() if published in tower}
    return config | top | {"vision_config": tower}


def _read_geometry(config: HFConfig, settings: ProcessorSettings) -> MoonVitGeometry:
    """Reads transformers' settings, or the published ones, which are under media_proc_cfg."""
    image = settings.image | (settings.image.get("media_proc_cfg") or {})
    if image.get("fixed_output_tokens"):
        raise StartupError("an image processor with fixed_output_tokens is not supported")
    side_limit = (image.get("size") or {}).get("max_height", 512)
    return MoonVitGeometry(
        *settings._replace(image=image).normalization(HALF_MEAN_STD, BICUBIC),
        patch_size=read_positive_int(image, "patch_size", 14),
        merge_size=read_positive_int(image, "merge_kernel_size", image.get("merge_size", 2)),
        max_patches=read_positive_int(image, "in_patch_limit", image.get("max_patches", 16384)),
        max_patches_per_side=read_positive_int(image, "patch_limit_on_one_side", side_limit),
    )


def _fused_rows(config: HFConfig) -> list[FusedRows]:
    """Returns where each layer's queries, keys and values are in its published `wqkv`.

    There, RoPE pairs a channel with its neighbour. transformers pairs it with the one half-way along the head.
    """
    tower = config["vision_config"]
    width = read_positive_int(tower, "hidden_size", 1152)
    channels = range(width // read_positive_int(tower, "num_attention_heads", 16))
    orders: dict[str, tuple[int, ...]] = dict.fromkeys("qk", (*channels[::2], *channels[1::2])) | {"v": ()}
    return [
        FusedRows(
            f"model.vision_tower.layers.{layer}.attn.{letter}_proj.{kind}",
            f"model.vision_tower.layers.{layer}.wqkv.{kind}",
            range(i * width, (i + 1) * width),
            order,
        )
        for layer in range(read_positive_int(tower, "num_hidden_layers", 27))
        for i, (letter, order) in enumerate(orders.items())
        for kind in ("weight", "bias")
    ]


def split_into_patches(pixels: Tensor, size: int) -> tuple[Tensor, list[int]]:
    """Returns an image's patches row by row, [patches, 3, size, size], and its frames, rows and columns of them."""
    rows, columns = (edge // size for edge in pixels.shape[1:])
    return pixels.reshape(3, rows, size, columns, size).permute(1, 3, 0, 2, 4).flatten(0, 1), [1, rows, columns]


def _encode(tower: TowerParts, pixels: Tensor) -> list[Tensor]:
    encoder, projector = tower.modules
    patches, grid = split_into_patches(pixels, tower.config.vision_config.patch_size)
    return [projector(encoder(patches, grid_thw=tower.integers([grid])).pooler_output)[:, 0]]


KIMI_K25 = VisionFamily(
    text_model_type="kimi_k2",
    modules=(
        TowerModule("model.vision_tower", "Kimi_K25VisionModel"),
        TowerModule("model.mm_projector", "Kimi_K25MultimodalProjection", whole_config),
    ),
    geometry=_read_geometry,
    encode=_encode,
    defaults={"float32_router": True},
    tied_by_default=True,
    image_token_keys=("image_token_id", "media_placeholder_token_id"),
    default_image_token=163605,
    renames=_RENAMES,
    normalize_config=_with_transformers_keys,
    fused_rows=_fused_rows,
)
