"""Gives each tensor one name, however it was saved. Checkpoints, adapters and weight updates all pass through here.

Every file's names lose what training wrapped them in as its header is read. A family whose checkpoints spell their
names in more than one way adds `TopLevelNames.renames`, which apply once the model is known.
"""

import re
from collections.abc import Mapping
from typing import TypeVar

from shoal.configs.errors import StartupError
from shoal.models.spec import DecoderSpec

T = TypeVar("T")

# Pairs of a regular expression and its replacement, which are applied in order, each to the result of the one before.
Renames = tuple[tuple[str, str], ...]

_COMMON_RENAMES: Renames = (
    # torch.compile, FSDP and activation checkpointing may wrap any module.
    (r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", ""),
    # DDP, PyTorch Lightning and TRL's model with a value head wrap the whole model.
    (r"^((module|_forward_module|pretrained_model)\.)+", ""),
    # Checkpoints that were converted from TensorFlow have its words for a norm's weight and bias.
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
)
_DERIVED_BUFFERS = (
    "inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
    ".attn.bias",
    ".attention.bias",
    ".masked_bias",
    ".causal_mask",
    "._extra_state",  # Transformer Engine's
)
_VALUE_HEAD = re.compile(r"(base_model\.model\.)?(v_head|value_head)\.")


def normalize_name(name: str) -> str:
    """Returns a tensor's name without the wrappers of training, and with transformers' words for its old ones."""
    return rename(name, _COMMON_RENAMES)


def rename(name: str, renames: Renames) -> str:
    """Returns a tensor's name after each of the `renames`."""
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def is_never_loaded(name: str) -> bool:
    """Returns whether a normalized name is that of a table that follows from the config, or of a trainer's value head.

    Old checkpoints saved such tables, and trainers have them among their buffers.
    """
    return name.endswith(_DERIVED_BUFFERS) or _VALUE_HEAD.match(name) is not None


def normalize_tensors(tensors: Mapping[str, T]) -> dict[str, T]:
    """Returns the entries for a file's tensors under their normalized names, without those that are never loaded."""
    normalized = rename_tensors(tensors, _COMMON_RENAMES)
    return {name: entry for name, entry in normalized.items() if not is_never_loaded(name)}


def rename_tensors(tensors: Mapping[str, T], renames: Renames) -> dict[str, T]:
    """Returns the entries under their new names. Raises StartupError if two of them would have the same."""
    original_names: dict[str, str] = {}
    for name in tensors:
        new_name = rename(name, renames)
        if new_name in original_names:
            raise StartupError(f"{original_names[new_name]} and {name} are two names for {new_name}; keep only one")
        original_names[new_name] = name
    return {new_name: tensors[name] for new_name, name in original_names.items()}


def with_model_names(tensors: Mapping[str, T], spec: DecoderSpec | None) -> dict[str, T]:
    """Returns a checkpoint's entries under the names that a native model's `spec` has for them.

    `safetensors.torch.save_model` keeps a tied table under only one of its two names, which may be the head's.
    """
    if not spec:
        return dict(tensors)
    named = rename_tensors(tensors, spec.names.renames)
    table = spec.embedding_name.removeprefix(spec.prefix)
    if spec.has_tied_embeddings and "lm_head.weight" in named and not any(name.endswith(table) for name in named):
        named[spec.embedding_name] = named.pop("lm_head.weight")
    return named
