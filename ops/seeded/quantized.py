"""Seeded 4-bit checkpoints of random codes, which are quick to write in any size. They are for timing the loader."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from shoal.models.loading.headers import encode_header
from shoal.models.spec import HFConfig

INT4_METHODS = ("awq", "gptq")

_GROUP_SIZE = 128

Shape = tuple[int, ...]


def int4_noise_checkpoint(folder: Path, shape: HFConfig, method: str) -> None:
    """Saves a model of Llama's or Qwen3-MoE's kind, with its projections in the layout of one of `INT4_METHODS`."""
    scheme = {"quant_method": method, "bits": 4, "group_size": _GROUP_SIZE}
    config = transformers.AutoConfig.for_model(**shape | {"dtype": "float16"})
    tensors: dict[str, tuple[str, Shape]] = {}
    for name, weight_shape in _weight_shapes(config):
        if not name.endswith("_proj.weight"):
            tensors[name] = ("F16", weight_shape)
            continue
        outputs, inputs = weight_shape
        module = name.removesuffix(".weight")
        tensors[f"{module}.qweight"] = ("I32", (inputs, outputs // 8) if method == "awq" else (inputs // 8, outputs))
        tensors[f"{module}.qzeros"] = ("I32", (inputs // _GROUP_SIZE, outputs // 8))
        tensors[f"{module}.scales"] = ("F16", (inputs // _GROUP_SIZE, outputs))
    config.quantization_config = scheme
    config.save_pretrained(folder)
    Tokenizer(WordLevel({"0": 0}, "0")).save(str(folder / "tokenizer.json"))

    generator = np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(encode_header(tensors, {"format": "pt"}))
        for dtype, tensor_shape in tensors.values():
            if dtype == "I32":
                file.write(generator.integers(2**32, size=tensor_shape, dtype=np.uint32).data)
            else:
                file.write(generator.uniform(0.001, 0.01, tensor_shape).astype(np.float16).data)


def _weight_shapes(config: transformers.PretrainedConfig) -> Iterator[tuple[str, Shape]]:
    """Yields the name and shape of each weight. Experts come one by one, as they are published."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.dim() < 3:
            yield name, tuple(weight.shape)
            continue
        module, _, stack_name = name.rpartition(".")
        matrices = ("gate_proj", "up_proj") if stack_name == "gate_up_proj" else (stack_name,)
        num_experts, outputs, inputs = weight.shape
        for expert in range(num_experts):
            for matrix in matrices:
                yield f"{module}.{expert}.{matrix}.weight", (outputs // len(matrices), inputs)
