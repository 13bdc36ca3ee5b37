"""Plans the resources that each rank reserves from Ray.

A KV pool is touched only as it fills, so free memory says nothing of what other ranks will take. Each reserves its
whole need, and Ray leaves one pending rather than overfill a node.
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
from shoal.kernels.interface.shapes import Heads
from shoal.models.config import dtype_itemsize, read_model_config
from shoal.models.shard import ModelShard
from shoal.models.spec import DecoderSpec
from shoal.models.speculation.config import read_draft_config

_PROCESS_BYTES = 400 << 20  # Python, Ray and torch
_SMALLEST_PAGE = 16
_LARGEST_PAGE = 256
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
    ranks = sum(_num_ranks(model, most=True) for model in all_models)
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
        demands = [(_num_ranks(model), needs[resource]) for model, needs in plans if resource in needs]
        wanted = sum(count * each for count, each in demands)
        if wanted > sum(amounts) or any(sum(amount // each for amount in amounts) < count for count, each in demands):
            return _shortage_message(resource, wanted, max(each for _, each in demands), amounts)
    return None


def _num_ranks(model: ModelSettings, most: bool = False) -> int:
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
    itemsize = dtype_itemsize(model, model_config)
    draft = read_draft_config(model, model_config)
    weight_bytes = int(model_config.bytes_per_param(itemsize) * max(shard.num_params for shard in shards))

    extra_bytes_per_token = itemsize * draft.elements_per_token if draft else 0
    sparsity = model_config.long_context.sparse_attention
    if sparsity:  # its page summaries add to each token's bytes, as a drafter's KV does
        heads = max(len(shard.layers) * len(shard.kv_heads) for shard in shards)
        extra_bytes_per_token += heads * math.ceil(sparsity.selector.summary_bytes(_SMALLEST_PAGE) / _SMALLEST_PAGE)
    if draft:
        draft_model_config = draft.model_config or model_config
        weight_bytes += int(draft.shard.num_params * draft_model_config.bytes_per_param(itemsize))

    def default_kv_bytes(tokens: int) -> int:
        context = tokens + _LARGEST_PAGE
        num_contexts = model_config.long_context.num_contexts_held
        return max(
            _kv_cache_spec(model, shard, itemsize, extra_bytes_per_token, context, num_contexts).default_bytes(
                kv_budget
            )
            for shard in shards
        )

    contexts = range(0, model_config.max_model_len + _LARGEST_PAGE, _LARGEST_PAGE)
    fitting = (bisect.bisect_right(contexts, kv_budget, key=default_kv_bytes) - 1) * _LARGEST_PAGE
    if (
        shorten
        and not (model.max_model_len or model.kv_cache_memory_bytes)
        and _MIN_SHORTENED_CONTEXT <= fitting < model_config.max_model_len
    ):
        model = replace(model, max_model_len=fitting)
    pool = model.kv_cache_memory_bytes or default_kv_bytes(model.max_model_len or model_config.max_model_len)
    return replace(model, kv_cache_memory_bytes=pool), {"memory": host_bytes + weight_bytes + pool}


def _kv_bytes_per_element(model: ModelSettings, spec: DecoderSpec, itemsize: int) -> float:
    """Returns the mean bytes of a number in the KV cache, counting the scales and what is left unquantized."""
    if model.kv_cache_dtype == "auto":
        return itemsize
    if not spec.mla:
        return 1 + 4 / spec.head_size
    latent = spec.mla.kv_lora_rank
    row = Heads(1, 1, latent + spec.head_size, latent=latent).quantized_latent_row(itemsize)
    indexer_bytes = spec.mla.indexer.head_size * itemsize if spec.mla.indexer else 0
    return (row.size + indexer_bytes) / spec.kv_elements_per_head


def _kv_cache_spec(
    model: ModelSettings, shard: ModelShard, itemsize: int, extra_bytes_per_token: int, context: int, contexts: int
) -> KVCacheSpec:
    """Returns an upper bound on a rank's KV needs. A plug-in's pages may have any size, and it may free none."""
    spec = shard.spec
    max_num_tokens = model.max_num_batched_tokens or DEFAULT_MAX_NUM_BATCHED_TOKENS
    bytes_per_element = _kv_bytes_per_element(model, spec, itemsize)
    full_bytes = math.ceil(bytes_per_element * shard.kv_elements_per_token(False))
    hybrid_bytes = math.ceil(bytes_per_element * shard.kv_elements_per_token(True))
    if model.device != "cpu" or spec.needs_whole_prompt:
        full_bytes = full_bytes + hybrid_bytes
        hybrid_bytes = 0
    window = spec.hybrid_cache_window + _LARGEST_PAGE if hybrid_bytes else 0
    return KVCacheSpec(
        1,
        full_bytes + extra_bytes_per_token,
        hybrid_bytes or 4 * shard.num_state_elements,
        window,
        bool(spec.recurrent),
        context,
        model.max_num_seqs,
        max_num_tokens,
        contexts,
    )


def actor_options(needs: RayResources) -> dict[str, Any]:
    """Returns Ray's options for one rank. Ranks reserve no CPU: they share a node's cores, and may outnumber them."""
    custom = {name: amount for name, amount in needs.items() if name not in ("memory", "GPU")}
    return {"num_cpus": 0, "num_gpus": needs.get("GPU", 0), "memory": needs["memory"], "resources": custom}
