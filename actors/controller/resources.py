"""Plans the resources that each rank reserves from Ray.

A KV pool is touched only as it fills, so free memory says nothing of what other ranks will take. Each reserves its
whole need, and Ray leaves one pending rather than overfill a node.
"""

import bisect
import math
from dataclasses import replace

from shoal.configs.engine import CPU_KV_MEMORY_DIVISOR
from shoal.configs.errors import StartupError
from shoal.configs.layout import read_parallel_layout
from shoal.configs.settings import PREFILL_ROLES, ModelSettings, prefix_errors_with_model
from shoal.configs.stores import parse_store_urls
from shoal.engine.encoder_cache import CACHE_BYTES
from shoal.engine.memory_estimate import LARGEST_PAGE, MemoryEstimate
from shoal.kernels.devices import find_device, resolve_device_name
from shoal.models.config import read_model_config
from shoal.models.shard import ModelShard

_PROCESS_BYTES = 400 << 20  # Python, Ray and torch
_MIN_SHORTENED_CONTEXT = 4096  # in tokens; planning never shortens a context below this

RayResources = dict[str, float]
ResourcePlan = tuple[ModelSettings, RayResources]  # the settings with device and sizes chosen, and one rank's needs


def plan_resources(
    models: list[ModelSettings], running: list[ResourcePlan], nodes: list[RayResources], wait_for_nodes: bool
) -> list[ResourcePlan]:
    """Returns a plan for each of `models`. Without `wait_for_nodes`, they must fit beside the `running` ones.

    A model keeps its whole context if there is room. If not, and none was asked for, it gets a shorter one.
    """
    all_models = [*models, *(model for model, _ in running)]
    ranks = sum(count_ranks(model, most=True) for model in all_models)
    kv_budget = int(
        max(node.get("memory", 0) for node in nodes) / max(CPU_KV_MEMORY_DIVISOR, 2 * math.ceil(ranks / len(nodes)))
    )
    has_gpu = any(node.get("GPU") for node in nodes)
    models = [replace(model, device=resolve_device_name(model, has_gpu)) for model in models]
    plans = [_plan_with_named_errors(model, kv_budget, shorten=False) for model in models]
    if wait_for_nodes or not models:
        return plans
    if describe_shortage(plans + running, nodes):
        plans = [_plan_with_named_errors(model, kv_budget, shorten=True) for model in models]
    if reason := describe_shortage(plans + running, nodes):
        raise StartupError(f"{', '.join(model.name for model in models)}: {reason}")
    return plans


def insufficient_resources(needs: RayResources, ranks: int, free: list[RayResources]) -> list[str]:
    """Returns the resources of which the nodes have too little for that many more ranks."""
    return [name for name, each in needs.items() if sum(node.get(name, 0) // each for node in free) < ranks]


def describe_shortage(plans: list[ResourcePlan], nodes: list[RayResources]) -> str | None:
    """Returns why the planned replicas do not fit the nodes, or None if they do."""
    for resource in sorted({name for _, needs in plans for name in needs}):
        amounts = [node.get(resource, 0) for node in nodes]
        demands = [(count_ranks(model), needs[resource]) for model, needs in plans if resource in needs]
        wanted = sum(count * each for count, each in demands)
        if wanted > sum(amounts) or any(sum(amount // each for amount in amounts) < count for count, each in demands):
            return _shortage_message(resource, wanted, max(each for _, each in demands), amounts)
    return None


def count_ranks(model: ModelSettings, most: bool = False) -> int:
    """Returns a model's number of ranks at its initial size, or with `most` at its largest."""
    total = 0
    for pool in PREFILL_ROLES:
        limits = model.pool_limits(pool)
        size = limits[1] if most and limits else model.initial_replicas(pool)
        total += size * read_parallel_layout(model.for_pool(pool)).world_size
    return total


def _shortage_message(resource: str, wanted: float, largest: float, amounts: list[float]) -> str:
    if resource != "memory":
        return f"each rank needs a {resource} of its own: {wanted:g} in all, and the cluster has {sum(amounts):g}"
    return (
        f"too little memory: the ranks need {wanted / 2**30:.1f} GiB for weights and KV, up to "
        f"{largest / 2**30:.1f} GiB each, and the cluster has {sum(amounts) / 2**30:.1f} GiB, up to "
        f"{max(amounts) / 2**30:.1f} GiB on a node; lower --replicas, --kv-cache-memory-bytes or --max-model-len"
    )


def _plan_with_named_errors(model: ModelSettings, kv_budget: int, shorten: bool) -> ResourcePlan:
    """Returns the result of `_plan`, and puts the model's name before any error."""
    with prefix_errors_with_model(model.name):
        return _plan(model, kv_budget, shorten)


def _plan(model: ModelSettings, kv_budget: int, shorten: bool) -> ResourcePlan:
    """Returns one model's plan. `kv_budget` is the bytes that a CPU rank's KV cache may take by default."""
    model_config = read_model_config(model)
    layouts = {read_parallel_layout(model.for_pool(pool)) for pool in PREFILL_ROLES}
    # Any rank may land in any bundle, so each bundle is sized for the largest shard.
    shards = [ModelShard(model_config.spec, layout, rank) for layout in layouts for rank in range(layout.world_size)]
    host_bytes = _PROCESS_BYTES + sum(tier.host_bytes for tier in parse_store_urls(model.kv_store))
    host_bytes += (CACHE_BYTES if model_config.spec.vision else 0) + (model.sparse_offload_bytes or 0)
    if accelerator := find_device(model.device).ray_resource:  # the rank measures that memory itself
        return model, {"memory": host_bytes + int(model.cpu_offload_gb * 2**30), accelerator: 1}
    memory = MemoryEstimate.for_model(model, model_config, frees_windows=model.device == "cpu")
    weight_bytes = max(map(memory.weight_bytes, shards))

    def default_kv_bytes(tokens: int) -> int:
        return max(memory.kv_cache_spec(shard, tokens).default_bytes(kv_budget) for shard in shards)

    contexts = range(0, model_config.max_model_len + LARGEST_PAGE, LARGEST_PAGE)
    fitting = (bisect.bisect_right(contexts, kv_budget, key=default_kv_bytes) - 1) * LARGEST_PAGE
    if (
        shorten
        and not (model.max_model_len or model.kv_cache_memory_bytes)
        and _MIN_SHORTENED_CONTEXT <= fitting < model_config.max_model_len
    ):
        model = replace(model, max_model_len=fitting)
    pool = model.kv_cache_memory_bytes or default_kv_bytes(model.max_model_len or model_config.max_model_len)
    return replace(model, kv_cache_memory_bytes=pool), {"memory": host_bytes + weight_bytes + pool}
