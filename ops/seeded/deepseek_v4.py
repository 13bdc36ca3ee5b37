"""Saves a seeded DeepSeek-V4 as DeepSeek publishes it: with its tensor names, its config keys and its quantization."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from shoal.models.spec import HFConfig

# Pieces of the names that transformers uses in memory, each with DeepSeek's. They apply in order.
_PUBLISHED_NAMES = {
    "model.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    "hc_head.hc_": "hc_head_",
    "attn_hc.": "hc_attn_",
    "ffn_hc.": "hc_ffn_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "compressor.indexer.scorer.": "indexer.",
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer.": "indexer.compressor.",
    "compressor.kv_norm": "compressor.norm",
    "compressor.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "self_attn": "attn",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    "q_a_proj": "wq_a",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "mlp": "ffn",
    "e_score_correction_bias": "bias",
    "shared_experts.gate_proj": "shared_experts.w1",
    "shared_experts.down_proj": "shared_experts.w2",
    "shared_experts.up_proj": "shared_experts.w3",
}
_FP8_MATRIX = re.compile(r".*\.(attn\.w\w+|indexer\.wq_b|shared_experts\.w\d|[eh]_proj)\.weight")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BLOCK = 128


def published_tensors(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors of transformers' state dict under DeepSeek's names, with each expert apart."""
    tensors = {}
    for name, tensor in state.items():
        for in_memory, published in _PUBLISHED_NAMES.items():
            name = name.replace(in_memory, published)
        stem, _, stack = name.rpartition(".")
        matrices = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.get(stack)
        if not matrices:
            tensors[name] = tensor.clone()
            continue
        for expert, weight in enumerate(tensor):
            for matrix, part in zip(matrices, weight.chunk(len(matrices)), strict=True):
                tensors[f"{stem}.{expert}.{matrix}.weight"] = part.clone()
    return tensors


def publish_deepseek_v4(folder: Path, model: Any, shape: HFConfig, model_type: str) -> None:
    """Replaces what transformers saved in `folder`. `shape` has the config under DeepSeek's keys."""
    for saved in folder.glob("model*.safetensors*"):
        saved.unlink()
    save_file(published_tensors(model.state_dict()), folder / "model.safetensors", {"format": "pt"})
    config = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": model_type, "torch_dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(shape | config))


def quantize_as_published(tensors: dict[str, Tensor], experts: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the tensors to store, and the weights that they stand for.

    `experts` is "fp4" as DeepSeek has them, "nvfp4" as nvidia has all but the multi-token head's, or "fp8".
    """
    stored = dict(tensors)
    weights = dict(tensors)
    for name, weight in tensors.items():
        is_expert = ".experts." in name
        if is_expert and experts == "nvfp4" and not name.startswith("mtp."):
            parts, weights[name] = _nvfp4(weight)
        elif is_expert and experts != "fp8":
            parts, weights[name] = _mxfp4(weight)
        elif is_expert or _FP8_MATRIX.fullmatch(name):
            parts, weights[name] = fp8_blocks(weight, torch.float32 if experts == "fp8" else torch.float8_e8m0fnu)
        else:
            continue
        stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    return stored, weights


def fp8_blocks(weight: Tensor, scale_dtype: torch.dtype) -> tuple[dict[str, Tensor], Tensor]:
    """Returns a matrix's codes and block scales by their suffixes, and the weight that they stand for."""
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], _BLOCK, ceil_mode=True)[0]
    scales = (peaks / 448).log2().ceil().exp2()
    each = scales.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": codes, "scale": scales.to(scale_dtype)}, codes.float() * each


def _mxfp4(weight: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    scales = (weight.unflatten(1, (-1, 32)).abs().amax(2) / 6).log2().ceil().exp2()
    codes, rounded = _fp4_codes(weight, scales.repeat_interleave(32, 1))
    return {"weight": codes.view(torch.int8), "scale": scales.to(torch.float8_e8m0fnu)}, rounded


def _nvfp4(weight: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    overall = weight.abs().max() / (6 * 448)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / (6 * overall)).to(torch.float8_e4m3fn)
    codes, rounded = _fp4_codes(weight, (scales.float() * overall).repeat_interleave(16, 1))
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": overall, "input_scale": torch.ones(())}, rounded


def _fp4_codes(weight: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns E2M1 codes, two in a byte, and the weight that they stand for. `scales` has one for each number."""
    levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)])
    codes = ((weight / scales)[:, :, None] - levels).abs().argmin(2)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), levels[codes] * scales
