"""Quantizes a seeded checkpoint as its family is published: in that format, and only in those modules.

Each function changes a folder in place, and gives the folder of the dequantized checkpoint.
"""

import re

import torch
from safetensors.torch import load_file, save_file

from shoal.ops.seeded.deepseek_v4 import fp8_blocks, quantize_as_published
from tests.support.models.checkpoints import edit_json
from tests.support.models.modelopt import pack_fp8, quantize_as_modelopt, quantize_in_place
from tests.support.models.quantized import pack_compressed_tensors

_BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_TABLE_SCALE = 2**-9


def _quantize(folder, modules, pack, scheme):
    """Applies `pack` to the matrices of the modules whose whole names match the pattern `modules`."""

    def pack_if_listed(name, tensor):
        is_listed = tensor.ndim > 1 and re.fullmatch(modules, name.removesuffix(".weight"))
        return pack(name, tensor) if is_listed else None

    dequantized = quantize_in_place(folder, pack_if_listed)
    edit_json(folder / "config.json", quantization_config=scheme)
    return dequantized


def in_block_fp8(folder, modules):
    def pack(name, tensor):
        if ".shard_" in name:  # of Qwen 4's n-gram table, which has one scale
            codes = (tensor / _TABLE_SCALE).to(torch.float8_e4m3fn)
            stored = {name: codes, name.partition("shard_")[0] + "weight_scale": torch.tensor([_TABLE_SCALE])}
            return stored, codes.float() * _TABLE_SCALE
        parts, weights = fp8_blocks(tensor, torch.float32)
        return {name: parts["weight"], f"{name}_scale_inv": parts["scale"]}, weights

    return _quantize(folder, modules, pack, _BLOCK_FP8)


def in_static_fp8(folder, modules):
    def pack(name, tensor):
        parts, weights = pack_fp8(tensor)
        activations = {name.removesuffix("weight") + "activation_scale": torch.tensor(0.01)}
        return {name: parts[""], f"{name}_scale_inv": parts["_scale"]} | activations, weights

    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    return _quantize(folder, modules, pack, scheme)


def in_mxfp8(folder, modules):
    def pack(name, tensor):
        groups = tensor.unflatten(1, (-1, 32))
        exponents = (groups.abs().amax(2, keepdim=True) / 448).log2().ceil()
        codes = (groups / 2**exponents).to(torch.float8_e4m3fn)
        stored = {name: codes.flatten(1), f"{name}_scale_inv": (exponents[:, :, 0] + 127).to(torch.uint8)}
        return stored, (codes.float() * 2**exponents).flatten(1)

    return _quantize(folder, modules, pack, {"quant_method": "mxfp8", "weight_block_size": [1, 32]})


def in_fbgemm_fp8(folder, modules):
    def pack(name, tensor):
        scales = tensor.abs().amax(1, keepdim=True) / 448  # along the inputs, of a matrix or a stack
        codes = (tensor / scales).to(torch.float8_e4m3fn)
        stored = {name: codes, f"{name}_scale": scales.mT if name.endswith("down_proj") else scales}
        return stored | {f"{name.rpartition('.')[0]}.input_scale_ub": torch.tensor([1200.0])}, codes.float() * scales

    return _quantize(folder, modules, pack, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200})


def in_w4a16(folder, modules):
    def pack(name, tensor):
        _, stored, weights = pack_compressed_tensors("W4A16", {name: tensor})
        return stored, weights[name]

    return _quantize(folder, modules, pack, pack_compressed_tensors("W4A16", {})[0])


def in_nvfp4(folder, modules):
    unstack_experts(folder)
    return quantize_as_modelopt(folder, lambda module: re.fullmatch(modules, module) and "NVFP4")


def in_fp8_with_fp4_experts(folder):
    def pack(name, tensor):
        stored, weights = quantize_as_published({name: tensor}, "fp4")
        return stored, weights[name]

    return _quantize(folder, ".*", pack, _BLOCK_FP8 | {"scale_fmt": "ue8m0"})


def unstack_experts(folder):
    """Rewrites the checkpoint with a tensor for each expert's matrix, as the quantized checkpoints have them."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        module, _, stack = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, matrices in enumerate(tensors.pop(name)):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                tensors[f"{module}.{expert}.{part}.weight"] = matrix
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
