"""GLM-4.1V and its MoE successors, which take images much as Qwen2-VL does."""

from dataclasses import dataclass, replace

from shoal.models.families.config_keys import read_choice, read_positive_int
from shoal.models.families.vision.family import BICUBIC, CLIP_MEAN_STD, ProcessorSettings, TowerModule, VisionFamily
from shoal.models.families.vision.qwen import encode_grid
from shoal.models.spec import HFConfig
from shoal.models.vision.geometry import GridGeometry, ImageSize

_DENSE: HFConfig = {
    "head_dim": None,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 1,
}
_MOE: HFConfig = {"max_position_embeddings": 65536, "attention_bias": True, "float32_router": True}


@dataclass(frozen=True)
class GlmGridGeometry(GridGeometry):
    """Qwen's geometry, except that an image with a side shorter than a cell is enlarged first."""

    def _cells(self, size: ImageSize, low_detail: bool) -> ImageSize:
        growth = max(1, self.cell_size / min(size))
        return super()._cells((int(size[0] * growth), int(size[1] * growth)), low_detail)


def _read_geometry(config: HFConfig, settings: ProcessorSettings) -> GlmGridGeometry:
    image = settings.image
    size = image.get("size") or {}
    num_frames = read_positive_int(image, "temporal_patch_size", 2)  # the limits count each pixel once in each frame
    return GlmGridGeometry(
        *settings.normalization(CLIP_MEAN_STD, BICUBIC),
        cell_size=read_positive_int(image, "patch_size", 14) * read_positive_int(image, "merge_size", 2),
        min_pixels=read_positive_int(size, "shortest_edge", 112 * 112) // num_frames,
        max_pixels=read_positive_int(size, "longest_edge", 28 * 28 * 15000) // num_frames,
    )


def _tied_if_decoder_is(config: HFConfig) -> HFConfig:
    """Returns the config with a tied head if its decoder's says so, which counts for more than the top's false."""
    is_tied = (config.get("text_config") or {}).get("tie_word_embeddings")
    return config | {"tie_word_embeddings": True} if is_tied else config


def _family(text_model_type: str, tower_class: str, defaults: HFConfig, image_token: int) -> VisionFamily:
    return VisionFamily(
        text_model_type,
        (TowerModule("model.visual", tower_class),),
        _read_geometry,
        encode_grid,
        defaults,
        default_image_token=image_token,
        mrope_section=(8, 12, 12),
        normalize_config=_tied_if_decoder_is,
    )


GLM4V = _family("glm4", "Glm4vVisionModel", _DENSE, 151343)
GLM4V_MOE = _family("glm4_moe", "Glm4vMoeVisionModel", _MOE, 151363)
_BY_DECODER_TYPE = {"glm4v_text": GLM4V, "glm4v_moe_text": GLM4V_MOE}


def _either_decoder(text: HFConfig) -> HFConfig:
    family = _BY_DECODER_TYPE[read_choice(text, "model_type", *_BY_DECODER_TYPE)]
    return family.defaults | text | {"model_type": family.text_model_type}


# Either of those two, as its text_config says. Their towers have the same architecture.
GLM46V = replace(
    _family("", "glm4v.modeling_glm4v:Glm4vVisionModel", {}, 151343),
    normalize_text_config=_either_decoder,
    normalize_config=dict,
)
