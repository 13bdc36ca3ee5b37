"""What each rank reserves from Ray.

A KV pool is touched only as it fills, so free memory says nothing of what other ranks will take.
Each reserves its whole need, and Ray leaves one pending rather than overfill a node.
"""

import bisect
import math
from dataclasses import replace
from typing import Any

from shoal.configs.engine import CPU_KV_MEMORY_DIVISOR, DEFAULT_MAX_NUM_BATCHED_TOKENS
from shoal.configs.errors import StartupError
from shoal.configs.layout import read_parallel_layout
from shoal.configs.settings import PREFILL_ROLES, ModelSettings, prefix_errors_with_model
from shoal.configs.stores import parse_store_urls
from shoal.engine.cache.sizing import KVCacheSpec
from shoal.engine.encoder_cache import CACHE_BYTES
from shoal.kernels.devices import find_device, resolve_device_name
from shoal.models.config import dtype_itemsize, read_model_config
from shoal.models.shard import ModelShard
from shoal.models.speculation.config import read_draft_config

_PROCESS_BYTES = 400 << 20  # Python, Ray and torch
_SMALLEST_PAGE, _LARGEST_PAGE = 16, 256
_SHORTEST = 4096  # of the contexts that are chosen unasked

RayResources = dict[str, float]
ResourcePlan = tuple[ModelSettings, RayResources]  # with its device and sizes settled; and Ray's resources for one rank


def plan_resources(
    models: list[ModelSettings], running: list[ResourcePlan], nodes: list[RayResources], wait_for_nodes: bool
) -> list[ResourcePlan]:
    """Plans for `models`, beside those that are `running`. Unless they `may_wait` for nodes, they must fit these.

    A model keeps its whole context if there is room. If not, and none was asked for, it gets a shorter one.
    """
    everyone = [*models, *(model for model, _ in running)]
    ranks = sum(_ranks(model, most=True) for model in everyone)
    share = int(
        max(node.get("memory", 0) for node in nodes) / max(CPU_KV_MEMORY_DIVISOR, 2 * math.ceil(ranks / len(nodes)))
    )
    has_gpu = any(node.get("GPU") for node in nodes)
    models = [replace(model, device=resolve_device_name(model, has_gpu)) for model in models]
    plans = [_plan_naming(model, share, shorten=False) for model in models]
    if wait_for_nodes or not models:
        return plans
    if describe_shortage(plans + running, nodes):
        plans = [_plan_naming(model, share, shorten=True) for model in models]
    if reason := describe_shortage(plans + running, nodes):
        raise StartupError(f"{', '.join(model.name for model in models)}: {reason}")
    return plans


def insufficient_resources(needs: RayResources, ranks: int, free: list[RayResources]) -> list[str]:
    """The resources of which those nodes have too little for one more replica."""
    return [name for name, each in needs.items() if sum(node.get(name, 0) // each for node in free) < ranks]


def describe_shortage(plans: list[ResourcePlan], nodes: list[RayResources]) -> str | None:
    for resource in sorted({name for _, needs in plans for name in needs}):
        amounts = [node.get(resource, 0) for node in nodes]
        asked = [(_ranks(model), needs[resource]) for model, needs in plans if resource in needs]
        wanted = sum(count * each for count, each in asked)
        if wanted > sum(amounts) or any(sum(amount // each for amount in amounts) < count for count, each in asked):
            return _explain(resource, wanted, max(each for _, each in asked), amounts)
    return None


def _ranks(model: ModelSettings, most: bool = False) -> int:
    sizes = {
        pool: limits[1] if most and (limits := model.pool_limits(pool)) else model.initial_replicas(pool)
        for pool in PREFILL_ROLES
    }
    return sum(size * read_parallel_layout(model.for_pool(pool)).world_size for pool, size in sizes.items())


def _explain(resource: str, wanted: float, largest: float, amounts: list[float]) -> str:
    if resource != "memory":
        return f"each rank needs a {resource} of its own: {wanted:g} in all, and the cluster has {sum(amounts):g}"
    return (
        f"too little memory: the ranks need {wanted / 2**30:.1f} GiB for weights and KV, up to "
        f"{largest / 2**30:.1f} GiB each, and the cluster has {sum(amounts) / 2**30:.1f} GiB, up to "
        f"{max(amounts) / 2**30:.1f} GiB on a node; lower --replicas, --kv-cache-memory-bytes or --max-model-len"
    )


def _plan_naming(model: ModelSettings, share: int, shorten: bool) -> ResourcePlan:
    """As `_plan`, with the model's name before any error."""
    with prefix_errors_with_model(model.name):
        return _plan(model, share, shorten)


def _plan(model: ModelSettings, share: int, shorten: bool) -> ResourcePlan:
    card, layouts = read_model_config(model), {read_parallel_layout(model.for_pool(pool)) for pool in PREFILL_ROLES}
    # Any of them may land in any bundle.
    shards = [ModelShard(card.spec, layout, rank) for layout in layouts for rank in range(layout.world_size)]
    host = _PROCESS_BYTES + sum(tier.host_bytes for tier in parse_store_urls(model.kv_store))
    host += (CACHE_BYTES if card.spec.vision else 0) + (model.sparse_offload_bytes or 0)
    if accelerator := find_device(model.device).ray_resource:  # the rank measures that memory itself
        return model, {"memory": host + int(model.cpu_offload_gb * 2**30), accelerator: 1}
    item, draft = dtype_itemsize(model, card), read_draft_config(model, card)
    weights = int(card.bytes_per_param(item) * max(shard.num_params for shard in shards))

    drafted = item * draft.elements_per_token if draft else 0
    if sparsity := card.long_context.sparse_attention:  # its summaries go with each token, as a drafter's KV does
        heads = max(len(shard.layers) * len(shard.kv_heads) for shard in shards)
        drafted += heads * math.ceil(sparsity.selector.summary_bytes(_SMALLEST_PAGE) / _SMALLEST_PAGE)
    weights += int(draft.shard.num_params * (draft.model_config or card).bytes_per_param(item)) if draft else 0

    def usual(tokens: int) -> int:
        held = tokens + _LARGEST_PAGE, card.long_context.num_contexts_held
        return max(_appetite(model, shard, item, drafted, *held).default_bytes(share) for shard in shards)

    contexts = range(0, card.max_model_len + _LARGEST_PAGE, _LARGEST_PAGE)
    fitting = (bisect.bisect_right(contexts, share, key=usual) - 1) * _LARGEST_PAGE
    if (
        shorten
        and not (model.max_model_len or model.kv_cache_memory_bytes)
        and _SHORTEST <= fitting < card.max_model_len
    ):
        model = replace(model, max_model_len=fitting)
    pool = model.kv_cache_memory_bytes or usual(model.max_model_len or card.max_model_len)
    return replace(model, kv_cache_memory_bytes=pool), {"memory": host + weights + pool}


def _appetite(
    model: ModelSettings, shard: ModelShard, item: int, drafted: int, context: int, contexts: int
) -> KVCacheSpec:
    """No less than the rank's own. A plug-in's pages may have any size, and it may keep those behind a window."""
    spec, rows = shard.spec, model.max_num_batched_tokens or DEFAULT_MAX_NUM_BATCHED_TOKENS
    each = item if model.kv_cache_dtype == "auto" else 1 + 4 / spec.head_size
    kept, shed = (math.ceil(each * shard.kv_elements_per_token(shed)) for shed in (False, True))
    if model.device != "cpu" or spec.needs_whole_prompt:
        kept, shed = kept + shed, 0
    window = spec.hybrid_cache_window + _LARGEST_PAGE if shed else 0
    return KVCacheSpec(
        1,
        kept + drafted,
        shed or 4 * shard.num_state_elements,
        window,
        bool(spec.recurrent),
        context,
        model.max_num_seqs,
        rows,
        contexts,
    )


def actor_options(needs: RayResources) -> dict[str, Any]:
    """Ranks reserve no CPU: they share a node's cores, and may outnumber them."""
    custom = {name: amount for name, amount in needs.items() if name not in ("memory", "GPU")}
    return {"num_cpus": 0, "num_gpus": needs.get("GPU", 0), "memory": needs["memory"], "resources": custom}
