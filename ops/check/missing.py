"""Says what Shoal lacks for a model that is not native."""

from shoal.models.spec import HFConfig

# For widely served model types, the parts that no native block has.
_MISSING_PARTS = {
    "kimi_k3": "attention residuals, the `situ` activation and gated latent attention",
    "mimo_v2_flash": "value heads narrower than the key heads, and attention sinks in only some layers",
    "nemotron-nas": "layers whose attention is skipped or replaced by one matrix",
    "step3p7": "a gate on each attention head, and query heads that differ from layer to layer",
}

NATIVE_ONLY = "images, LoRA adapters, pipeline and data parallelism, and graphs and determinism on a GPU"


def describe_missing(hf_config: HFConfig) -> str:
    """Returns a clause that names the family, and if they are known the parts, that Shoal does not implement."""
    model_type = hf_config["model_type"]
    family = f"Shoal has no native family for {model_type!r}"
    return f"{family}, which needs {_MISSING_PARTS[model_type]}" if model_type in _MISSING_PARTS else family
