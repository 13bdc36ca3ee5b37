"""The large models that are timed. Several checks share each one's checkpoint."""

import fcntl
from dataclasses import dataclass, replace
from pathlib import Path

from shoal.models.families import read_spec
from shoal.models.spec import DecoderSpec, HFConfig
from shoal.ops.gpu_check.check import GpuCheckContext
from shoal.ops.gpu_check.timing.roofline import BFLOAT16_BYTES, kv_bytes
from shoal.ops.seeded.large import noise_checkpoint

_WORKING_GIB = 5  # for the CUDA context, the graphs, and the largest step's activations and logits
_TINY: HFConfig = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "head_dim": 16,
}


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
        return replace(self, shape=shape | _TINY if device == "cpu" else shape)

    def estimate_memory_gib(self, kv_tokens: int) -> float:
        """Estimates the GPU memory of an engine whose KV pool holds that many tokens."""
        spec = self.spec
        num_embeddings = 1 if spec.has_tied_embeddings else 2
        weights = sum(map(spec.num_active_params, spec.layers)) + num_embeddings * spec.vocab_size * spec.hidden_size
        return (weights * BFLOAT16_BYTES + kv_bytes(spec, kv_tokens)) / 2**30 + _WORKING_GIB

    def checkpoint(self, context: GpuCheckContext) -> Path:
        """Returns the checkpoint's folder. The first check to ask writes it, and any other waits for that."""
        folder = context.shared_folder / self.shape["model_type"]
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                noise_checkpoint(context.folder / "unfinished", self.shape)
                (context.folder / "unfinished").rename(folder)
        return Path(folder)
