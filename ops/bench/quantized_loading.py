"""Times the loading of a seeded 4-bit checkpoint by one rank alone, and by each rank of several.

A rank of four should take about a quarter of the time, since it slices before it unpacks. The ranks load one after
another in this process, from files that are in the page cache. The times include hashing and the backend's packing.

On two Zen 5 cores, an AWQ checkpoint of 1.1B parameters takes one rank 2.21 s if dense, and 1.69 s if a mixture. The
slowest of four ranks takes 0.26 of that for the dense one, 0.28 for the mixture, and 0.22 with expert parallelism.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from shoal.configs.engine import EngineConfig
from shoal.configs.layout import ParallelLayout
from shoal.kernels.devices import open_device
from shoal.kernels.distributed.token_dispatcher import LocalDispatcher
from shoal.models.config import ModelConfig, read_model_config
from shoal.models.layers.context import LayerContext
from shoal.models.loading.loader import load_model
from shoal.models.lora.bank import LoraBank
from shoal.models.shard import ModelShard
from shoal.models.spec import HFConfig
from shoal.ops.seeded.large import LLAMA_8B, QWEN3_MOE
from shoal.ops.seeded.quantized import INT4_METHODS, int4_noise_checkpoint

# About a billion parameters each. The vocabulary is small, since its tables are not quantized.
_SMALL_TABLES: HFConfig = {"vocab_size": 1024, "max_position_embeddings": 1024}
_DEEPSEEK_EXPERTS: HFConfig = {"hidden_size": 7168, "moe_intermediate_size": 2048, "num_experts": 24}
SHAPES: dict[str, HFConfig] = {
    "dense": LLAMA_8B | _SMALL_TABLES | {"num_hidden_layers": 5},
    "mixture": QWEN3_MOE | _SMALL_TABLES | _DEEPSEEK_EXPERTS | {"num_hidden_layers": 1},
}


def load_rank(
    config: EngineConfig, model_config: ModelConfig, layout: ParallelLayout, rank: int
) -> tuple[float, bytes]:
    """Loads one rank of the layout on a backend of its own. Returns the seconds, and the hash of what it has read."""
    spec = model_config.spec
    plan = replace(model_config.quant_plan, shards_inputs=layout.tp_size > 1)
    backend = open_device(config, spec.dtype, spec.head_size, extras=spec.required_extras | plan.required_extras)
    shard = ModelShard(spec, layout, rank)
    ctx = LayerContext(backend, shard, None, [LocalDispatcher(backend)], LoraBank(backend, 0, len(shard.layers)), plan)
    # The other ranks are absent, so their digests are made up. Otherwise their experts would count as left over.
    other_digests = {name: name for name in model_config.headers}
    start_time = time.perf_counter()
    model, weights_hash = load_model(
        replace(model_config, quant_plan=plan), ctx, 1, 0, lambda own: [own, other_digests]
    )
    backend.download(model.intermediate_tensors)()  # which waits for the device
    return time.perf_counter() - start_time, weights_hash


def time_loading(config: EngineConfig, model_config: ModelConfig, layout: ParallelLayout, rank: int) -> float:
    """Returns the seconds that one rank of the layout takes to load its shard."""
    return load_rank(config, model_config, layout, rank)[0]


def _compare_layouts(config: EngineConfig, num_ranks: int, runs: int) -> None:
    """Prints the time of one rank alone, and then those of the ranks of each parallel layout."""
    model_config = read_model_config(config)
    layouts = {"tensor parallel": ParallelLayout(tp_size=num_ranks)}
    if model_config.spec.moe:
        layouts["expert parallel"] = ParallelLayout(tp_size=num_ranks, expert_parallel=True)

    def best_time(layout: ParallelLayout, rank: int) -> float:
        return min(time_loading(config, model_config, layout, rank) for _ in range(runs))

    time_loading(config, model_config, layouts["tensor parallel"], 0)  # pays the costs of a first call
    alone = best_time(ParallelLayout(), 0)
    num_params = sum(header.numel for header in model_config.headers.values())
    print(f"  one rank: {alone:.2f} s for {num_params / 1e9:.2f} billion parameters")
    for name, layout in layouts.items():
        seconds = [best_time(layout, rank) for rank in range(num_ranks)]
        listed = ", ".join(f"{rank_seconds:.2f}" for rank_seconds in seconds)
        print(f"  {num_ranks} ranks, {name}: {listed} s; the slowest takes {max(seconds) / alone:.2f} of one rank's")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.quantized_loading", description=__doc__)
    parser.add_argument("--method", choices=INT4_METHODS, default="awq")
    parser.add_argument("--shape", choices=SHAPES, help="default: each in turn")
    parser.add_argument("--ranks", type=int, default=4, choices=(2, 4, 8))
    parser.add_argument("--runs", type=int, default=2, choices=range(1, 10), help="loads of a rank; the best counts")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    for name in [options.shape] if options.shape else SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            int4_noise_checkpoint(Path(folder), SHAPES[name], options.method)
            print(f"{name}, {options.method}:")
            _compare_layouts(EngineConfig(model=folder, device=options.device), options.ranks, options.runs)


if __name__ == "__main__":
    main()
