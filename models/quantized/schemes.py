"""How each `quantization_config` maps to layouts."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal.configs.engine import StartupError
from shoal.models.headers import Header, Mapped, check_type
from shoal.models.hub import MODELOPT, read_json
from shoal.models.quantized import layouts
from shoal.models.quantized.layouts import FP8, Module
from shoal.models.quantized.packed import Packed
from shoal.models.spec import Config

# Gives the name and the whole of the matrix, for the one tensor of each that has its codes.
Reader = Callable[[Mapping[str, Header], str], tuple[str, Packed] | None]

# For activations and the KV cache. Shoal works out its own for each token.
_STATIC_SCALE = re.compile(r".*\.(input|input_global|output|activation|q|k|v|kv|prob)_(scale|zero_point)")
_COMPRESSED = ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")


def _one_of(scheme: Config, key: str, *known: Any) -> Any:
    """The first is its default."""
    value = known[0] if scheme.get(key) is None else scheme[key]
    if (value := value.lower() if isinstance(value, str) else value) not in known:
        raise StartupError(
            f"{scheme['quant_method']} checkpoints with {key} {value!r} are not supported; "
            f"it may be {', '.join(map(str, known))}"
        )
    return value


def _by_qweight(read: Callable[[Module], Packed]) -> Reader:
    def reader(headers: Mapping[str, Header], name: str) -> tuple[str, Packed] | None:
        prefix = name.removesuffix("qweight")
        return (f"{prefix}weight", read(Module(headers, prefix))) if prefix != name else None

    return reader


def _gptq(scheme: Config) -> Reader:
    if scheme.get("dynamic"):
        raise StartupError("gptq checkpoints with other settings for some modules, under `dynamic`, are not supported")
    version = _one_of(scheme, "checkpoint_format" if "checkpoint_format" in scheme else "format", "gptq", "gptq_v2")
    bits, group = _one_of(scheme, "bits", 4, 8, 2), int(scheme.get("group_size", 128))
    return _by_qweight(lambda module: layouts.gptq(module, bits, group, shifted=version == "gptq"))


def _awq(scheme: Config) -> Reader:
    _one_of(scheme, "bits", 4), _one_of(scheme, "zero_point", True)
    _one_of(scheme, "version" if "version" in scheme else "format", "gemm")
    group = int(scheme.get("group_size", 128))
    return _by_qweight(lambda module: layouts.awq(module, group))


def _fp8(scheme: Config) -> Reader:
    blocks = [scheme["weight_block_size"]] if scheme.get("weight_block_size") else []
    return _in_bytes(blocks)


def _in_bytes(blocks: list[Any]) -> Reader:
    def reader(headers: Mapping[str, Header], name: str) -> tuple[str, Packed] | None:
        coded = headers[name].dtype in ("I8", FP8) and not name.endswith(("_scale", "_zero_point"))
        return (name, layouts.single_bytes(Module(headers, name), blocks)) if coded else None

    return reader


def _compressed_tensors(scheme: Config) -> Reader:
    groups = list((scheme.get("config_groups") or {}).values())
    for part in (scheme, *groups):
        _one_of(scheme | part, "format", "dense", "mixed-precision", *(f"{name}-quantized" for name in _COMPRESSED))
    if (scheme.get("sparsity_config") or {}).get("format", "dense") != "dense" or scheme.get("transform_config"):
        raise StartupError("compressed-tensors checkpoints with a sparse format or with transforms are not supported")
    weights = [group.get("weights") or {} for group in groups]
    in_bytes = _in_bytes([own["block_structure"] for own in weights if own.get("block_structure")])

    def reader(headers: Mapping[str, Header], name: str) -> tuple[str, Packed] | None:
        if not name.endswith(".weight_packed"):
            return in_bytes(headers, name)
        module = Module(headers, name.removesuffix("weight_packed"))
        if headers[name].dtype == "I32":
            return f"{module.prefix}weight", layouts.signed_words(module)
        overall = "weight_global_scale" * module.has("weight_global_scale")
        return f"{module.prefix}weight", layouts.nibbles(module, "weight_packed", "weight_scale", over=overall)

    return reader


def _mxfp4(scheme: Config) -> Reader:
    def reader(headers: Mapping[str, Header], name: str) -> tuple[str, Packed] | None:
        stem = name.removesuffix("_blocks")
        return (
            (stem, layouts.nibbles(Module(headers, stem), "_blocks", "_scales", flipped=True)) if stem != name else None
        )

    return reader


def _modelopt(scheme: Config) -> Reader:
    _one_of(scheme | scheme.get("quantization", {}), "quant_algo", "nvfp4", "w4a16_nvfp4", "fp8")
    in_bytes = _in_bytes([])

    def reader(headers: Mapping[str, Header], name: str) -> tuple[str, Packed] | None:
        if headers[name].dtype == "U8":
            return name, layouts.nibbles(Module(headers, name), "", "_scale", times="_scale_2")
        return in_bytes(headers, name)

    return reader


SCHEMES: dict[str, Callable[[Config], Reader]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}


def read_scheme(folder: Path, config: Config) -> Config:
    """Empty for a checkpoint that is not quantized."""
    scheme = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
    if not isinstance(scheme, dict):
        raise StartupError("config.json's quantization_config must be an object")
    if "quant_method" not in scheme and (apart := read_json(folder / MODELOPT, required=False)):
        return apart | {"quant_method": "modelopt"}
    if scheme and str(method := scheme.get("quant_method")) not in SCHEMES:
        raise StartupError(f"checkpoints quantized with {method!r} are not supported; these are: {', '.join(SCHEMES)}")
    return scheme


def as_matrices(scheme: Config, stored: Mapping[str, Header]) -> dict[str, Header]:
    """The tensors as the unquantized model has them."""
    headers = dict(stored)
    try:
        reader = SCHEMES[scheme["quant_method"]](scheme) if scheme else None
        found = dict(filter(None, (reader(stored, name) for name in stored))) if reader else {}
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"the checkpoint does not fit its quantization_config: {error}") from None
    for name, matrix in found.items():
        for part in matrix.parts:
            del headers[part]
        headers[name] = matrix
        # AutoGPTQ gave every layer a bias, of zeros where the model has none.
        if (bias := stored.get(own := name.removesuffix("weight") + "bias")) and not Mapped().bits(bias).any():
            headers[own] = replace(bias, optional=True)
    for name, header in list(headers.items()):
        if scheme and _STATIC_SCALE.fullmatch(name):
            del headers[name]
        elif not isinstance(header, Packed):
            check_type(name, header.dtype, str(header.file))
    return headers
