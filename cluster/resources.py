"""What each rank reserves from Ray.

A KV pool is touched only as it fills, so free memory says nothing of what other ranks will take.
Each reserves its whole need, and Ray leaves one pending rather than overfill a node.
"""

import math
from dataclasses import replace
from typing import Any

import ray

from shoal.configs.engine import POOL_SHARE, StartupError
from shoal.configs.layout import read_layout
from shoal.configs.settings import ModelSettings, Settings
from shoal.kernels.devices import device_name, find_device
from shoal.models.card import read_card
from shoal.models.shard import Shard

_PROCESS_BYTES = 400 << 20  # Python, Ray and torch
_LARGEST_PAGE = 256


def reserve(settings: Settings) -> list[tuple[ModelSettings, dict[str, float]]]:
    """Each model with its device and its pool's size settled, and the Ray resources of one rank."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    ranks = sum(map(_ranks, settings.models))
    share = int(max(node.get("memory", 0) for node in nodes) / max(POOL_SHARE, 2 * math.ceil(ranks / len(nodes))))
    has_gpu = any(node.get("GPU") for node in nodes)
    plans = [_plan(replace(model, device=device_name(model, has_gpu)), share) for model in settings.models]
    for resource in sorted({name for _, needs in plans for name in needs}):
        amounts = [node.get(resource, 0) for node in nodes]
        asked = [(_ranks(model), needs[resource]) for model, needs in plans if resource in needs]
        wanted = sum(count * each for count, each in asked)
        if wanted > sum(amounts) or any(sum(amount // each for amount in amounts) < count for count, each in asked):
            raise StartupError(_shortage(resource, wanted, max(each for _, each in asked), amounts))
    return plans


def _ranks(model: ModelSettings) -> int:
    return model.replicas * read_layout(model).size


def _shortage(resource: str, wanted: float, largest: float, amounts: list[float]) -> str:
    if resource != "memory":
        return f"each rank needs a {resource} of its own: {wanted:g} in all, and the cluster has {sum(amounts):g}"
    return (
        f"too little memory: the ranks need {wanted / 2**30:.1f} GiB for weights and KV pools, up to "
        f"{largest / 2**30:.1f} GiB each, and the cluster has {sum(amounts) / 2**30:.1f} GiB, up to "
        f"{max(amounts) / 2**30:.1f} GiB on a node; lower --replicas, --kv-cache-memory-bytes or --max-model-len"
    )


def _plan(model: ModelSettings, share: int) -> tuple[ModelSettings, dict[str, float]]:
    if accelerator := find_device(model.device).ray_resource:  # the rank measures that memory itself
        return model, {"memory": _PROCESS_BYTES + int(model.cpu_offload_gb * 2**30), accelerator: 1}
    card = read_card(model)
    spec = card.spec
    item = 4 if (spec.dtype if model.dtype == "auto" else model.dtype) == "float32" else 2
    layout = read_layout(model)
    shards = [Shard(spec, layout, rank) for rank in range(layout.size)]  # any of them may land in any bundle
    weights = item * max(shard.weights for shard in shards)
    one_context = (card.context + _LARGEST_PAGE) * item * max(shard.kv_per_token for shard in shards)
    pool = model.kv_cache_memory_bytes or max(share, one_context)
    return replace(model, kv_cache_memory_bytes=pool), {"memory": _PROCESS_BYTES + weights + pool}


def actor_options(needs: dict[str, float]) -> dict[str, Any]:
    """Ranks reserve no CPU: they share a node's cores, and may outnumber them."""
    custom = {name: amount for name, amount in needs.items() if name not in ("memory", "GPU")}
    return {"num_cpus": 0, "num_gpus": needs.get("GPU", 0), "memory": needs["memory"], "resources": custom}
