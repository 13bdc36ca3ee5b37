"""Runs start-up's checks on a model: all of them on a whole checkpoint, and those that config.json decides on less."""

from dataclasses import dataclass
from pathlib import Path

from shoal.api.frontend import Frontend
from shoal.api.parsers.by_model_type import parsers_for_folder
from shoal.api.parsers.formats import ParserNames
from shoal.cluster.preflight import check_placement
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings
from shoal.engine.memory_estimate import MemoryEstimate
from shoal.models.config import check_settings, read_architecture, read_model_config
from shoal.models.loading.hub import weight_files
from shoal.models.loading.remote.partial_file import PartialFile
from shoal.models.quantization.schemes import merge_quantized_headers
from shoal.models.spec import DecoderSpec, HFConfig
from shoal.models.speculation.config import MTP
from shoal.models.tokenizer import has_tokenizer
from shoal.ops.check.weight_size import estimate_bytes_per_param


@dataclass(frozen=True)
class InspectedModel:
    """What the checks found out about a model that passed them."""

    spec: DecoderSpec
    max_model_len: int
    memory: MemoryEstimate
    quant_method: str | None  # of the checkpoint
    parsers: ParserNames
    is_whole: bool  # the folder has weights and a tokenizer; if not, sizes and parsers follow from config.json

    @property
    def is_native(self) -> bool:
        """Returns whether Shoal's own decoder runs the model, and not transformers."""
        return self.spec.is_native


def inspect_model(settings: ModelSettings, folder: Path) -> InspectedModel:
    """Returns how the model in `folder` would be served. Raises StartupError if it would not be."""
    hf_config, spec, scheme = read_architecture(folder)
    spec = spec or _transformers_spec(folder, hf_config)
    has_weights = any(path.exists() or PartialFile.find(path) for path in weight_files(folder))
    if has_weights and has_tokenizer(folder):
        model = _inspect_checkpoint(settings)
    else:
        model = _inspect_config(settings, folder, hf_config, spec, scheme)
    check_placement(settings, model.spec)
    return model


def _inspect_checkpoint(settings: ModelSettings) -> InspectedModel:
    model_config = read_model_config(settings)
    Frontend(settings, model_config)  # raises as a gateway's would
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
    if settings.speculative == MTP and not (spec.num_mtp_layers or any("mtp" in name for name in spec.unused_prefixes)):
        raise StartupError("--speculative mtp: config.json describes no multi-token head")
    bytes_per_param = estimate_bytes_per_param(settings, spec, hf_config, scheme)
    return InspectedModel(
        spec=spec,
        max_model_len=max_model_len,
        memory=MemoryEstimate(settings, long_context, bytes_per_param, frees_windows=True),
        quant_method=scheme.get("quant_method"),
        parsers=parsers_for_folder(settings, folder, "vision_config" in hf_config),
        is_whole=False,
    )


def _transformers_spec(folder: Path, hf_config: HFConfig) -> DecoderSpec:
    """Returns the spec of a model that is not native. Raises StartupError if transformers cannot build it."""
    from shoal.models.transformers.empty_spec import spec_from_config  # here, since it imports torch

    return spec_from_config(folder, hf_config)
