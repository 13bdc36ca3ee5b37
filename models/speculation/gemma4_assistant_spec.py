"""Reads the config of Gemma 4's assistant, and checks that it can attend to a target's KV."""

from dataclasses import dataclass, replace

from shoal.configs.errors import StartupError
from shoal.models.families import read_spec
from shoal.models.families.config_keys import read_positive_int
from shoal.models.spec import DecoderSpec, HFConfig, LayerSpec


@dataclass(frozen=True)
class TokenClusters:
    """A division of the vocabulary into equal clusters, of which a head drafts from only the likeliest."""

    count: int
    num_chosen: int


def read_assistant_spec(config: HFConfig, target: DecoderSpec) -> DecoderSpec:
    """Returns the assistant's layers. Their `kv_layers_back` count as if they came after the target's last layer."""
    text = config.get("text_config")
    if not isinstance(text, dict) or config.get("quantization_config"):
        raise StartupError("an assistant must have a text_config, and be unquantized")
    spec = read_spec(text | {"model_type": "gemma4_text", "num_kv_shared_layers": 0})
    if not spec or spec.moe or spec.per_layer_input:
        raise StartupError("an assistant can have neither experts nor per-layer inputs")
    sizes = (read_positive_int(config, "backbone_hidden_size", 1536), spec.vocab_size)
    if not target.is_native or sizes != (target.hidden_size, target.vocab_size):
        raise StartupError(f"the assistant is for a native Gemma 4 of width {sizes[0]} with {sizes[1]} tokens")
    # Each layer attends to the last of the target's layers that has KV of the same shape.
    sources = {_kv_shape(target, layer): index - layer.kv_layers_back for index, layer in enumerate(target.layers)}
    layers = []
    for index, layer in enumerate(spec.layers):
        source = sources.get(_kv_shape(spec, layer))
        if source is None:
            raise StartupError(f"the model has no layer with the window and KV heads of the assistant's layer {index}")
        layers.append(replace(layer, kv_layers_back=len(target.layers) + index - source))
    return replace(spec, layers=tuple(layers), max_positions=target.max_positions)


def read_token_clusters(config: HFConfig, vocab_size: int) -> TokenClusters | None:
    """Returns the assistant's clusters, or None if it drafts from the whole vocabulary."""
    if not config.get("use_ordered_embeddings"):
        return None
    count = read_positive_int(config, "num_centroids", 2048)
    num_chosen = read_positive_int(config, "centroid_intermediate_top_k", 32)
    if vocab_size % count or num_chosen > count:
        raise StartupError("num_centroids must divide the vocabulary, and be at least centroid_intermediate_top_k")
    return TokenClusters(count, num_chosen)


def _kv_shape(spec: DecoderSpec, layer: LayerSpec) -> tuple[int | None, int, int]:
    own = spec.with_heads_of(layer)
    return layer.sliding_window, own.num_kv_heads, own.head_size
