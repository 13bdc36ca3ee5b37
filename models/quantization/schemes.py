"""How each `quantization_config` maps to layouts."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal.configs.errors import StartupError
from shoal.models.loading.headers import MappedFiles, TensorHeader, check_float_dtype
from shoal.models.loading.hub import MODELOPT_CONFIG_FILE, read_json
from shoal.models.quantization import layouts
from shoal.models.quantization.layouts import FP8, ModuleTensors
from shoal.models.quantization.tensors import QuantizedHeader
from shoal.models.spec import HFConfig

# Gives the name and the whole of the matrix, for the one tensor of each that has its codes.
QuantizedTensorReader = Callable[[Mapping[str, TensorHeader], str], tuple[str, QuantizedHeader] | None]

# For activations and the KV cache. Shoal works out its own for each token.
_STATIC_SCALE = re.compile(r".*\.(input|input_global|output|activation|q|k|v|kv|prob)_(scale|zero_point)")
_COMPRESSED = ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")
_OF_THE_LAYOUT = {"bits", "group_size"}


def _one_of(scheme: HFConfig, key: str, *known: Any) -> Any:
    """The first is its default."""
    value = known[0] if scheme.get(key) is None else scheme[key]
    if (value := value.lower() if isinstance(value, str) else value) not in known:
        raise StartupError(
            f"{scheme['quant_method']} checkpoints with {key} {value!r} are not supported; "
            f"it may be {', '.join(map(str, known))}"
        )
    return value


def _by_qweight(read: Callable[[ModuleTensors], QuantizedHeader]) -> QuantizedTensorReader:
    def reader(headers: Mapping[str, TensorHeader], name: str) -> tuple[str, QuantizedHeader] | None:
        prefix = name.removesuffix("qweight")
        return (f"{prefix}weight", read(ModuleTensors(headers, prefix))) if prefix != name else None

    return reader


def _gptq(scheme: HFConfig) -> QuantizedTensorReader:
    # A pattern that begins with "-:" only leaves modules unquantized, which their tensors show.
    for pattern, own in (scheme.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and any(own[key] != scheme.get(key) for key in own.keys() & _OF_THE_LAYOUT):
            raise StartupError(
                f"gptq checkpoints with other bits or groups for some modules ({pattern}) are not supported"
            )
    version = _one_of(scheme, "checkpoint_format" if "checkpoint_format" in scheme else "format", "gptq", "gptq_v2")
    bits, group = _one_of(scheme, "bits", 4, 8, 2), int(scheme.get("group_size", 128))
    return _by_qweight(lambda module: layouts.gptq(module, bits, group, shifted=version == "gptq"))


def _awq(scheme: HFConfig) -> QuantizedTensorReader:
    _one_of(scheme, "bits", 4), _one_of(scheme, "zero_point", True)
    _one_of(scheme, "version" if "version" in scheme else "format", "gemm")
    group = int(scheme.get("group_size", 128))
    return _by_qweight(lambda module: layouts.awq(module, group))


def _fp8(scheme: HFConfig) -> QuantizedTensorReader:
    blocks = [scheme["weight_block_size"]] if scheme.get("weight_block_size") else []
    return _in_bytes(blocks)


def _in_bytes(blocks: list[Any]) -> QuantizedTensorReader:
    def reader(headers: Mapping[str, TensorHeader], name: str) -> tuple[str, QuantizedHeader] | None:
        coded = headers[name].dtype in ("I8", FP8) and not name.endswith(("_scale", "_zero_point"))
        return (name, layouts.int8_or_fp8(ModuleTensors(headers, name), blocks)) if coded else None

    return reader


def _compressed_tensors(scheme: HFConfig) -> QuantizedTensorReader:
    groups = list((scheme.get("config_groups") or {}).values())
    for part in (scheme, *groups):
        _one_of(scheme | part, "format", "dense", "mixed-precision", *(f"{name}-quantized" for name in _COMPRESSED))
    if (scheme.get("sparsity_config") or {}).get("format", "dense") != "dense" or scheme.get("transform_config"):
        raise StartupError("compressed-tensors checkpoints with a sparse format or with transforms are not supported")
    weights = [group.get("weights") or {} for group in groups]
    in_bytes = _in_bytes([own["block_structure"] for own in weights if own.get("block_structure")])

    def reader(headers: Mapping[str, TensorHeader], name: str) -> tuple[str, QuantizedHeader] | None:
        if not name.endswith(".weight_packed"):
            return in_bytes(headers, name)
        module = ModuleTensors(headers, name.removesuffix("weight_packed"))
        if headers[name].dtype == "I32":
            return f"{module.prefix}weight", layouts.pack_quantized(module)
        overall = "weight_global_scale" * module.has("weight_global_scale")
        return f"{module.prefix}weight", layouts.fp4(module, "weight_packed", "weight_scale", over=overall)

    return reader


def _mxfp4(scheme: HFConfig) -> QuantizedTensorReader:
    def reader(headers: Mapping[str, TensorHeader], name: str) -> tuple[str, QuantizedHeader] | None:
        stem = name.removesuffix("_blocks")
        return (
            (stem, layouts.fp4(ModuleTensors(headers, stem), "_blocks", "_scales", flipped=True))
            if stem != name
            else None
        )

    return reader


def _modelopt(scheme: HFConfig) -> QuantizedTensorReader:
    _one_of(scheme | scheme.get("quantization", {}), "quant_algo", "nvfp4", "w4a16_nvfp4", "fp8")
    in_bytes = _in_bytes([])

    def reader(headers: Mapping[str, TensorHeader], name: str) -> tuple[str, QuantizedHeader] | None:
        if headers[name].dtype == "U8":
            return name, layouts.fp4(ModuleTensors(headers, name), "", "_scale", times="_scale_2")
        return in_bytes(headers, name)

    return reader


SCHEMES: dict[str, Callable[[HFConfig], QuantizedTensorReader]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}


def read_quantization_config(folder: Path, config: HFConfig) -> HFConfig:
    """Empty for a checkpoint that is not quantized."""
    scheme = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    scheme = scheme or config.get("compression_config") or {}  # compressed-tensors' older key
    if not isinstance(scheme, dict):
        raise StartupError("config.json's quantization_config must be an object")
    if "quant_method" not in scheme and (apart := read_json(folder / MODELOPT_CONFIG_FILE, required=False)):
        return apart | {"quant_method": "modelopt"}
    if scheme and str(method := scheme.get("quant_method")) not in SCHEMES:
        raise StartupError(f"checkpoints quantized with {method!r} are not supported; these are: {', '.join(SCHEMES)}")
    return scheme


def merge_quantized_headers(scheme: HFConfig, stored: Mapping[str, TensorHeader]) -> dict[str, TensorHeader]:
    """The tensors as the unquantized model has them."""
    headers = dict(stored)
    try:
        reader = SCHEMES[scheme["quant_method"]](scheme) if scheme else None
        found = dict(filter(None, (reader(stored, name) for name in stored))) if reader else {}
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"the checkpoint does not fit its quantization_config: {error}") from None
    for name, matrix in found.items():
        for part in matrix.stored_names:
            del headers[part]
        headers[name] = matrix
    for name, header in list(headers.items()):
        if scheme and _STATIC_SCALE.fullmatch(name):
            del headers[name]
        elif not isinstance(header, QuantizedHeader):
            check_float_dtype(name, header.dtype, f"{header.file}, which no quantization_config explains,")
    return headers


def optional_zero_biases(headers: Mapping[str, TensorHeader], quantized: Iterable[str]) -> dict[str, TensorHeader]:
    """AutoGPTQ gave every layer a bias, of zeros where the model has none. They outlast updates of their matrices."""
    names, files = (name.removesuffix("weight") + "bias" for name in quantized), MappedFiles()
    biases = {name: headers[name] for name in names if name in headers}
    return {name: replace(bias, optional=True) for name, bias in biases.items() if not files.raw_bits(bias).any()}
