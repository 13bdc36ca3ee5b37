"""Seeded checkpoints in the published quantized formats, each beside the same model dequantized."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shoal.models.layers.linear import Linear
from tests.support.models.checkpoints import edit_json, tiny_checkpoint

ONE_LAYER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "head_dim": 16,
    "num_attention_heads": 4,
}
CONFIGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
_MATRIX = re.compile(r".*(_proj|_proj_with_mqa|\.w\d|in_proj_\w+|self\.(query|key|value))\.weight")


def quantized_checkpoint(folder, scheme, family="llama", **shape):
    """Gives the quantized folder, and transformers' model of its dequantized weights."""
    plain = Path(folder, "plain")
    packed = Path(folder, "packed")
    tiny_checkpoint(plain, family, **ONE_LAYER if scheme in CONFIGS else {"intermediate_size": 192} | shape)
    _save(plain, quantize_checkpoint(plain, packed, scheme))
    return packed, transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)


def quantize_checkpoint(plain, packed, scheme):
    """Copies that folder in the scheme, and gives its tensors dequantized."""
    shutil.copytree(plain, packed)
    tensors = load_file(plain / "model.safetensors")
    packer = _from_file if scheme in CONFIGS else _PACKERS.get(scheme.split()[0], pack_compressed_tensors)
    config, stored, dequantized = packer(scheme, tensors)
    kept = {name: tensor for name, tensor in tensors.items() if name not in dequantized}
    _save(packed, kept | stored)
    edit_json(packed / "config.json", quantization_config=config)
    return kept | dequantized


def quant_formats(model):
    dense = [module.matrix.coding for module in model.loadable_modules() if isinstance(module, Linear)]
    return {*dense, *(model.expert_store.pool.codings if model.expert_store else ())} - {None}


def _save(folder, tensors):
    save_file({n: t.contiguous().clone() for n, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def _from_file(scheme, _):
    tensors = load_file(Path(__file__).parents[2] / f"data/packed/{scheme}.safetensors")
    expected = {name[9:]: tensors.pop(name).float() for name in list(tensors) if name.startswith("expected.")}
    return CONFIGS[scheme], tensors, expected


def _block_fp8(variant, tensors):
    side = 128 if variant == "fp8 128" else 16
    config = transformers.FineGrainedFP8Config(weight_block_size=(side, side))
    packer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    stored = {}
    dequantized = {}
    for name in filter(_MATRIX.fullmatch, tensors):
        converted = packer.convert({name: tensors[name]})
        if f"{name}_scale_inv" not in converted:  # no whole number of blocks
            continue
        stored |= converted
        scales = converted[f"{name}_scale_inv"].repeat_interleave(side, 0).repeat_interleave(side, 1)
        dequantized[name] = converted[name].float() * scales
    return config.to_dict(), stored, dequantized


def _gptq(variant, tensors):
    """By the specification, with no activation order, and with Qwen's way of naming what it leaves out."""
    _, bits, version = variant.split()
    bits = int(bits)
    stored = {}
    dequantized = {}

    def words(fields):
        shifted = fields.long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
        return shifted.sum(-1).to(torch.int32)

    for name in filter(_MATRIX.fullmatch, tensors):
        groups = tensors[name].unflatten(1, (-1, 32))
        scales = ((groups.amax(-1) - groups.amin(-1)) / (2**bits - 1)).half().float()
        zeros = (-groups.amin(-1) / scales).round().clamp(1, 2**bits - 1)
        codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 2**bits - 1)
        dequantized[name] = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
        converted = {
            "qweight": words(codes.flatten(1)).T,
            "qzeros": words(zeros.T - int(version == "gptq")),
            "scales": scales.T.half(),
        }
        stored |= {name.removesuffix("weight") + end: tensor for end, tensor in converted.items()}
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "checkpoint_format": version}
    return config | {"dynamic": {"lm_head": {}, "-:.*mtp.*": {}}}, stored, dequantized


def _tensor_fp8(_, tensors):
    """By ModelOpt's specification."""
    stored = {}
    dequantized = {}
    for name in filter(_MATRIX.fullmatch, tensors):
        scale = tensors[name].abs().max() / 448
        codes = (tensors[name] / scale).to(torch.float8_e4m3fn)
        stored |= {name: codes, f"{name}_scale": scale, name.removesuffix("weight") + "input_scale": scale}
        dequantized[name] = codes.float() * scale
    return {"quant_method": "modelopt", "quant_algo": "FP8"}, stored, dequantized


def _mxfp4(_, tensors):
    """Its packer needs a GPU, so the codes are random. transformers reads them."""
    stored = {}
    dequantized = {}
    generator = torch.Generator().manual_seed(0)
    for name in (name for name in tensors if name.endswith("_proj")):
        experts, inputs, outputs = tensors[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dequantized[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"quant_method": "mxfp4"}, stored, dequantized


def pack_compressed_tensors(preset, tensors):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    stored = {}
    dequantized = {}
    args = scheme.weights
    args.group_size = 32 if args.group_size == 128 else args.group_size
    args.block_structure = args.block_structure and [64, 64]  # which divides few of the matrices
    layout = {"W": "pack", "F": "float", "N": "nvfp4-pack", "M": "mxfp4-pack"}[preset[0]] + "-quantized"
    layout = "int-quantized" if preset == "W8A8" else layout
    compressor = BaseCompressor.get_value_from_registry(layout)
    for name in filter(_MATRIX.fullmatch, tensors):
        weight = tensors[name]
        state = {"weight": weight}
        if args.strategy == "block":
            blocks = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 64, 0, -weight.shape[0] % 64))
            shared = blocks.unflatten(0, (-1, 64)).unflatten(2, (-1, 64)).transpose(1, 2).flatten(2)
        else:
            shared = (
                weight.view(1, -1)
                if args.strategy == "tensor"
                else weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
            )
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(shared.amin(-1), shared.amax(-1), args, state.get("weight_global_scale"))
        packed = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        stored |= {name.removesuffix("weight") + end: tensor for end, tensor in packed.items()}
        dequantized[name] = compressor.decompress(packed, scheme)["weight"].float()
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, ignore=["lm_head"])
    return config.model_dump(mode="json"), stored, dequantized


_PACKERS = {"fp8": _block_fp8, "mxfp4": _mxfp4, "gptq": _gptq, "modelopt": _tensor_fp8}
