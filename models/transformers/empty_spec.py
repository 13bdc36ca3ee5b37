"""Estimates the spec of a transformers-backend model from its config alone, by building it without weights."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal.configs.errors import StartupError
from shoal.models.loading.headers import TensorHeader
from shoal.models.spec import DecoderSpec, HFConfig
from shoal.models.transformers.experts import find_expert_modules
from shoal.models.transformers.pretrained import build_empty_model, name_model_type_in_errors, read_pretrained_config
from shoal.models.transformers.sources import WeightSources
from shoal.models.transformers.spec import estimate_spec


def spec_from_config(folder: Path, hf_config: HFConfig) -> DecoderSpec:
    """Returns the spec of the model in `folder`. Raises StartupError if transformers cannot build it."""
    with name_model_type_in_errors(hf_config["model_type"]):
        config = read_pretrained_config(folder, hf_config["model_type"])
        _refuse_stateful_layers(config.get_text_config())
        model = build_empty_model(config)
        shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        sources = WeightSources(model, shapes)
    headers = {name: TensorHeader(file=folder, dtype="F32", shape=shape, offset=0) for name, shape in shapes.items()}
    spec = estimate_spec(hf_config, headers)
    has_kernel_experts = bool(find_expert_modules(model, sources, spec))
    text = config.get_text_config()
    layer_types = dict(enumerate(getattr(text, "layer_types", None) or ()))
    layers = tuple(
        replace(
            layer,
            is_moe=layer.is_moe and has_kernel_experts,
            sliding_window=getattr(text, "sliding_window", None)
            if layer_types.get(index) == "sliding_attention"
            else None,
        )
        for index, layer in enumerate(spec.layers)
    )
    dtype = str(config.dtype or "float32").removeprefix("torch.")
    return replace(spec, layers=layers, moe=spec.moe if has_kernel_experts else None, dtype=dtype)


def _refuse_stateful_layers(text_config: Any) -> None:
    """Raises StartupError if the config names layers that keep a state, which a rank would find only by running."""
    kinds = getattr(text_config, "layer_types", None) or getattr(text_config, "layers_block_type", None) or ()
    for kind in sorted(set(kinds)):
        if re.search("conv|mamba|linear|recurrent|hybrid", kind):
            raise StartupError(f"its {kind!r} layers keep a state, and the transformers backend caches only attention")
