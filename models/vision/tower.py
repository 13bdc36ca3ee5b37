"""A model's vision tower. An engine's leader rank holds it, and runs it on one tile or image at a time."""

import pkgutil
import threading
from collections.abc import Iterable
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from shoal.kernels.backend import Backend
from shoal.models.families.vision import VISION_FAMILIES
from shoal.models.families.vision.family import TowerParts
from shoal.models.layers.loadable import LoadableModule
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.loading.hub import read_json
from shoal.models.spec import VisionSpec
from shoal.models.transformers.pretrained import silence_transformers
from shoal.models.transformers.threads import single_torch_thread
from shoal.models.vision import backend_layers
from shoal.models.vision.decoding import decode_image


def _read_config(folder: Path) -> Any:
    """Returns transformers' config of the whole model."""
    config = read_json(folder / "config.json")
    model_type = config["model_type"]
    return transformers.CONFIG_MAPPING[model_type].from_dict(VISION_FAMILIES[model_type].normalize_config(config))


def tower_hash_inputs(folder: Path) -> object:
    """Returns what decides the bits of the tower's results, besides its weights and the backend."""
    config = _read_config(folder).vision_config.to_dict()
    versions = (module.__version__ for module in (transformers, torch, PIL))
    return sorted(map(repr, config.items())), *versions, torch.backends.cpu.get_cpu_capability()


def _stored_tensors(named_modules: Iterable[tuple[str, nn.Module]]) -> dict[str, Tensor]:
    """Returns the modules' parameters and persistent buffers, by their names in the checkpoint."""
    return {
        full_name: tensor
        for name, module in named_modules
        for full_name, tensor in module.state_dict(prefix=f"{name}.", keep_vars=True).items()
    }


class VisionTower(LoadableModule):
    """transformers' vision modules, on the backend's kernels if it can be cloned for another thread.

    A thread other than the engine's may call `encode`. Its result is of no use if the weights changed meanwhile.
    """

    def __init__(self, backend: Backend, spec: VisionSpec, folder: Path) -> None:
        super().__init__()
        self._geometry = spec.geometry
        self._fused_rows = {rows.name: rows for rows in spec.fused_rows}
        self._device = backend.device
        tower_backend = backend.twin()
        self._backend = backend
        self._encode_lock = threading.Lock()
        self._cancelled = threading.Event()
        self._dtype = torch.float32 if tower_backend else backend.dtype
        with silence_transformers(), no_init_weights():
            config = _read_config(folder)
            config.vision_config._attn_implementation = (
                backend_layers.TOWER_ATTENTION_IMPLEMENTATION if tower_backend else "sdpa"
            )
            self._family = VISION_FAMILIES[config.model_type]
            classes = (pkgutil.resolve_name(f"transformers.models.{path}") for _, path in spec.modules)
            parts = [
                cls(*module.arguments(config)).eval() for cls, module in zip(classes, self._family.modules, strict=True)
            ]
        self._parts = TowerParts(parts, config, partial(torch.tensor, dtype=torch.int64, device=self._device))
        named = list(zip((name for name, _ in spec.modules), parts, strict=True))
        self._shapes = {name: weight.shape for name, weight in _stored_tensors(named).items()}
        if tower_backend:
            for part in parts:
                backend_layers.replace_linear_layers(part, tower_backend)
        self._backend_layers = {
            full_name: module
            for name, part in named
            for full_name, module in part.named_modules(prefix=name)
            if isinstance(module, backend_layers.TowerLinear)
        }
        for part in parts:
            for module in part.requires_grad_(False).to(self._device).modules():
                module.register_forward_pre_hook(self._raise_if_cancelled)
        self._torch_weights = _stored_tensors(named)
        for weight in self._torch_weights.values():
            weight.data = weight.data.to(self._dtype)

    def tensor_names(self) -> Iterable[str]:
        return {self._fused_rows[name].fused_name if name in self._fused_rows else name for name in self._shapes}

    def load(self, checkpoint: Checkpoint) -> None:
        def read(name: str) -> Tensor:
            slices = list(map(WeightSlice.full, self._shapes[name]))
            rows = self._fused_rows.get(name)
            if not rows:
                return checkpoint.read(name, *slices).reshape(self._shapes[name])
            num_rows = sum(len(part.span) for part in self._fused_rows.values() if part.fused_name == rows.fused_name)
            return checkpoint.read(rows.fused_name, WeightSlice(num_rows, rows.span, rows.permutation), *slices[1:])

        for name, weight in self._torch_weights.items():
            weight.data.copy_(read(name))
        for name, layer in self._backend_layers.items():
            bias = read(f"{name}.bias") if f"{name}.bias" in self._shapes else None
            layer.fill(self._backend, read(f"{name}.weight"), bias)

    def encode(self, data: bytes, low_detail: bool, cancelled: threading.Event) -> NDArray[np.float32]:
        """Returns an image's features, [tokens, 1 + deepstack layers, hidden_size].

        The first of each token's is for the embedding, and the others are added after the leading layers. Raises
        CancelledError soon after `cancelled` is set.
        """
        with self._encode_lock, torch.no_grad(), single_torch_thread():
            self._cancelled = cancelled
            pieces = (
                torch.from_numpy(piece).to(self._device, self._dtype)
                for piece in self._geometry.preprocess(decode_image(data), low_detail)
            )
            features = (torch.stack([*self._family.encode(self._parts, piece)], 1) for piece in pieces)
            return np.concatenate([piece.float().cpu().numpy() for piece in features])

    def _raise_if_cancelled(self, *_: object) -> None:
        if self._cancelled.is_set():
            raise CancelledError
