"""What a replica reserves from Ray.

A KV pool is touched only as it fills, so free memory says nothing of what other replicas will take.
Each reserves its whole need, and Ray leaves one pending rather than overfill a node.
"""

import math
from dataclasses import replace

import ray

from shoal.configs.engine import POOL_SHARE, StartupError
from shoal.configs.settings import ModelSettings, Settings
from shoal.models.card import read_card
from shoal.models.headers import read_headers

_PROCESS_BYTES = 400 << 20  # Python, Ray and torch
_LARGEST_PAGE = 256


def reserve(settings: Settings) -> list[tuple[ModelSettings, dict[str, float]]]:
    """Each model with its pool's size settled, and the Ray resources of one replica."""
    nodes = [node["Resources"].get("memory", 0) for node in ray.nodes() if node["Alive"]]
    replicas = sum(model.replicas for model in settings.models)
    share = int(max(nodes) / max(POOL_SHARE, 2 * math.ceil(replicas / len(nodes))))
    plans = [_plan(model, share) for model in settings.models]
    wanted = sum(model.replicas * needs["memory"] for model, needs in plans)
    fit = all(sum(memory // needs["memory"] for memory in nodes) >= model.replicas for model, needs in plans)
    if wanted > sum(nodes) or not fit:
        raise StartupError(
            f"too little memory: the replicas need {wanted / 2**30:.1f} GiB for weights and KV pools, and the cluster "
            f"has {sum(nodes) / 2**30:.1f} GiB; lower --replicas, --kv-cache-memory-bytes or --max-model-len"
        )
    return plans


def _plan(model: ModelSettings, share: int) -> tuple[ModelSettings, dict[str, float]]:
    card = read_card(model)
    spec = card.spec
    item = 4 if (spec.dtype if model.dtype == "auto" else model.dtype) == "float32" else 2
    weights = item * sum(math.prod(header.shape) for header in read_headers(card.folder).values())
    one_context = (card.context + _LARGEST_PAGE) * item * 2 * len(spec.layers) * spec.kv_heads * spec.head_size
    pool = model.kv_cache_memory_bytes or max(share, one_context)
    return replace(model, kv_cache_memory_bytes=pool), {"memory": _PROCESS_BYTES + weights + pool}
