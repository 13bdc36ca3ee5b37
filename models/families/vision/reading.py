"""Reads a vision-language checkpoint by its family's description: its decoder's config, its names and its tower."""

import importlib.util
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from shoal.configs.errors import StartupError
from shoal.models.families.config_keys import read_positive_int
from shoal.models.families.vision import VISION_FAMILIES
from shoal.models.families.vision.family import ProcessorSettings, VisionFamily
from shoal.models.loading.headers import TensorHeader
from shoal.models.loading.hub import read_json
from shoal.models.spec import DecoderSpec, HFConfig, VisionSpec
from shoal.models.transformers.release import check_transformers_release


def read_text_config(config: HFConfig) -> HFConfig:
    """Returns the decoder's config, as its own family would have it. Older checkpoints have those keys at the top."""
    family = VISION_FAMILIES[config["model_type"]]
    config = family.normalize_config(config)
    text = family.normalize_text_config(config.get("text_config") or config)
    overrides: HFConfig = {"model_type": family.text_model_type} if family.text_model_type else {}
    tied = config.get("tie_word_embeddings", family.tied_by_default)
    if tied is not None:
        overrides["tie_word_embeddings"] = bool(tied)
    overrides |= {key: config[key] for key in ("dtype", "torch_dtype") if config.get(key)}
    for key in filter(text.get, ("rope_scaling", "rope_parameters")):
        overrides[key] = {name: "default" if value == "mrope" else value for name, value in text[key].items()}
    return family.defaults | text | overrides | family.text_overrides


def with_vision_names(spec: DecoderSpec, config: HFConfig) -> DecoderSpec:
    """Returns the decoder's spec with the renames and the unused tensors of the vision family around it."""
    family = VISION_FAMILIES[config["model_type"]]
    names = replace(
        spec.names,
        renames=family.renames + spec.names.renames,
        unused_prefixes=spec.names.unused_prefixes + family.unused_prefixes,
    )
    return replace(spec, names=names)


def with_vision(
    spec: DecoderSpec, config: HFConfig, folder: Path, headers: dict[str, TensorHeader], max_image_tokens: int | None
) -> DecoderSpec:
    """Returns the spec with its `VisionSpec`, or unchanged if the model takes no images."""
    model_type = config["model_type"]
    family = VISION_FAMILIES.get(model_type)
    if not family:
        return spec
    if family.may_be_text_only and not (config.get("vision_config") and _has_image_processor(folder)):
        return _without_tower(spec, family, headers)
    if not importlib.util.find_spec("PIL"):
        raise StartupError(f"a {model_type} model needs Shoal's `transformers` extra, for its vision tower")
    check_transformers_release(f"the vision tower of a {model_type} model")
    config = family.normalize_config(config)
    modeling_file = f"{model_type}.modeling_{model_type}:"
    modules = {
        _stored_name(module.name, headers): ("" if ":" in module.class_name else modeling_file) + module.class_name
        for module in family.modules
    }
    try:
        geometry = family.geometry(config, _read_processor_settings(folder))
        geometry = geometry.with_token_limit(max_image_tokens) if max_image_tokens else geometry
        marks = tuple(_read_token_id(config, key, default) for key, default in family.mark_tokens.items())
        token_key = next(filter(config.__contains__, family.image_token_keys), family.image_token_keys[0])
        deepstack = family.num_deepstack_layers
        fused_rows = family.fused_rows(config) if family.fused_rows else []
        vision = VisionSpec(
            modules=tuple(modules.items()),
            num_params=sum(header.numel for name, header in headers.items() if name.startswith(tuple(modules))),
            image_token_id=read_positive_int(config, token_key, family.default_image_token),
            geometry=geometry,
            num_deepstack_layers=deepstack(config["vision_config"]) if deepstack else 0,
            mrope_axes=_mrope_axes(family, spec),
            mark_token_ids=marks,
            template_token_id=marks[0] if family.template_writes_first_mark else None,
            bidirectional=family.bidirectional(config, geometry) if family.bidirectional else None,
            fused_rows=tuple(rows for rows in fused_rows if rows.fused_name in headers),
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"{folder} does not describe the model's images as its family does: {error!r}") from None
    if vision.num_deepstack_layers >= len(spec.layers):
        raise StartupError(
            f"config.json adds images to {vision.num_deepstack_layers} layers, and the last must be left out"
        )
    names = replace(spec.names, prefix_aliases=_prefix_aliases(family, spec.prefix, list(modules)))
    return replace(spec, vision=vision, names=names)


def _without_tower(spec: DecoderSpec, family: VisionFamily, headers: Mapping[str, TensorHeader]) -> DecoderSpec:
    """Returns the spec of the decoder alone. The tower's tensors stay unread, though a trainer may still push them."""
    stored_names = [_stored_name(module.name, headers) for module in family.modules]
    names = replace(
        spec.names,
        unused_prefixes=(*spec.names.unused_prefixes, *(f"{name}." for name in stored_names)),
        prefix_aliases=_prefix_aliases(family, spec.prefix, stored_names),
    )
    return replace(spec, names=names)


def _has_image_processor(folder: Path) -> bool:
    processor = read_json(folder / "processor_config.json", required=False)
    return "image_processor" in processor or (folder / "preprocessor_config.json").exists()


def _read_token_id(config: HFConfig, name: str, default: int) -> int:
    return read_positive_int(config, f"{name}_id" if f"{name}_id" in config else f"{name}_index", default)


def _stored_name(name: str, headers: Mapping[str, TensorHeader]) -> str:
    """Returns the checkpoint's name for one of the tower's modules."""
    short_name = name.removeprefix("model.")
    return short_name if any(tensor.startswith(f"{short_name}.") for tensor in headers) else name


def _prefix_aliases(family: VisionFamily, decoder_prefix: str, stored_names: list[str]) -> tuple[tuple[str, str], ...]:
    """Returns the other names that a trainer may use: transformers' for the whole model, and a lone decoder's."""
    aliases = [(f"{stored}.", f"{module.name}.") for stored, module in zip(stored_names, family.modules, strict=True)]
    aliases += [(decoder_prefix, family.decoder_prefix), (decoder_prefix, "model.")]
    return tuple((stored, alias) for stored, alias in aliases if stored != alias)


def _read_processor_settings(folder: Path) -> ProcessorSettings:
    processor = read_json(folder / "processor_config.json", required=False)
    image = processor.get("image_processor") or read_json(folder / "preprocessor_config.json")
    for key in ("do_resize", "do_rescale"):
        if not image.get(key, True):
            raise StartupError(f"an image processor without {key} is not supported")
    if not image.get("do_normalize", True):
        image = image | {"image_mean": (0.0,) * 3, "image_std": (1.0,) * 3}
    return ProcessorSettings(image, processor)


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
