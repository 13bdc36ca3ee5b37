"""Runs start-up's checks on a model: all of them on a whole checkpoint, and those that config.json decides on less."""

from dataclasses import dataclass
from pathlib import Path

from shoal.api.parsers.by_model_type import parsers_for_folder
from shoal.api.parsers.formats import ParserNames
from shoal.cluster.preflight import check_checkpoint, check_placement
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings
from shoal.engine.memory_estimate import MemoryEstimate
from shoal.models.config import check_settings, read_architecture
from shoal.models.loading.hub import weight_files
from shoal.models.loading.pytorch_files import is_pytorch_file
from shoal.models.loading.remote.partial_file import PartialFile
from shoal.models.quantization.schemes import merge_quantized_headers
from shoal.models.spec import DecoderSpec, HFConfig
from shoal.models.speculation.config import MTP
from shoal.ops.check.weight_size import estimate_bytes_per_param


@dataclass(frozen=True)
class InspectedModel:
    """What the checks found out about a model that passed them."""

    spec: DecoderSpec
    max_model_len: int
    memory: MemoryEstimate
    quant_method: str | None  # of the checkpoint
    parsers: ParserNames
    is_whole: bool  # its tensors' headers were read; if not, sizes and parsers follow from config.json
    unchecked_flags: tuple[str, ...] = ()  # those that only a whole checkpoint could decide on


def inspect_model(settings: ModelSettings, folder: Path) -> InspectedModel:
    """Returns how the model in `folder` would be served. Raises StartupError if it would not be."""
    hf_config, spec, scheme = read_architecture(folder)
    spec = spec or _transformers_spec(folder, hf_config)
    paths = weight_files(folder)
    has_safetensors = any(folder.glob("*.safetensors")) or any(map(PartialFile.find, paths))
    if has_safetensors and not any(map(is_pytorch_file, paths)):  # torch's files have no header to read apart
        return _inspect_checkpoint(settings)
    return _inspect_config(settings, folder, hf_config, spec, scheme)


def _inspect_checkpoint(settings: ModelSettings) -> InspectedModel:
    model_config = check_checkpoint(settings)
    return InspectedModel(
        spec=model_config.spec,
        max_model_len=model_config.max_model_len,
        memory=MemoryEstimate.for_model(settings, model_config, frees_windows=True),
        quant_method=model_config.quantization_config.get("quant_method"),
        parsers=parsers_for_folder(settings, model_config.folder, bool(model_config.spec.vision)),
        is_whole=True,
    )


def _inspect_config(
    settings: ModelSettings, folder: Path, hf_config: HFConfig, spec: DecoderSpec, scheme: HFConfig
) -> InspectedModel:
    model_type = hf_config["model_type"]
    merge_quantized_headers(scheme, {})  # raises for a variant of the format that is not supported
    long_context, max_model_len = check_settings(settings, spec, model_type, folder)
    check_placement(settings, spec)
    if settings.speculative == MTP and not (spec.num_mtp_layers or any("mtp" in name for name in spec.unused_prefixes)):
        raise StartupError("--speculative mtp: Shoal knows of no multi-token head in this model's checkpoints")
    needs_tensors = {
        "--speculative": settings.speculative not in (None, "ngram"),
        "--calibration": bool(settings.calibration),
        "--convert": settings.convert not in ("auto", "none"),
    }
    bytes_per_param = estimate_bytes_per_param(settings, spec, hf_config, scheme)
    return InspectedModel(
        spec=spec,
        max_model_len=max_model_len,
        memory=MemoryEstimate(settings, long_context, bytes_per_param, frees_windows=True),
        quant_method=scheme.get("quant_method"),
        parsers=parsers_for_folder(settings, folder, "vision_config" in hf_config),
        is_whole=False,
        unchecked_flags=tuple(flag for flag, is_given in needs_tensors.items() if is_given),
    )


def _transformers_spec(folder: Path, hf_config: HFConfig) -> DecoderSpec:
    """Returns the spec of a model that is not native. Raises StartupError if transformers cannot build it."""
    from shoal.models.transformers.empty_spec import spec_from_config  # here, since it imports torch

    return spec_from_config(folder, hf_config)
