"""Loads a checkpoint with transformers, under transformers' own names and shapes."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice, check_unused_tensors
from shoal.models.transformers.sources import WeightSources


def read_pretrained_config(folder: Path, model_type: str) -> Any:
    """Returns transformers' config for a folder, without running any code from the checkpoint.

    It names no quantization, since Shoal reads the codes itself.
    """
    if model_type not in transformers.CONFIG_MAPPING:
        raise StartupError(
            f"transformers {transformers.__version__} does not know it, and a checkpoint's code is not run"
        )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


class LoadedWeights(Mapping[str, Tensor]):
    """A loaded model's weights by name. One that stays quantized in `checkpoint` is dequantized at each lookup."""

    def __init__(self, model: Any, checkpoint: Checkpoint, sources: WeightSources) -> None:
        self.checkpoint = checkpoint
        self._sources = sources
        self._tensors = {name: tensor.data for name, tensor in list_tensors(model).items()}

    def __getitem__(self, name: str) -> Tensor:
        stored = self._sources.whole_tensor_of(name)
        if stored and self.checkpoint.is_quantized(stored):
            return _read_whole(self.checkpoint, stored)
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def load_pretrained(config: Any, checkpoint: Checkpoint, sources: WeightSources, left_out: Set[str]) -> Any:
    """Returns the model, whose weights are to be read through `LoadedWeights`.

    Tensors that need no conversion stay where their files are mapped. The weights `left_out`, and quantized ones that
    need no conversion, are not read and take no memory. Raises StartupError if the checkpoint's tensors are not exactly
    the model's.
    """
    architecture, config = _find_causal_model(config)
    tensors = {}
    unread_shapes: dict[str, tuple[int, ...]] = {name: sources.shapes[name] for name in left_out}
    for name, header in checkpoint.headers.items():
        weight_name = sources.weight_of.get(name)
        if weight_name in left_out or (header.optional and not weight_name):
            continue
        if checkpoint.is_quantized(name) and not sources.is_converted(name):
            unread_shapes[name] = header.shape
        else:
            tensors[name] = _read_whole(checkpoint, name)
    dtype = max((tensors[name] for name in tensors if not checkpoint.is_quantized(name)), key=Tensor.numel).dtype
    tensors |= {name: torch.full((), torch.nan, dtype=dtype).expand(shape) for name, shape in unread_shapes.items()}
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    options["ignore_mismatched_sizes"] = True  # so that the report names them
    with silence_transformers():
        model, report = architecture.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype, **options)
    for name, found, wanted in report["mismatched_keys"]:
        raise StartupError(f"{name} has shape {list(found)}, but config.json implies {list(wanted)}")
    missing = report["missing_keys"]
    if missing:
        raise StartupError(f"the checkpoint has no tensor {min(missing)}, which its config.json calls for")
    check_unused_tensors(sorted(report["unexpected_keys"]), [*sources.weight_of, *sources.shapes])
    return model.eval().requires_grad_(False)


def _read_whole(checkpoint: Checkpoint, name: str) -> Tensor:
    shape = checkpoint.headers[name].shape
    return checkpoint.read(name, *map(WeightSlice.full, shape)).view(shape)


def build_empty_model(config: Any) -> Any:
    """Returns the model that a config describes, without allocating its weights."""
    architecture, config = _find_causal_model(copy.deepcopy(config))
    with torch.device("meta"):
        return architecture(config)


def _find_causal_model(config: Any) -> tuple[Any, Any]:
    """Returns transformers' class that generates text for a config, and the part of the config that it takes."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise StartupError("transformers has no causal language model of that type")
    architecture: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    takes_text_config = architecture.config_class is config.sub_configs.get("text_config")
    return architecture, config.get_text_config() if takes_text_config else config


@contextlib.contextmanager
def name_model_type_in_errors(model_type: str) -> Iterator[None]:
    """Turns anything that transformers' code raises into a StartupError of one line, and silences its warnings."""
    try:
        with silence_transformers():
            yield
    except Exception as error:
        cause = error if isinstance(error, StartupError) else f"{type(error).__name__}: {error}".partition("\n")[0]
        raise StartupError(f"model type {model_type!r} cannot be served: {cause}") from error


def list_tensors(model: Any) -> dict[str, Tensor]:
    """Returns the model's parameters and buffers by name. A tied one appears once."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


@contextlib.contextmanager
def silence_transformers() -> Iterator[None]:
    """Turns off transformers' warnings and progress bars."""
    logging: Any = transformers.logging
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
