"""A model's vision tower. A lane's leader has it, and runs it on one piece of one picture at a time."""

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
from shoal.models.layers.linear import LoadableModule
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.spec import VisionSpec
from shoal.models.transformers.model import single_torch_thread
from shoal.models.transformers.pretrained import silence_transformers
from shoal.models.vision import backend_layers
from shoal.models.vision.decoding import decode_image
from shoal.models.vision.geometry import TileGeometry


def tower_hash_inputs(folder: Path) -> object:
    """What decides the bits of its results, beside its weights and the backend."""
    config = transformers.AutoConfig.from_pretrained(folder, local_files_only=True).vision_config.to_dict()
    versions = (module.__version__ for module in (transformers, torch, PIL))
    return sorted(map(repr, config.items())), *versions, torch.backends.cpu.get_cpu_capability()


class VisionTower(LoadableModule):
    """Another thread than the engine's may call `encode`. A result is of no use if the weights changed meanwhile."""

    def __init__(self, ops: Backend, spec: VisionSpec, folder: Path) -> None:
        super().__init__()
        self._geometry, self._device, kernels = spec.geometry, ops.device, ops.twin()
        self._ops, self._turn, self._dropped = ops, threading.Lock(), threading.Event()
        self._dtype = torch.float32 if kernels else ops.dtype
        with silence_transformers(), no_init_weights():
            config: Any = transformers.AutoConfig.from_pretrained(folder, local_files_only=True)
            self._config = config.vision_config
            self._config._attn_implementation = backend_layers.TOWER_ATTENTION_IMPLEMENTATION if kernels else "sdpa"
            classes = (pkgutil.resolve_name(f"transformers.models.{own}") for _, own in spec.modules)
            self._parts = [kind(own).eval() for kind, own in zip(classes, (self._config, config), strict=False)]
        named = list(zip((name for name, _ in spec.modules), self._parts, strict=True))
        self._shapes = {n: weight.shape for name, part in named for n, weight in part.named_parameters(name)}
        if kernels:
            for part in self._parts:
                backend_layers.replace_linear_layers(part, kernels)
        self._packed = {
            n: m
            for name, p in named
            for n, m in p.named_modules(prefix=name)
            if isinstance(m, backend_layers.TowerLinear)
        }
        self._plain = {n: weight for name, part in named for n, weight in part.named_parameters(name)}
        for weight in self._plain.values():
            weight.data = weight.data.to(self._dtype)
        for part in self._parts:
            for module in part.requires_grad_(False).to(self._device).modules():
                module.register_forward_pre_hook(self._check_wanted)

    def tensor_names(self) -> Iterable[str]:
        return self._shapes

    def load(self, checkpoint: Checkpoint) -> None:
        def read(name: str) -> Tensor:
            return checkpoint.read(name, *map(WeightSlice.full, self._shapes[name]))

        for name, weight in self._plain.items():
            weight.data.copy_(read(name))
        for name, own in self._packed.items():
            own.fill(
                self._ops, read(f"{name}.weight"), read(f"{name}.bias") if f"{name}.bias" in self._shapes else None
            )

    def encode(self, data: bytes, low: bool, dropped: threading.Event) -> NDArray[np.float32]:
        """[tokens, 1 + `VisionSpec.deep`, width]: for the embedding, and then to add after each of those layers.
        Raises CancelledError soon after it is `dropped`."""
        run = self._run_tile if isinstance(self._geometry, TileGeometry) else self._run_grid
        with self._turn, torch.no_grad(), single_torch_thread():
            self._dropped = dropped
            pieces = (
                torch.from_numpy(piece).to(self._device, self._dtype)
                for piece in self._geometry.preprocess(decode_image(data), low)
            )
            return np.concatenate([run(piece).float().cpu().numpy() for piece in pieces])

    def _check_wanted(self, *_: object) -> None:
        if self._dropped.is_set():
            raise CancelledError

    def _run_tile(self, pixels: Tensor) -> Tensor:
        patches, connector = self._parts
        rows: Tensor = connector(patches(pixel_values=pixels[None].contiguous()).last_hidden_state)
        return rows[0, :, None]

    def _run_grid(self, pixels: Tensor) -> Tensor:
        """Patches go cell by cell. Each has the picture twice, since the tower takes frames of a video in pairs."""
        size, merged, frames = (
            getattr(self._config, f"{key}_size") for key in ("patch", "spatial_merge", "temporal_patch")
        )
        rows, columns = (edge // size for edge in pixels.shape[1:])
        patches = pixels.reshape(3, rows // merged, merged, size, columns // merged, merged, size).permute(
            1, 4, 2, 5, 0, 3, 6
        )
        patches = patches.reshape(rows * columns, 3, 1, size, size).expand(-1, -1, frames, -1, -1).flatten(1)
        result = self._parts[0](patches, grid_thw=torch.tensor([[1, rows, columns]], device=self._device))
        return torch.stack([result.pooler_output, *(getattr(result, "deepstack_features", None) or ())], 1)
