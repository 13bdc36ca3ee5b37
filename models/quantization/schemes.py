"""Maps each `quantization_config` to the layouts that read its tensors."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from shoal.configs.errors import StartupError
from shoal.models.loading.headers import MappedFiles, TensorHeader, check_float_dtype, is_index_table
from shoal.models.loading.hub import MODELOPT_CONFIG_FILE, read_json
from shoal.models.quantization import layouts
from shoal.models.quantization.layouts import FP8, ModuleTensors
from shoal.models.quantization.tensors import QuantizedHeader
from shoal.models.spec import HFConfig

# Takes all the headers and one name. If that tensor holds a matrix's codes, returns the matrix's name and header.
QuantizedTensorReader = Callable[[Mapping[str, TensorHeader], str], tuple[str, QuantizedHeader] | None]

# Stored scales of activations and of the KV cache are ignored, since Shoal computes those for each token.
_STATIC_SCALE = re.compile(
    r".*\.(input|input_global|output|activation|q|k|v|kv|prob)_(scale|zero_point)|.*_proj_input_scale|.*\.input_scale_ub"
)
_COMPRESSED = ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")
# ModelOpt's algorithms that quantize activations to FP8, and then all of them.
_MODELOPT_W8A8 = ("fp8", "fp8_per_channel_per_token")
_MODELOPT_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", *_MODELOPT_W8A8)
_LAYOUT_KEYS = {"bits", "group_size"}


def _one_of(scheme: HFConfig, key: str, *known: Any) -> Any:
    """Returns the key's value in lower case, which must be one of `known`. The first of them is the default."""
    value = known[0] if scheme.get(key) is None else scheme[key]
    if isinstance(value, str):
        value = value.lower()
    if value not in known:
        raise StartupError(
            f"{scheme['quant_method']} checkpoints with {key} {value!r} are not supported; "
            f"it may be {', '.join(map(str, known))}"
        )
    return value


def _qweight_reader(read: Callable[[ModuleTensors], QuantizedHeader]) -> QuantizedTensorReader:
    """Returns a reader that applies `read` to each module that has a `qweight`."""

    def reader(headers: Mapping[str, TensorHeader], name: str) -> tuple[str, QuantizedHeader] | None:
        prefix = name.removesuffix("qweight")
        return (f"{prefix}weight", read(ModuleTensors(headers, prefix))) if prefix != name else None

    return reader


def _gptq(scheme: HFConfig) -> QuantizedTensorReader:
    # A pattern that begins with "-:" only leaves modules unquantized, which their tensors show.
    for pattern, overrides in (scheme.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and any(
            overrides[key] != scheme.get(key) for key in overrides.keys() & _LAYOUT_KEYS
        ):
            raise StartupError(
                f"gptq checkpoints with other bits or groups for some modules ({pattern}) are not supported"
            )
    version = _one_of(scheme, "checkpoint_format" if "checkpoint_format" in scheme else "format", "gptq", "gptq_v2")
    bits = _one_of(scheme, "bits", 4, 8, 2)
    group = int(scheme.get("group_size", 128))
    return _qweight_reader(lambda module: layouts.gptq(module, bits, group, shifted=version == "gptq"))


def _awq(scheme: HFConfig) -> QuantizedTensorReader:
    _one_of(scheme, "bits", 4)
    _one_of(scheme, "zero_point", True)
    _one_of(scheme, "version" if "version" in scheme else "format", "gemm")
    group = int(scheme.get("group_size", 128))
    return _qweight_reader(lambda module: layouts.awq(module, group))


def _fp8(scheme: HFConfig) -> QuantizedTensorReader:
    blocks = [scheme["weight_block_size"]] if scheme.get("weight_block_size") else []
    read_8bit = _8bit_reader(blocks, lambda name, number_type: number_type == "float")

    # DeepSeek-V4's experts have two FP4 codes in each byte: MXFP4 as DeepSeek publishes them, and NVFP4 as nvidia does.
    def reader(headers: Mapping[str, TensorHeader], name: str) -> tuple[str, QuantizedHeader] | None:
        if headers[name].dtype not in ("I8", "U8") or ".experts." not in name or not name.endswith(".weight"):
            return read_8bit(headers, name)
        module = ModuleTensors(headers, name)
        scales = "_scale_inv" if module.has("_scale_inv") else "_scale"
        return name, layouts.fp4(module, "", scales, times="_scale_2" if module.has("_scale_2") else "")

    return reader


def _8bit_reader(blocks: list[Any], has_8bit_activations: Callable[[str, str], bool]) -> QuantizedTensorReader:
    """Returns a reader of int8 and fp8 matrices, whose scales may be for one of those `blocks`.

    `has_8bit_activations` takes a tensor's name and "int" or "float", and says whether its inputs are of that type too.
    """

    def reader(headers: Mapping[str, TensorHeader], name: str) -> tuple[str, QuantizedHeader] | None:
        dtype = headers[name].dtype
        if dtype not in ("I8", FP8) or name.endswith(("_scale", "_zero_point")):
            return None
        shared_scale = re.sub(r"\.shard_\d+\.weight$", ".weight_scale", name)
        if shared_scale != name and shared_scale in headers:  # all the shards of Qwen 4's n-gram table have one scale
            module = ModuleTensors({name: headers[name], f"{name}_scale": headers[shared_scale]}, name)
            return name, replace(layouts.int8_or_fp8(module, [], False), stored_names=(name, shared_scale))
        is_w8a8 = has_8bit_activations(name, "float" if dtype == FP8 else "int")
        return name, layouts.int8_or_fp8(ModuleTensors(headers, name), blocks, is_w8a8)

    return reader


def _group_has_8bit_activations(groups: list[HFConfig], name: str, number_type: str) -> bool:
    """Returns whether the compressed-tensors group of a matrix with 8-bit codes has activations of the same type."""

    def is_8bit(settings: HFConfig | None) -> bool:
        return settings is not None and (settings.get("num_bits", 8), settings.get("type", "int")) == (8, number_type)

    def is_named_by(target: str) -> bool:
        module = name.rpartition(".weight")[0] or name
        return bool(re.match(target.removeprefix("re:"), module)) if target.startswith("re:") else target == module

    candidates = [group for group in groups if is_8bit(group.get("weights"))]
    if len({is_8bit(group.get("input_activations")) for group in candidates}) > 1:
        # A group that names the module comes before one that names its class.
        named = [group for group in candidates if any(map(is_named_by, group.get("targets") or ()))]
        candidates = named or [group for group in candidates if "Linear" in (group.get("targets") or ())]
    return bool(candidates) and all(is_8bit(group.get("input_activations")) for group in candidates)


def _compressed_tensors(scheme: HFConfig) -> QuantizedTensorReader:
    groups = list((scheme.get("config_groups") or {}).values())
    for part in (scheme, *groups):
        _one_of(scheme | part, "format", "dense", "mixed-precision", *(f"{name}-quantized" for name in _COMPRESSED))
    if (scheme.get("sparsity_config") or {}).get("format", "dense") != "dense" or scheme.get("transform_config"):
        raise StartupError("compressed-tensors checkpoints with a sparse format or with transforms are not supported")
    weights = [group.get("weights") or {} for group in groups]
    blocks = [settings["block_structure"] for settings in weights if settings.get("block_structure")]
    widths = {settings.get("num_bits") for settings in weights}
    known_bits = widths.pop() if widths in ({2}, {4}, {8}) else None
    has_8bit_activations = partial(_group_has_8bit_activations, groups)
    read_8bit = _8bit_reader(blocks, has_8bit_activations)

    def reader(headers: Mapping[str, TensorHeader], name: str) -> tuple[str, QuantizedHeader] | None:
        if not name.endswith(".weight_packed"):
            return read_8bit(headers, name)
        module = ModuleTensors(headers, name.removesuffix("weight_packed"))
        if headers[name].dtype == "I32":
            return f"{module.prefix}weight", layouts.pack_quantized(
                module, has_8bit_activations(name, "int"), known_bits
            )
        global_scale = "weight_global_scale" if module.has("weight_global_scale") else ""
        return f"{module.prefix}weight", layouts.fp4(module, "weight_packed", "weight_scale", over=global_scale)

    return reader


def _mxfp4(scheme: HFConfig) -> QuantizedTensorReader:
    def reader(headers: Mapping[str, TensorHeader], name: str) -> tuple[str, QuantizedHeader] | None:
        stem = name.removesuffix("_blocks")
        if stem == name:
            return None
        return stem, layouts.fp4(ModuleTensors(headers, stem), "_blocks", "_scales", transposed=True)

    return reader


def _modelopt(scheme: HFConfig) -> QuantizedTensorReader:
    """Under MIXED_PRECISION each layer names its algorithm. Once all are known ones, its tensors' types show which."""
    settings = scheme | scheme.get("quantization", {})
    algorithms = {_one_of(settings, "quant_algo", *_MODELOPT_ALGORITHMS, "mixed_precision")}
    if "mixed_precision" in algorithms:
        layers = ({"quant_method": "modelopt"} | layer for layer in (settings.get("quantized_layers") or {}).values())
        algorithms = {_one_of(layer, "quant_algo", *_MODELOPT_ALGORITHMS) for layer in layers}
    is_w8a8 = not algorithms.isdisjoint(_MODELOPT_W8A8)

    def reader(headers: Mapping[str, TensorHeader], name: str) -> tuple[str, QuantizedHeader] | None:
        dtype = headers[name].dtype
        if dtype not in ("U8", "I8", FP8) or name.endswith(("_scale", "_zero_point")):
            return None
        module = ModuleTensors(headers, name)
        scales = "_weight_scale" if module.has("_weight_scale") else "_scale"  # the first is for a stack of experts
        if dtype != "U8":
            return name, layouts.int8_or_fp8(module, [], is_w8a8 and dtype == FP8, scales)
        # Only if the codes are packed along an earlier dimension is their last as long as the scales'.
        if module.has(scales) and headers[name + scales].shape[-1:] == headers[name].shape[-1:]:
            return name, layouts.fp4_inputs_first(module, scales, times=f"{scales}_2")
        return name, layouts.fp4(module, "", scales, times=f"{scales}_2")

    return reader


def _fbgemm_fp8(scheme: HFConfig) -> QuantizedTensorReader:
    """These run with unquantized activations, so `activation_scale_ub`, a limit on their scales, has no part."""

    def reader(headers: Mapping[str, TensorHeader], name: str) -> tuple[str, QuantizedHeader] | None:
        if headers[name].dtype != FP8:
            return None
        module = ModuleTensors(headers, name)
        is_stack = len(headers[name].shape) == 3
        return name, layouts.fp8_inputs_first(module) if is_stack else layouts.int8_or_fp8(module, [], False)

    return reader


SCHEMES: dict[str, Callable[[HFConfig], QuantizedTensorReader]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp8": _compressed_tensors,  # MiniMax M3's, whose experts may be in that library's NVFP4
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "fbgemm_fp8": _fbgemm_fp8,
}


def read_quantization_config(folder: Path, config: HFConfig) -> HFConfig:
    """Returns a checkpoint's quantization config, or {} if it is not quantized."""
    if isinstance(config.get("quantization"), dict) and "group_size" in config["quantization"]:
        raise StartupError("MLX's quantized checkpoints are not supported; serve the one that this was made from")
    scheme = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    scheme = scheme or config.get("compression_config") or {}  # compressed-tensors' older key
    if not isinstance(scheme, dict):
        raise StartupError("config.json's quantization_config must be an object")
    if "quant_method" not in scheme:
        modelopt_config = read_json(folder / MODELOPT_CONFIG_FILE, required=False)
        if modelopt_config:
            return modelopt_config | {"quant_method": "modelopt"}
    method = scheme.get("quant_method", "modelopt" if "quant_algo" in scheme else None)
    if str(method).startswith("modelopt"):  # some add the format, as in modelopt_fp4
        return scheme | {"quant_method": "modelopt"}
    if scheme and str(method) not in SCHEMES:
        raise StartupError(f"checkpoints quantized with {method!r} are not supported; these are: {', '.join(SCHEMES)}")
    return scheme


def merge_quantized_headers(scheme: HFConfig, stored: Mapping[str, TensorHeader]) -> dict[str, TensorHeader]:
    """Returns the headers as the unquantized model would have them, with one for each quantized matrix."""
    headers = dict(stored)
    try:
        reader = SCHEMES[scheme["quant_method"]](scheme) if scheme else None
        found = dict(filter(None, (reader(stored, name) for name in stored))) if reader else {}
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise StartupError(f"the checkpoint does not fit its quantization_config: {error}") from None
    for name, matrix in found.items():
        for part in matrix.stored_names:
            headers.pop(part, None)
        headers[name] = matrix
    for name, header in list(headers.items()):
        if scheme and _STATIC_SCALE.fullmatch(name):
            del headers[name]
        elif is_index_table(name, header.dtype):
            headers[name] = replace(header, optional=True)
        elif not isinstance(header, QuantizedHeader):
            check_float_dtype(name, header.dtype, f"{header.file}, which no quantization_config explains,")
    return headers


def optional_zero_biases(headers: Mapping[str, TensorHeader], quantized: Iterable[str]) -> dict[str, TensorHeader]:
    """Returns the headers of the `quantized` matrices' all-zero biases, marked as optional.

    AutoGPTQ gave every layer a bias, of zeros where the model has none. They outlast updates of their matrices.
    """
    names = (name.removesuffix("weight") + "bias" for name in quantized)
    files = MappedFiles()
    biases = {name: headers[name] for name in names if name in headers}
    return {name: replace(bias, optional=True) for name, bias in biases.items() if not files.raw_bits(bias).any()}
