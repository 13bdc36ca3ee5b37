"""transformers' attention interface, over the paged cache. A step's rows reach it as one sequence."""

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

_UNDERSTOOD = ("position_ids", "cache_position", "logits_to_keep", "s_aux")  # of the tensors that may come with a call


@dataclass(frozen=True)
class _MaskPlaceholder:
    """In place of a tensor, so that a model which does more with its mask than hand it on fails."""

    allows: Callable[..., Tensor]


def attend(module: object, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any) -> Any:
    """The torch function mode that the model runs under carries it out."""
    return handle_torch_function(attend, (query,), module, query, key, value, attention_mask, **options), None


transformers.AttentionInterface.register(ATTENTION_IMPLEMENTATION, attend)
transformers.AttentionMaskInterface.register(
    ATTENTION_IMPLEMENTATION, lambda mask_function, **_: _MaskPlaceholder(mask_function)
)


def infer_attention_spec(ops: Backend, context: int, call: tuple[Any, ...], options: dict[str, Any]) -> Heads:
    """Of a call to `attend`. Raises StartupError if the kernels would do something else."""
    module, query, key, value, mask = call
    if strange := [name for name, given in options.items() if isinstance(given, Tensor) and name not in _UNDERSTOOD]:
        raise StartupError(f"its attention takes {strange[0]}")
    if key.shape[2] != query.shape[2] or not isinstance(mask, _MaskPlaceholder | None):
        raise StartupError("its attention has keys or a mask of its own")
    if not (mask or options.get("is_causal", getattr(module, "is_causal", True))):
        raise StartupError("its attention looks both ways")
    if options.get("s_aux") is not None and FEATURE_ATTENTION_SINKS not in ops.extras:
        raise StartupError(f"it has {FEATURE_ATTENTION_SINKS}, which this device lacks")
    size = -(-max(query.shape[3], value.shape[3]) // PAD_MULTIPLE) * PAD_MULTIPLE
    rule = (_window(mask, context, ops.device) if mask else None, options.get("softcap"))
    return Heads(query.shape[1], key.shape[1], size, *rule, float(options.get("scaling") or query.shape[3] ** -0.5))


def _window(mask: _MaskPlaceholder, context: int, device: torch.device) -> int | None:
    """The mask may hold tensors on that device."""
    zero, keys = torch.tensor(0, device=device), torch.arange(context, device=device)

    def seen(query: int) -> Tensor:
        return mask.allows(zero, zero, zero + query, keys).expand(context)

    window = int(seen(context - 1).sum())
    for query in {0, context // 3, context // 2 + 1, max(0, context - window - 1), context - 1} - {context}:
        if not torch.equal(seen(query), (keys <= query) & (keys > query - window)):
            raise StartupError("its attention is neither causal nor a sliding window, at this --max-model-len")
    return window if window < context else None


def attend_paged(
    ops: Backend, heads: Heads, cache: Tensor, batch: Batch[Tensor], qkv: tuple[Tensor, ...], sinks: Tensor | None
) -> Tensor:
    """From [1, heads, rows, size] to [1, rows, heads, size]. Channels of zeros make all three sizes that of `heads`."""
    batch, half = batch.for_hybrid_cache() if heads.sheds else batch, heads.size // 2
    joined = torch.cat([functional.pad(x[0].transpose(0, 1).float(), (0, heads.size - x.shape[3])) for x in qkv], 1)
    no_turn = functional.pad(joined.new_ones(1, half), (0, half))  # the model has turned them itself
    unplaced = replace(batch, positions=torch.zeros_like(batch.positions))
    queries = ops.rope_store(joined.flatten(1), no_turn, None, heads, cache, unplaced)
    if sinks is None:
        mixed = ops.attention(queries, heads, cache, batch)
    else:
        mixed = ops.attention_with_sinks(queries, heads, cache, batch, sinks.float().contiguous())
    return mixed.reshape(len(mixed), heads.queries, -1)[None, :, :, : qkv[2].shape[3]].float().contiguous()
