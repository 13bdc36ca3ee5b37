"""A checkpoint as transformers loads it, under its own names and in its own shapes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice


def read_pretrained_config(folder: Path, kind: str) -> Any:
    """No code of the checkpoint's is run."""
    if kind not in transformers.CONFIG_MAPPING:
        raise StartupError(
            f"transformers {transformers.__version__} does not know it, and a checkpoint's code is not run"
        )
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def load_pretrained(config: Any, checkpoint: Checkpoint) -> Any:
    """Tensors that need no conversion stay where their files are mapped."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise StartupError("transformers has no causal language model of that type")
    architecture: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if architecture.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    tensors = {
        name: checkpoint.read(name, *map(WeightSlice.full, own.shape)).view(own.shape)
        for name, own in checkpoint.headers.items()
    }
    plainly = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    plainly["ignore_mismatched_sizes"] = True  # so that the report names them
    with silence_transformers():
        dtype = max(tensors.values(), key=Tensor.numel).dtype
        model, report = architecture.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype, **plainly)
    for name, found, wanted in report["mismatched_keys"]:
        raise StartupError(f"{name} has shape {list(found)}, but config.json implies {list(wanted)}")
    if missing := report["missing_keys"]:
        raise StartupError(f"the checkpoint has no tensor {min(missing)}, which its config.json calls for")
    if unused := report["unexpected_keys"]:
        raise StartupError(f"the checkpoint has {len(unused)} tensors that the model lacks, such as {min(unused)}")
    return model.eval().requires_grad_(False)


def list_tensors(model: Any) -> dict[str, Tensor]:
    """A tied one is there once."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


@contextlib.contextmanager
def silence_transformers() -> Iterator[None]:
    logging: Any = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error(), logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
