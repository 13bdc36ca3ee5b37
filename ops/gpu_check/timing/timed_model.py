"""The large models that are timed. Several checks share each one's checkpoint."""

import fcntl
from dataclasses import dataclass, replace
from pathlib import Path

from shoal.models.families import read_spec
from shoal.models.spec import DecoderSpec, HFConfig
from shoal.ops.gpu_check.check import GpuCheckContext
from shoal.ops.gpu_check.timing.footprint import BFLOAT16_BYTES, bfloat16_footprint
from shoal.ops.gpu_check.timing.noise import write_noise_checkpoint
from shoal.ops.seeded.large import LLAMA_8B, QWEN3_MOE

_WORKING_GIB = 5  # for the CUDA context, the graphs, and the largest step's activations and logits
_TINY: HFConfig = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "head_dim": 16,
}
_TINY_EXPERTS: HFConfig = {"num_experts": 16, "moe_intermediate_size": 32}


@dataclass(frozen=True)
class TimedModel:
    """A published model's shape, with weights that are noise."""

    name: str
    shape: HFConfig

    @property
    def spec(self) -> DecoderSpec:
        spec = read_spec(self.shape)
        assert spec
        return spec

    def scaled_for(self, device: str, layers: int) -> "TimedModel":
        """Returns the model with at most that many layers, and tiny for the CPU."""
        shape = self.shape | {"num_hidden_layers": min(layers, self.shape["num_hidden_layers"])}
        if device == "cpu":
            shape |= _TINY | _TINY_EXPERTS if self.spec.moe else _TINY
        return replace(self, shape=shape)

    def estimate_memory_gib(self, kv_pool_bytes: int, bytes_per_param: float = BFLOAT16_BYTES) -> float:
        """Estimates the GPU memory of an engine with that KV pool, whose layers take that much for a parameter."""
        spec = self.spec
        full = bfloat16_footprint(spec)
        table_bytes = spec.vocab_size * spec.hidden_size * BFLOAT16_BYTES
        layer_bytes = (full.dense_bytes + full.expert_bytes - table_bytes) * bytes_per_param / BFLOAT16_BYTES
        num_tables = 1 if spec.has_tied_embeddings else 2
        return (layer_bytes + num_tables * table_bytes + kv_pool_bytes) / 2**30 + _WORKING_GIB

    def checkpoint(self, context: GpuCheckContext) -> Path:
        """Returns the checkpoint's folder. The first check to ask writes it, and any other waits for that."""
        folder = context.shared_folder / self.shape["model_type"]
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                write_noise_checkpoint(context.folder / "unfinished", self.shape)
                (context.folder / "unfinished").rename(folder)
        return Path(folder)


# Each has its published context, since a graph's launches are sized for the context.
TIMED_LLAMA = TimedModel("Llama 3.1 8B", LLAMA_8B | {"max_position_embeddings": 131072})
TIMED_MOE = TimedModel(
    "Qwen3-30B-A3B",
    QWEN3_MOE
    | {"num_hidden_layers": 12, "max_position_embeddings": 40960}  # a quarter of its layers, which take 16 GB
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts_per_tok": 8, "intermediate_size": 6144},
)
