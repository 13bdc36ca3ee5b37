"""A model's vision tower. An engine's leader rank holds it, and runs it on one tile or image at a time."""

import pkgutil
import threading
from collections.abc import Iterable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from transformers.initialization import no_init_weights

from shoal.kernels.backend import Backend
from shoal.models.layers.loadable import LoadableModule
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.spec import VisionSpec
from shoal.models.transformers.pretrained import silence_transformers
from shoal.models.transformers.threads import single_torch_thread
from shoal.models.vision import backend_layers
from shoal.models.vision.decoding import decode_image
from shoal.models.vision.geometry import TileGeometry


def tower_hash_inputs(folder: Path) -> object:
    """Returns what decides the bits of the tower's results, besides its weights and the backend."""
    config = transformers.AutoConfig.from_pretrained(folder, local_files_only=True).vision_config.to_dict()
    versions = (module.__version__ for module in (transformers, torch, PIL))
    return sorted(map(repr, config.items())), *versions, torch.backends.cpu.get_cpu_capability()


class VisionTower(LoadableModule):
    """transformers' vision modules, on the backend's kernels if it can be cloned for another thread.

    A thread other than the engine's may call `encode`. Its result is of no use if the weights changed meanwhile.
    """

    def __init__(self, backend: Backend, spec: VisionSpec, folder: Path) -> None:
        super().__init__()
        self._geometry = spec.geometry
        self._device = backend.device
        tower_backend = backend.twin()
        self._backend = backend
        self._encode_lock = threading.Lock()
        self._cancelled = threading.Event()
        self._dtype = torch.float32 if tower_backend else backend.dtype
        with silence_transformers(), no_init_weights():
            config: Any = transformers.AutoConfig.from_pretrained(folder, local_files_only=True)
            self._config = config.vision_config
            self._config._attn_implementation = (
                backend_layers.TOWER_ATTENTION_IMPLEMENTATION if tower_backend else "sdpa"
            )
            classes = (pkgutil.resolve_name(f"transformers.models.{path}") for _, path in spec.modules)
            self._parts = [
                cls(part_config).eval() for cls, part_config in zip(classes, (self._config, config), strict=False)
            ]
        named = list(zip((name for name, _ in spec.modules), self._parts, strict=True))
        self._shapes = {
            full_name: weight.shape for name, part in named for full_name, weight in part.named_parameters(name)
        }
        if tower_backend:
            for part in self._parts:
                backend_layers.replace_linear_layers(part, tower_backend)
        self._backend_layers = {
            full_name: module
            for name, part in named
            for full_name, module in part.named_modules(prefix=name)
            if isinstance(module, backend_layers.TowerLinear)
        }
        self._torch_weights = {
            full_name: weight for name, part in named for full_name, weight in part.named_parameters(name)
        }
        for weight in self._torch_weights.values():
            weight.data = weight.data.to(self._dtype)
        for part in self._parts:
            for module in part.requires_grad_(False).to(self._device).modules():
                module.register_forward_pre_hook(self._raise_if_cancelled)

    def tensor_names(self) -> Iterable[str]:
        return self._shapes

    def load(self, checkpoint: Checkpoint) -> None:
        def read(name: str) -> Tensor:
            return checkpoint.read(name, *map(WeightSlice.full, self._shapes[name]))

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
        run = self._run_tile if isinstance(self._geometry, TileGeometry) else self._run_grid
        with self._encode_lock, torch.no_grad(), single_torch_thread():
            self._cancelled = cancelled
            pieces = (
                torch.from_numpy(piece).to(self._device, self._dtype)
                for piece in self._geometry.preprocess(decode_image(data), low_detail)
            )
            return np.concatenate([run(piece).float().cpu().numpy() for piece in pieces])

    def _raise_if_cancelled(self, *_: object) -> None:
        if self._cancelled.is_set():
            raise CancelledError

    def _run_tile(self, pixels: Tensor) -> Tensor:
        """Returns the features of one of SmolVLM's tiles."""
        patches, connector = self._parts
        features: Tensor = connector(patches(pixel_values=pixels[None].contiguous()).last_hidden_state)
        return features[0, :, None]

    def _run_grid(self, pixels: Tensor) -> Tensor:
        """Returns the features of a Qwen image, whose patches go cell by cell.

        Each patch is repeated, since the tower takes the frames of a video in pairs.
        """
        size = self._config.patch_size
        merged = self._config.spatial_merge_size
        frames = self._config.temporal_patch_size
        rows, columns = (edge // size for edge in pixels.shape[1:])
        patches = pixels.reshape(3, rows // merged, merged, size, columns // merged, merged, size)
        patches = patches.permute(1, 4, 2, 5, 0, 3, 6)
        patches = patches.reshape(rows * columns, 3, 1, size, size).expand(-1, -1, frames, -1, -1).flatten(1)
        result = self._parts[0](patches, grid_thw=torch.tensor([[1, rows, columns]], device=self._device))
        return torch.stack([result.pooler_output, *(getattr(result, "deepstack_features", None) or ())], 1)
