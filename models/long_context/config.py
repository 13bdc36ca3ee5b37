"""Which long-context methods the flags ask for, and whether the model can have them. It needs no torch."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.kernels.interface.page_selector import PageSelector
from shoal.kernels.interface.shapes import FEATURE_LONG_CONTEXT
from shoal.models.key_format import describe
from shoal.models.long_context.channels import read_top_channels
from shoal.models.long_context.policies import SPARSE_POLICIES, SparseBudget
from shoal.models.spec import DecoderSpec

REVISION = 1  # raise it with any change that moves a bit under these methods alone
REROPE_MAX_LENGTH_FACTOR = 16  # the longest context under ReRoPE, in trained lengths

_SPARSE = ("sparse_min_tokens", "sparse_budget", "sparse_refresh", "sparse_calibration", "sparse_offload_bytes")


@dataclass(frozen=True)
class SparseAttentionConfig:
    selector: PageSelector
    budget: SparseBudget
    dense_tokens: int  # tokens, up to which every row is dense
    channels: NDArray[np.int32] | None
    offload_bytes: int  # bytes of the pool in host memory, or 0

    def selection_start(self, prompt: int, sparse_from: int) -> int:
        """Only listed pages stay on the device, so with offload a short request's rows list all of theirs."""
        return min(prompt, sparse_from) if self.offload_bytes and sparse_from <= self.dense_tokens else sparse_from

    def selected_page_counts(self, pages: int, page_size: int) -> list[int]:
        """As `Lists.lengths`, for tables of up to that many."""
        return [
            n if n * page_size <= self.dense_tokens else self.budget.num_selected_pages(n, page_size)
            for n in range(pages + 1)
        ]


@dataclass(frozen=True)
class LongContextConfig:
    sparse_attention: SparseAttentionConfig | None = None
    blend: bool = False
    rerope_window: int = 0  # its window

    @property
    def required_extras(self) -> frozenset[str]:
        return frozenset([FEATURE_LONG_CONTEXT] if self.sparse_attention or self.blend or self.rerope_window else [])

    @property
    def fingerprint(self) -> str:
        """For all of it that decides a bit, or else empty. Offloading decides none, and Blend only in its own pages."""
        own = self.sparse_attention
        sparse = own and (
            own.selector,
            own.budget,
            own.dense_tokens,
            None if own.channels is None else own.channels.tobytes(),
        )
        described = describe((REVISION, sparse, self.rerope_window))
        return hashlib.sha256(described.encode()).hexdigest() if own or self.rerope_window else ""

    @property
    def num_contexts_held(self) -> int:
        """By the longest request. A blended one holds its documents' own pages too, for a time."""
        return 1 + self.blend


def read_long_context_config(config: EngineConfig, spec: DecoderSpec) -> LongContextConfig:
    sparse = config.sparse_attention != "none"
    for name in _SPARSE:
        if not sparse and getattr(config, name) != getattr(EngineConfig, name):
            raise StartupError(f"--{name.replace('_', '-')} needs --sparse-attention")
    asked = {"--sparse-attention": sparse, "--blend": config.blend, "--rerope-window": config.rerope_window}
    for flag in filter(asked.get, asked):
        if obstacle := _obstacle(flag, config, spec):
            raise StartupError(f"{flag} cannot be used: {obstacle}")
    return LongContextConfig(_sparsity(config, spec) if sparse else None, config.blend, config.rerope_window or 0)


def _obstacle(flag: str, config: EngineConfig, spec: DecoderSpec) -> str | None:
    sparse, blend, rerope = (flag == own for own in ("--sparse-attention", "--blend", "--rerope-window"))
    windowed, scaling = any(layer.sliding_window for layer in spec.layers), spec.rope.get("rope_type")
    obstacles: dict[str, object] = {
        "it needs a native model, and transformers runs this one": spec.num_transformers_params,
        "this model makes vectors, not text": spec.pooler,
        "it works on keys and values, and this model keeps latents": spec.mla,
        "no layer of this model attends to its whole past": not any(
            layer.has_attention and not spec.uses_window_cache(layer) for layer in spec.layers
        ),
        "a list of pages loses the distances that --rerope-window goes by": sparse and config.rerope_window,
        "this model's windows or recurrent states keep no whole document": blend
        and (spec.hybrid_cache_window or spec.recurrent),
        "it picks tokens at the second layer, and this model has one": blend and len(spec.layers) < 2,
        "lanes step together, so --data-parallel-size must be 1": blend and config.data_parallel_size > 1,
        "this model has sliding windows": rerope and windowed,
        "this model's RoPE follows the grid of an image": rerope and spec.vision and spec.vision.mrope_axes,
        f"this model's RoPE is stretched by {scaling!r} already": rerope
        and scaling not in ("default", "linear", "llama3"),
        f"it must be below the trained length of {spec.max_positions}": rerope
        and (config.rerope_window or 0) >= spec.max_positions,
    }
    return next(filter(obstacles.get, obstacles), None)


def _sparsity(config: EngineConfig, spec: DecoderSpec) -> SparseAttentionConfig:
    policy = SPARSE_POLICIES[config.sparse_attention]
    sieve, budget = replace(policy.new_selector(spec.head_size), refresh_interval=config.sparse_refresh), policy.budget
    if asked := config.sparse_budget:
        budget = SparseBudget(asked) if asked <= 1 else SparseBudget(1, max_tokens=asked)
    if (sieve.summary_kind == "calibrated") != bool(config.sparse_calibration):
        raise StartupError(
            "--sparse-attention double and --sparse-calibration go together; "
            "`shoal calibrate --sparse-attention double` writes the file"
        )
    path = config.sparse_calibration
    channels = read_top_channels(Path(path).expanduser(), spec, sieve.num_channels) if path else None
    return SparseAttentionConfig(sieve, budget, config.num_dense_tokens, channels, config.sparse_offload_bytes or 0)
