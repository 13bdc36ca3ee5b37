"""Quantizes a seeded checkpoint in ModelOpt's layouts, by their specification."""

import json
import random

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shoal.engine.request import Request, SamplingParams
from tests.support.harness.engines import run_requests
from tests.support.models.checkpoints import TINY_VOCAB, oracle_logprobs

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def pack_nvfp4(weight):
    """Gives the tensors of a matrix [..., outputs, inputs] by their suffixes, and the weights that they stand for."""
    groups = weight.unflatten(-1, (-1, 16))
    tensor_scale = weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1) / 6 / tensor_scale).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * tensor_scale
    levels = ((groups / steps).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (levels + 8 * (groups < 0)).flatten(-2).to(torch.uint8)
    stored = {"": codes[..., ::2] | codes[..., 1::2] << 4, "_scale": scales, "_scale_2": tensor_scale}
    return stored, (E2M1[levels] * groups.sign() * steps).flatten(-2)


def pack_fp8(weight):
    """As `pack_nvfp4`, with one scale for the tensor."""
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"": codes, "_scale": scale}, codes.float() * scale


def quantize_in_place(folder, pack):
    """Replaces each tensor for which `pack(name, tensor)` gives stored tensors and dequantized weights.

    It gives the dequantized checkpoint's folder, which is inside this one.
    """
    plain = load_file(folder / "model.safetensors")
    stored = {}
    for name, tensor in plain.items():
        parts, plain[name] = pack(name, tensor) or ({name: tensor}, tensor)
        stored |= parts
    (folder / "dequantized").mkdir()
    for path in folder.glob("*.json"):
        (folder / "dequantized" / path.name).write_bytes(path.read_bytes())
    for home, tensors in ((folder, stored), (folder / "dequantized", plain)):
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, home / "model.safetensors", {"format": "pt"})
    return folder / "dequantized"


def quantize_as_modelopt(folder, algorithm_of):
    """Gives each module the algorithm that `algorithm_of(module)` names, if any. Otherwise as `quantize_in_place`."""
    layers = {}

    def pack(name, tensor):
        module = name.removesuffix(".weight")
        algorithm = tensor.ndim > 1 and algorithm_of(module)
        if not algorithm:
            return None
        layers[module] = {"quant_algo": algorithm}
        is_stack = tensor.ndim == 3  # Llama 4's, which is stored with its inputs first
        parts, weights = (pack_fp8 if algorithm == "FP8" else pack_nvfp4)(tensor.mT if is_stack else tensor)
        stem = f"{module}_" if is_stack else f"{module}."
        stored = {f"{stem}input_scale": torch.tensor(0.01)}
        for suffix, part in parts.items():
            stored[f"{stem}weight{suffix}" if suffix else name] = part.mT if part.ndim == 3 else part
        if module.endswith(("k_proj", "v_proj")):
            stored[f"{stem}{module[-6]}_scale"] = torch.tensor(1.0)
        return stored, weights.mT if is_stack else weights

    dequantized = quantize_in_place(folder, pack)
    algorithms = {layer["quant_algo"] for layer in layers.values()}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    if len(algorithms) == 1:
        settings = {"quant_algo": algorithms.pop()}
    config = {"producer": {"name": "modelopt"}, "quantization": settings | {"kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(config))
    return dequantized


def median_error(engine, dequantized):
    """Gives the median distance of a prompt's logprobs from those of transformers' model of that folder."""
    request = Request("r", random.Random(0).choices(range(256), k=60), SamplingParams(0, prompt_logprobs=0))
    scores = torch.tensor([score.logprob for score in run_requests(engine, request)["r"][0].prefill.prompt_logprobs])
    oracle = AutoModelForCausalLM.from_pretrained(dequantized, dtype=torch.float32)
    return (scores - oracle_logprobs(oracle, request.prompt, TINY_VOCAB)).abs().median()
