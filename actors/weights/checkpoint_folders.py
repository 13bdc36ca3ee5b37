"""Checks and copies the checkpoint folders that clients name as the source of a weight update."""

import dataclasses
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from shoal.actors.storage.files import create_file
from shoal.api.errors import quote_for_error
from shoal.configs.errors import RefusedError
from shoal.models.config import ModelConfig
from shoal.models.families import read_spec
from shoal.models.families.moe import with_stored_expert_layout
from shoal.models.loading.headers import FLOAT_TYPES, is_index_table, read_headers
from shoal.models.loading.hub import PYTORCH_INDEX_FILE, SAFETENSORS_INDEX_FILE, read_json, weight_files
from shoal.models.loading.names import LM_HEAD_WEIGHT, list_weight_targets
from shoal.models.loading.normalization import with_model_names
from shoal.models.loading.pytorch_files import is_pytorch_file
from shoal.models.spec import DecoderSpec, HFConfig

# The keys of config.json that depend on how a model was trained or saved, and do not change what it computes here.
_INCIDENTAL_KEYS = re.compile(r"transformers_version|(torch_)?dtype|use_cache|_name_or_path|.*_token_id|.*drop(out)?")
_COPY_CHUNK_BYTES = 2 << 20


def check_path_allowed(path: Path, allowed: Iterable[str]) -> Path:
    """Returns `path`, or raises RefusedError unless it lies under an `allowed` folder once links are resolved."""
    real_path = Path(os.path.realpath(path))
    if not any(real_path.is_relative_to(os.path.realpath(root)) for root in allowed):
        raise RefusedError(
            f"{quote_for_error(str(path))} is not under a folder that the server was given with --allow-path"
        )
    return path


def list_checkpoint_files(model_config: ModelConfig, folder: str, allowed: Iterable[str]) -> list[Path]:
    """Returns the weight files in a folder, which must hold a whole, unquantized checkpoint of the served model.

    Raises RefusedError if it does not. No file is read before its path is known to be allowed.
    """
    path = check_path_allowed(Path(folder), allowed)
    if not os.path.isdir(path):
        raise RefusedError(f"Ray's head, where the fleet's store is, has no folder {quote_for_error(folder)}")
    for index_name in (SAFETENSORS_INDEX_FILE, PYTORCH_INDEX_FILE):
        check_path_allowed(path / index_name, allowed)
    files = [check_path_allowed(file, allowed) for file in weight_files(path)]
    if check_path_allowed(path / "config.json", allowed).exists():
        check_same_model(model_config, path)
    for file in files:
        if file.exists() and not file.is_file():
            raise RefusedError(f"{file} is no regular file")
        if is_pytorch_file(file):
            raise RefusedError(f"{file} is a pickle, and an update is read from safetensors only")
    _check_tensors(model_config, path)
    return files


def _check_tensors(model_config: ModelConfig, folder: Path) -> None:
    """Raises RefusedError if a checkpoint is quantized, or lacks any tensor that the model needs."""
    targets = list_weight_targets(model_config)
    headers = with_model_names(read_headers(folder), model_config.spec)
    for name, header in headers.items():
        if header.dtype not in FLOAT_TYPES and not is_index_table(name, header.dtype):
            raise RefusedError(
                f"{name} in {folder} has type {header.dtype}; an update must be unquantized, "
                "and a quantized fleet quantizes it itself"
            )
    present = {part for name in headers.keys() & targets.keys() for part in targets[name].parts}
    optional = {LM_HEAD_WEIGHT} if model_config.tie_word_embeddings else set()
    if missing := model_config.required_tensors - present - optional:
        raise RefusedError(f"{folder} lacks {len(missing)} of the model's tensors, such as {min(missing)}")


def check_same_model(model_config: ModelConfig, folder: Path) -> None:
    """Raises RefusedError if a folder's config.json describes another model, since an update changes only weights."""
    config_path = folder / "config.json"
    if difference := _find_difference(model_config, read_json(config_path)):
        raise RefusedError(f"{config_path} describes another model than the fleet's: its {difference} differs")


def _find_difference(model_config: ModelConfig, new_config: HFConfig) -> str | None:
    """Returns what a user would call the first setting in which a config differs from the served model's, or None."""
    served = model_config.spec
    if not served.is_native:  # the transformers backend has no full spec, so the files are compared
        keys = _differing_keys(read_json(model_config.folder / "config.json"), new_config)
        return next((key for key in keys if not _INCIDENTAL_KEYS.fullmatch(key)), None)

    new = read_spec(new_config)
    if not new:
        return "model_type"
    new = with_stored_expert_layout(dataclasses.replace(new, prefix=served.prefix), model_config.headers)
    if difference := _find_architecture_difference(served, new):
        return difference
    for served_rope, new_rope in zip(served.ropes, new.ropes, strict=False):
        for key in _differing_keys(served_rope, new_rope):
            if key != "original_max_position_embeddings":
                return key
    return None


def _find_architecture_difference(served: DecoderSpec, new: DecoderSpec) -> str | None:
    """Returns the first difference between two specs that an update may not have, other than in RoPE, or None."""
    new = dataclasses.replace(
        new,
        # These are free to differ.
        dtype=served.dtype,
        has_tied_embeddings=served.has_tied_embeddings,
        max_positions=served.max_positions,
        num_mtp_layers=served.num_mtp_layers,
        prefix=served.prefix,
        # These follow from other files than config.json.
        pooler=served.pooler,
        vision=served.vision,
        names=served.names,
        # The caller compares these key by key.
        rope=served.rope,
        sliding_window_rope=served.sliding_window_rope,
    )
    if new == served:
        return None
    is_same = {
        "vocab_size": new.vocab_size == served.vocab_size,
        "hidden_size": new.hidden_size == served.hidden_size,
        "intermediate_size": new.intermediate_size == served.intermediate_size,
        "num_attention_heads": new.num_query_heads == served.num_query_heads,
        "num_key_value_heads": new.num_kv_heads == served.num_kv_heads,
        "head_dim": new.head_size == served.head_size,
        "rms_norm_eps or layer_norm_eps": new.norm_eps == served.norm_eps,
        "num_hidden_layers": len(new.layers) == len(served.layers),
        "choice of layer types": new.layers == served.layers,
        "MoE configuration": new.moe == served.moe,
        "scaling of activations or logits": new.scales == served.scales,
        "latent attention configuration": new.mla == served.mla,
        "recurrent layer configuration": new.recurrent == served.recurrent,
    }
    return next((setting for setting, same in is_same.items() if not same), "architecture")


def _differing_keys(first: HFConfig, second: HFConfig) -> list[str]:
    """Returns the keys that both configs have, with different values, in sorted order."""
    return sorted(key for key in first.keys() & second.keys() if first[key] != second[key])


def copy_file(source: Path, target: Path) -> None:
    """Copies a file into the store. Raises RefusedError if the source changes meanwhile."""
    before = source.stat()
    with source.open("rb") as original, create_file(target, before.st_size) as copy:
        shutil.copyfileobj(original, copy, _COPY_CHUNK_BYTES)
    after = source.stat()
    if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise RefusedError(f"{source} changed while it was being read")
