"""Which long-context methods the flags ask for, and whether the model can have them. It needs no torch."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.kernels.shapes import LONG_CONTEXT
from shoal.kernels.sieve import Sieve
from shoal.models.key_format import describe
from shoal.models.long.channels import read_channels
from shoal.models.long.policies import POLICIES, Budget
from shoal.models.spec import DecoderSpec

REVISION = 1  # raise it with any change that moves a bit under these methods alone
RECTIFIED_STRETCH = 16  # the longest context under ReRoPE, in trained lengths

_SPARSE = ("sparse_min_tokens", "sparse_budget", "sparse_refresh", "sparse_calibration", "sparse_offload_bytes")


@dataclass(frozen=True)
class Sparsity:
    sieve: Sieve
    budget: Budget
    least: int  # tokens, up to which every row is dense
    channels: NDArray[np.int32] | None
    offload: int  # bytes of the pool in host memory, or 0

    def listed_from(self, prompt: int, sparse_from: int) -> int:
        """Only listed pages stay on the device, so with offload a short request's rows list all of theirs."""
        return min(prompt, sparse_from) if self.offload and sparse_from <= self.least else sparse_from

    def lengths(self, pages: int, page_size: int) -> list[int]:
        """As `Lists.lengths`, for tables of up to that many."""
        return [n if n * page_size <= self.least else self.budget.pages(n, page_size) for n in range(pages + 1)]


@dataclass(frozen=True)
class Methods:
    sparsity: Sparsity | None = None
    blend: bool = False
    rerope: int = 0  # its window

    @property
    def extras(self) -> frozenset[str]:
        return frozenset([LONG_CONTEXT] if self.sparsity or self.blend or self.rerope else [])

    @property
    def name(self) -> str:
        """For all of it that decides a bit, or else empty. Offloading decides none, and Blend only in its own pages."""
        own = self.sparsity
        sparse = own and (own.sieve, own.budget, own.least, None if own.channels is None else own.channels.tobytes())
        described = describe((REVISION, sparse, self.rerope))
        return hashlib.sha256(described.encode()).hexdigest() if own or self.rerope else ""

    @property
    def contexts_held(self) -> int:
        """By the longest request. A blended one holds its documents' own pages too, for a time."""
        return 1 + self.blend


def read_methods(config: EngineConfig, spec: DecoderSpec) -> Methods:
    sparse = config.sparse_attention != "none"
    for name in _SPARSE:
        if not sparse and getattr(config, name) != getattr(EngineConfig, name):
            raise StartupError(f"--{name.replace('_', '-')} needs --sparse-attention")
    asked = {"--sparse-attention": sparse, "--blend": config.blend, "--rerope-window": config.rerope_window}
    for flag in filter(asked.get, asked):
        if obstacle := _obstacle(flag, config, spec):
            raise StartupError(f"{flag} cannot be used: {obstacle}")
    return Methods(_sparsity(config, spec) if sparse else None, config.blend, config.rerope_window or 0)


def _obstacle(flag: str, config: EngineConfig, spec: DecoderSpec) -> str | None:
    sparse, blend, rerope = (flag == own for own in ("--sparse-attention", "--blend", "--rerope-window"))
    windowed, scaling = any(layer.window for layer in spec.layers), spec.rope.get("rope_type")
    obstacles: dict[str, object] = {
        "it needs a native model, and transformers runs this one": spec.hosted,
        "this model makes vectors, not text": spec.pooler,
        "it works on keys and values, and this model keeps latents": spec.latent,
        "no layer of this model attends to its whole past": not any(
            layer.attends and not spec.sheds(layer) for layer in spec.layers
        ),
        "a list of pages loses the distances that --rerope-window goes by": sparse and config.rerope_window,
        "this model's windows or recurrent states keep no whole document": blend
        and (spec.shed_window or spec.recurrent),
        "it picks tokens at the second layer, and this model has one": blend and len(spec.layers) < 2,
        "lanes step together, so --data-parallel-size must be 1": blend and config.data_parallel_size > 1,
        "this model has sliding windows": rerope and windowed,
        "this model's RoPE follows the grid of an image": rerope and spec.vision and spec.vision.axes,
        f"this model's RoPE is stretched by {scaling!r} already": rerope
        and scaling not in ("default", "linear", "llama3"),
        f"it must be below the trained length of {spec.max_positions}": rerope
        and (config.rerope_window or 0) >= spec.max_positions,
    }
    return next(filter(obstacles.get, obstacles), None)


def _sparsity(config: EngineConfig, spec: DecoderSpec) -> Sparsity:
    policy = POLICIES[config.sparse_attention]
    sieve, budget = replace(policy.sieve(spec.head_size), every=config.sparse_refresh), policy.budget
    if asked := config.sparse_budget:
        budget = Budget(asked) if asked <= 1 else Budget(1, most=asked)
    if (sieve.picks == "calibrated") != bool(config.sparse_calibration):
        raise StartupError(
            "--sparse-attention double and --sparse-calibration go together; "
            "`shoal calibrate --sparse-attention double` writes the file"
        )
    path = config.sparse_calibration
    channels = read_channels(Path(path).expanduser(), spec, sieve.channels) if path else None
    return Sparsity(sieve, budget, config.dense_tokens, channels, config.sparse_offload_bytes or 0)
