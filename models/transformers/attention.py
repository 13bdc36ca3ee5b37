"""Implements transformers' attention interface over the paged cache. A step's tokens reach it as one sequence."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function

from shoal.configs.errors import StartupError
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch
from shoal.kernels.interface.shapes import FEATURE_ATTENTION_SINKS, PAD_MULTIPLE, Heads

ATTENTION_IMPLEMENTATION = "shoal"

# Tensors that may come with a call.
_KNOWN_TENSOR_OPTIONS = ("position_ids", "cache_position", "logits_to_keep", "s_aux")


@dataclass(frozen=True)
class _MaskPlaceholder:
    """Stands in for a mask tensor, so that a model which does more with its mask than pass it on fails."""

    allows: Callable[..., Tensor]  # transformers' mask function, of (batch, head, query, key)


def attend(module: object, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any) -> Any:
    """Hands an attention call to the torch function mode that the model runs under, which carries it out."""
    return handle_torch_function(attend, (query,), module, query, key, value, attention_mask, **options), None


transformers.AttentionInterface.register(ATTENTION_IMPLEMENTATION, attend)
transformers.AttentionMaskInterface.register(
    ATTENTION_IMPLEMENTATION, lambda mask_function, **_: _MaskPlaceholder(mask_function)
)


def infer_attention_spec(backend: Backend, max_model_len: int, call: tuple[Any, ...], options: dict[str, Any]) -> Heads:
    """Returns the shape of a call to `attend`. Raises StartupError if the kernels would compute something else."""
    module, query, key, value, mask = call
    unknown = [
        name for name, given in options.items() if isinstance(given, Tensor) and name not in _KNOWN_TENSOR_OPTIONS
    ]
    if unknown:
        raise StartupError(f"its attention takes {unknown[0]}")
    if key.shape[2] != query.shape[2] or not isinstance(mask, _MaskPlaceholder | None):
        raise StartupError("its attention has keys or a mask of its own")
    if not (mask or options.get("is_causal", getattr(module, "is_causal", True))):
        raise StartupError("its attention looks both ways")
    if options.get("s_aux") is not None and FEATURE_ATTENTION_SINKS not in backend.extras:
        raise StartupError(f"it has {FEATURE_ATTENTION_SINKS}, which this device lacks")
    size = max(query.shape[3], value.shape[3])
    size += -size % PAD_MULTIPLE
    window = _window(mask, max_model_len, backend.device) if mask else None
    scale = float(options.get("scaling") or query.shape[3] ** -0.5)
    return Heads(query.shape[1], key.shape[1], size, window, options.get("softcap"), scale)


def _window(mask: _MaskPlaceholder, max_model_len: int, device: torch.device) -> int | None:
    """Returns the mask's sliding window, or None if it is plainly causal. The mask may hold tensors on `device`."""
    zero = torch.tensor(0, device=device)
    keys = torch.arange(max_model_len, device=device)

    def visible_keys(query: int) -> Tensor:
        return mask.allows(zero, zero, zero + query, keys).expand(max_model_len)

    window = int(visible_keys(max_model_len - 1).sum())
    for query in {
        0,
        max_model_len // 3,
        max_model_len // 2 + 1,
        max(0, max_model_len - window - 1),
        max_model_len - 1,
    } - {max_model_len}:
        if not torch.equal(visible_keys(query), (keys <= query) & (keys > query - window)):
            raise StartupError("its attention is neither causal nor a sliding window, at this --max-model-len")
    return window if window < max_model_len else None


def attend_paged(
    backend: Backend, heads: Heads, cache: Tensor, batch: Batch[Tensor], qkv: tuple[Tensor, ...], sinks: Tensor | None
) -> Tensor:
    """Stores keys and values and attends, from `qkv` of [1, heads, tokens, size] to [1, tokens, heads, size].

    All three are padded with zeros to `heads.size`.
    """
    batch = batch.for_hybrid_cache() if heads.sheds else batch
    half = heads.size // 2
    joined = torch.cat([functional.pad(x[0].transpose(0, 1).float(), (0, heads.size - x.shape[3])) for x in qkv], 1)
    identity_rope = functional.pad(joined.new_ones(1, half), (0, half))  # the model has applied RoPE itself
    at_position_zero = replace(batch, positions=torch.zeros_like(batch.positions))
    queries = backend.rope_store(joined.flatten(1), identity_rope, None, heads, cache, at_position_zero)
    if sinks is None:
        mixed = backend.attention(queries, heads, cache, batch)
    else:
        mixed = backend.attention_with_sinks(queries, heads, cache, batch, sinks.float().contiguous())
    return mixed.reshape(len(mixed), heads.queries, -1)[None, :, :, : qkv[2].shape[3]].float().contiguous()
