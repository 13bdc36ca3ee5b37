"""Finds the parallel layouts in which a model fits a kind of GPU."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from shoal.configs.errors import StartupError
from shoal.configs.layout import ParallelLayout
from shoal.engine.memory_estimate import MemoryEstimate
from shoal.models.shard import ModelShard
from shoal.ops.check.gpus import Gpu
from shoal.ops.check.inspection import InspectedModel

MAX_GPUS = 256

_GPU_COUNTS = [1 << power for power in range(MAX_GPUS.bit_length())]
_GPUS_PER_NODE = 8  # tensor parallelism stays within a node
_WORKSPACE_BYTES = 3 << 30  # an allowance for activations, CUDA graphs and the driver; a rank measures its own


@dataclass(frozen=True)
class LayoutFit:
    """The memory of one layout's fullest GPU."""

    flags: str  # those of `shoal serve` that choose the layout
    gpus: int
    weight_bytes: int
    kv_bytes_per_context: int  # for one request of the full context length
    kv_room_bytes: int  # what the GPU has left for its KV cache; negative if the weights alone are too large
    fits: bool


def fit_layout(model: InspectedModel, layout: ParallelLayout, gpu: Gpu) -> LayoutFit:
    """Returns how a layout fits. Raises StartupError if the model cannot be divided that way."""
    ranks_per_stage = layout.dp_size * layout.tp_size
    # A stage's first rank may have the vision tower, and its last has the most of whatever does not divide evenly.
    ranks = (
        first + offset for first in range(0, layout.world_size, ranks_per_stage) for offset in {0, layout.tp_size - 1}
    )
    fits = (_fit_shard(model.memory, ModelShard(model.spec, layout, rank), model.max_model_len, gpu) for rank in ranks)
    return min(fits, key=lambda fit: fit.kv_room_bytes - fit.kv_bytes_per_context)


def smallest_layouts(model: InspectedModel, gpu: Gpu) -> list[LayoutFit]:
    """Returns the smallest layout that fits of each kind: tensor-parallel, and for a mixture expert-parallel."""
    if not model.spec.is_native:
        kinds = [[ParallelLayout(tp_size=count) for count in _GPU_COUNTS if count <= _GPUS_PER_NODE]]
    else:
        kinds = [list(map(_tensor_parallel_layout, _GPU_COUNTS))]
    if model.spec.moe and not model.spec.is_native:  # the transformers backend has no data-parallel attention
        kinds.append([ParallelLayout(tp_size=count, expert_parallel=True) for count in _GPU_COUNTS[1:]])
    elif model.spec.moe:
        kinds.append([ParallelLayout(dp_size=count, expert_parallel=True) for count in _GPU_COUNTS[1:]])
    found = filter(None, (_first_that_fits(model, layouts, gpu) for layouts in kinds))
    return sorted(found, key=lambda fit: fit.gpus)


def _tensor_parallel_layout(num_gpus: int) -> ParallelLayout:
    """Returns tensor parallelism within a node, with a pipeline stage on each node."""
    tp_size = min(num_gpus, _GPUS_PER_NODE)
    return ParallelLayout(pp_size=num_gpus // tp_size, tp_size=tp_size)


def _first_that_fits(model: InspectedModel, layouts: Iterable[ParallelLayout], gpu: Gpu) -> LayoutFit | None:
    for layout in layouts:
        with contextlib.suppress(StartupError):  # the model cannot be divided that way
            fit = fit_layout(model, layout, gpu)
            if fit.fits:
                return fit
    return None


def _fit_shard(memory: MemoryEstimate, shard: ModelShard, max_model_len: int, gpu: Gpu) -> LayoutFit:
    config = memory.config
    weight_bytes = max(0, memory.weight_bytes(shard) - int(config.cpu_offload_gb * 2**30))
    context_bytes = memory.kv_cache_spec(shard, max_model_len).min_bytes
    room = int(gpu.memory_bytes * config.gpu_memory_utilization) - _WORKSPACE_BYTES - weight_bytes
    fits = room >= max(context_bytes, config.kv_cache_memory_bytes or 0)
    return LayoutFit(_layout_flags(shard.layout), shard.layout.world_size, weight_bytes, context_bytes, room, fits)


def _layout_flags(layout: ParallelLayout) -> str:
    sizes = {"tensor": layout.tp_size, "pipeline": layout.pp_size, "data": layout.dp_size}
    flags = [f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1]
    if layout.expert_parallel:
        flags.append("--enable-expert-parallel")
    return " ".join(flags)
