"""The vision-language families: a native decoder, with a vision tower from transformers in front of it."""

import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path

from shoal.configs.errors import StartupError
from shoal.models.families.config_keys import read_positive_int
from shoal.models.loading.headers import TensorHeader
from shoal.models.loading.hub import read_json
from shoal.models.spec import DecoderSpec, HFConfig, VisionSpec
from shoal.models.vision.geometry import GridGeometry, ImageGeometry, TileGeometry

_CLIP_MEAN_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_COLOURS = ("image_mean", "image_std")
_BICUBIC = 3
_LANCZOS = 1


@dataclass(frozen=True)
class VisionFamily:
    """How a vision-language family is made of a text decoder and a vision tower."""

    text_model_type: str  # the decoder's family; empty if its text_config names that
    modules: dict[str, str]  # the class of each of the tower's modules, by its name in a checkpoint
    defaults: HFConfig  # the decoder's defaults, where they differ from its family's
    mrope_section: tuple[int, ...] = ()  # how many of RoPE's pairs rotate by time, by row and by column
    mrope_interleaved: bool = False  # whether the three kinds of pair alternate


# Nested configs are often saved without the keys that have transformers' defaults.
_LLAMA = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
_LLAMA |= {"num_hidden_layers": 32, "num_attention_heads": 32}


def _smol(name: str) -> VisionFamily:
    return VisionFamily("", {"vision_model": f"{name}VisionTransformer", "connector": f"{name}Connector"}, _LLAMA)


_QWEN_2 = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "max_window_layers": 80}
_QWEN_3: HFConfig = {"rope_theta": 5e5, "max_position_embeddings": 128000}
_QWEN_3_MOE = _QWEN_3 | {"num_key_value_heads": 16, "num_local_experts": 60, "num_experts_per_tok": 4}
_QWEN_3_MOE |= {"moe_intermediate_size": 1408, "norm_topk_prob": True}

VISION_FAMILIES = {
    "idefics3": _smol("Idefics3"),
    "smolvlm": _smol("SmolVLM"),
    "qwen2_5_vl": VisionFamily("qwen2", {"visual": "Qwen2_5_VisionTransformerPretrainedModel"}, _QWEN_2, (16, 24, 24)),
    "qwen3_vl": VisionFamily("qwen3", {"visual": "Qwen3VLVisionModel"}, _QWEN_3, (24, 20, 20), mrope_interleaved=True),
    "qwen3_vl_moe": VisionFamily(
        "qwen3_moe", {"visual": "Qwen3VLMoeVisionModel"}, _QWEN_3_MOE, (24, 20, 20), mrope_interleaved=True
    ),
    "qwen3_5": VisionFamily("qwen3_5_text", {"visual": "Qwen3_5VisionModel"}, {}, (11, 11, 10), mrope_interleaved=True),
    "qwen3_5_moe": VisionFamily(
        "qwen3_5_moe_text", {"visual": "Qwen3_5MoeVisionModel"}, {}, (11, 11, 10), mrope_interleaved=True
    ),
}


def read_text_config(config: HFConfig) -> HFConfig:
    """Returns the decoder's config, as its own family would have it. Older checkpoints have those keys at the top."""
    family = VISION_FAMILIES[config["model_type"]]
    text = config.get("text_config") or config
    tied_by_default = text.get("tie_word_embeddings") if family.text_model_type else False
    tied = config.get("tie_word_embeddings", tied_by_default)
    overrides = {
        "model_type": family.text_model_type or text.get("model_type", "llama"),
        "tie_word_embeddings": bool(tied),
    }
    overrides |= {key: config[key] for key in ("dtype", "torch_dtype") if config.get(key)}
    for key in filter(text.get, ("rope_scaling", "rope_parameters")):
        overrides[key] = {name: "default" if value == "mrope" else value for name, value in text[key].items()}
    return family.defaults | text | overrides


def with_vision(
    spec: DecoderSpec, config: HFConfig, folder: Path, headers: dict[str, TensorHeader], max_image_tokens: int | None
) -> DecoderSpec:
    """Returns the spec with its `VisionSpec`, or unchanged if the model takes no images."""
    model_type = config["model_type"]
    family = VISION_FAMILIES.get(model_type)
    if not family:
        return spec
    if not importlib.util.find_spec("PIL"):
        raise StartupError(f"a {model_type} model needs Shoal's `transformers` extra, for its vision tower")
    prefix = "" if any(name.startswith("visual.") for name in headers) else "model."
    modules = tuple(
        (prefix + name, f"{model_type}.modeling_{model_type}:{class_name}")
        for name, class_name in family.modules.items()
    )
    try:
        geometry = _geometry(family, config, folder)
        num_deepstack_layers = len(config["vision_config"].get("deepstack_visual_indexes", (8, 16, 24)))
        tower_prefixes = tuple(name for name, _ in modules)
        vision = VisionSpec(
            modules=modules,
            num_params=sum(header.numel for name, header in headers.items() if name.startswith(tower_prefixes)),
            image_token_id=read_positive_int(config, "image_token_id"),
            geometry=geometry.with_token_limit(max_image_tokens) if max_image_tokens else geometry,
            num_deepstack_layers=num_deepstack_layers if model_type.startswith("qwen3_vl") else 0,
            mrope_axes=_mrope_axes(family, spec),
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"{folder} does not describe the model's images as its family does: {error!r}") from None
    if vision.num_deepstack_layers >= len(spec.layers):
        raise StartupError(
            f"config.json adds images to {vision.num_deepstack_layers} layers, and the last must be left out"
        )
    # A trainer may have loaded only the decoder, or the whole of an older checkpoint under newer names.
    aliases = (
        ((spec.prefix, "model."),) if prefix else (("visual.", "model.visual."), ("model.", "model.language_model."))
    )
    return replace(spec, vision=vision, names=replace(spec.names, prefix_aliases=aliases))


def _geometry(family: VisionFamily, config: HFConfig, folder: Path) -> ImageGeometry:
    """Reads how the family's image processor scales and cuts an image."""
    processor = read_json(folder / "processor_config.json", required=False)
    settings = processor.get("image_processor") or read_json(folder / "preprocessor_config.json")
    tower = config["vision_config"]
    for key in ("do_resize", "do_rescale", "do_normalize"):
        if not settings.get(key, True):
            raise StartupError(f"an image processor without {key} is not supported")
    default_mean_std = _CLIP_MEAN_STD if family.mrope_section else ((0.5,) * 3,) * 2
    size = settings.get("size") or {}
    mean, std = (
        tuple(map(float, settings.get(key, default))) for key, default in zip(_COLOURS, default_mean_std, strict=True)
    )
    if family.mrope_section:
        cell = read_positive_int(settings, "patch_size", 14) * read_positive_int(settings, "merge_size", 2)
        min_pixels = read_positive_int(settings, "min_pixels", size.get("shortest_edge", 56 * 56))
        max_pixels = read_positive_int(settings, "max_pixels", size.get("longest_edge", 28 * 28 * 1280))
        return GridGeometry(mean, std, settings.get("resample", _BICUBIC), cell, min_pixels, max_pixels)
    tile = read_positive_int(settings.get("max_image_size") or {}, "longest_edge", 364)
    tokens = (tile // read_positive_int(tower, "patch_size", 32) // read_positive_int(config, "scale_factor", 2)) ** 2
    longest = read_positive_int(size, "longest_edge", 4 * 364)
    splits = bool(settings.get("do_image_splitting", True))
    return TileGeometry(mean, std, settings.get("resample", _LANCZOS), longest, tile, tokens, splits)


def _mrope_axes(family: VisionFamily, spec: DecoderSpec) -> tuple[int, ...]:
    """Returns the axis by which each of RoPE's pairs rotates: time (0), row (1) or column (2). Without M-RoPE, ()."""
    if not family.mrope_section:
        return ()
    sections = spec.rope.get("mrope_section", family.mrope_section)
    pairs = range(spec.rotary_dim // 2)
    if family.mrope_interleaved:
        return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs)
    if sum(sections) != len(pairs):
        raise StartupError(f"config.json's mrope_section must add up to the {len(pairs)} pairs that RoPE rotates")
    return tuple(axis for axis, length in enumerate(sections) for _ in range(length))
