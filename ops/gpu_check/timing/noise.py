"""Writes checkpoints of large models as fast as the disk takes them, by filling all matrices from one run of noise."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor

from shoal.kernels.interface.quantization import FP8_MAX, SCALE_BLOCK_SIZE
from shoal.models.loading.headers import encode_header
from shoal.models.spec import HFConfig

_NOISE_LENGTH = 4_194_301  # a prime, so that no two rows of a matrix begin at the same place in the noise
_FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [SCALE_BLOCK_SIZE] * 2}


def write_noise_checkpoint(folder: Path, shape: HFConfig, fp8_blocks: bool = False) -> None:
    """Saves a bfloat16 model. With `fp8_blocks`, its projections are FP8 with block scales, as Qwen publishes them."""
    config = transformers.AutoConfig.for_model(**shape | {"dtype": "bfloat16"})
    noise = torch.randn(_NOISE_LENGTH, generator=torch.Generator().manual_seed(0)) * config.initializer_range
    scale = noise.abs().max() / FP8_MAX
    weights = _bytes_of(noise.bfloat16())
    codes = _bytes_of((noise / scale).to(torch.float8_e4m3fn))
    headers: dict[str, tuple[str, tuple[int, ...]]] = {}
    sources: dict[str, Tensor] = {}  # uint8 [values, bytes of each]: what is repeated to fill a tensor
    for name, weight_shape in _weight_shapes(config):
        if fp8_blocks and name.endswith("_proj.weight"):
            blocks = tuple(math.ceil(size / SCALE_BLOCK_SIZE) for size in weight_shape)
            headers[name] = ("F8_E4M3", weight_shape)
            sources[name] = codes
            headers[f"{name}_scale_inv"] = ("F32", blocks)
            sources[f"{name}_scale_inv"] = _bytes_of(scale.repeat(blocks))
        else:
            is_norm = len(weight_shape) == 1
            headers[name] = ("BF16", weight_shape)
            sources[name] = _bytes_of(torch.ones(weight_shape, dtype=torch.bfloat16)) if is_norm else weights

    if fp8_blocks:
        config.quantization_config = _FP8_BLOCKS
    config.save_pretrained(folder)
    Tokenizer(WordLevel({str(i): i for i in range(config.vocab_size)}, "0")).save(str(folder / "tokenizer.json"))
    written = 0  # values, over all tensors
    with (folder / "model.safetensors").open("wb") as file:
        file.write(encode_header(headers, {"format": "pt"}))
        for name, source in sources.items():
            end = written + math.prod(headers[name][1])
            while written < end:
                piece = source[written % len(source) :][: end - written]
                file.write(piece.numpy().data)
                written += len(piece)


def _weight_shapes(config: transformers.PretrainedConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields each tensor's published name and shape. Experts are published one by one, and transformers stacks them."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        module, _, stack = name.rpartition(".")
        if not module.endswith(".experts"):
            yield name, tuple(weight.shape)
            continue
        num_experts, outputs, inputs = weight.shape
        matrices = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        for expert in range(num_experts):
            for matrix in matrices:
                yield f"{module}.{expert}.{matrix}.weight", (outputs // len(matrices), inputs)


def _bytes_of(values: Tensor) -> Tensor:
    """Returns a view of the values as uint8 [values, bytes of each]."""
    return values.view(-1, 1).view(torch.uint8)
