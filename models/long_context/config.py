"""Reads which long-context methods the flags ask for, and checks that the model can have them. It needs no torch."""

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
REROPE_MAX_LENGTH_FACTOR = 16  # the longest context under ReRoPE, as a multiple of the trained length

_MAX_HEAD_SIZE = 256  # the widest head that the long-context kernels take
_SPARSE_SETTINGS = (
    "sparse_min_tokens",
    "sparse_budget",
    "sparse_refresh",
    "sparse_calibration",
    "sparse_offload_bytes",
)


@dataclass(frozen=True)
class SparseAttentionConfig:
    """The settings of `--sparse-attention`."""

    selector: PageSelector
    budget: SparseBudget
    dense_tokens: int  # the context length up to which a token attends to every key
    channels: NDArray[np.int32] | None  # [layers, KV heads, n] from --sparse-calibration
    offload_bytes: int  # the size of the pool in host memory, or 0 if it is on the device

    def selection_start(self, prompt: int, sparse_from: int) -> int:
        """Returns the position from which a request's tokens select pages. `prompt` is its length in tokens.

        Only selected pages stay on the device, so with offload a short request selects all of its pages as it decodes.
        """
        return min(prompt, sparse_from) if self.offload_bytes and sparse_from <= self.dense_tokens else sparse_from

    def selected_page_counts(self, pages: int, page_size: int) -> list[int]:
        """Returns how many pages a token selects, for each length of page table up to `pages`.

        The result is `SelectedPages.lengths`.
        """
        return [
            count if count * page_size <= self.dense_tokens else self.budget.num_selected_pages(count, page_size)
            for count in range(pages + 1)
        ]


@dataclass(frozen=True)
class LongContextConfig:
    """The long-context methods that are turned on."""

    sparse_attention: SparseAttentionConfig | None = None
    blend: bool = False
    rerope_window: int = 0  # in tokens, or 0 without ReRoPE

    @property
    def required_extras(self) -> frozenset[str]:
        """Returns the optional features that the backend must have."""
        return frozenset([FEATURE_LONG_CONTEXT] if self.sparse_attention or self.blend or self.rerope_window else [])

    @property
    def fingerprint(self) -> str:
        """Returns a hash of the settings that decide output bits, or "" if there are none.

        Offloading decides none, and Blend only in pages of its own.
        """
        sparse = self.sparse_attention
        if not (sparse or self.rerope_window):
            return ""
        sparse_settings = None
        if sparse:
            channels = None if sparse.channels is None else sparse.channels.tobytes()
            sparse_settings = (sparse.selector, sparse.budget, sparse.dense_tokens, channels)
        return hashlib.sha256(describe((REVISION, sparse_settings, self.rerope_window)).encode()).hexdigest()

    @property
    def num_contexts_held(self) -> int:
        """Returns how many contexts of KV one request may hold. A blended one holds its documents' too, for a time."""
        return 2 if self.blend else 1


def read_long_context_config(config: EngineConfig, spec: DecoderSpec) -> LongContextConfig:
    """Returns the methods that `config` turns on. Raises StartupError for one that the model cannot have."""
    sparse = config.sparse_attention != "none"
    for name in _SPARSE_SETTINGS:
        if not sparse and getattr(config, name) != getattr(EngineConfig, name):
            raise StartupError(f"--{name.replace('_', '-')} needs --sparse-attention")
    flags = {"--sparse-attention": sparse, "--blend": config.blend, "--rerope-window": config.rerope_window}
    for flag in filter(flags.get, flags):
        obstacle = _find_obstacle(flag, config, spec)
        if obstacle:
            raise StartupError(f"{flag} cannot be used: {obstacle}")
    return LongContextConfig(
        _read_sparse_config(config, spec) if sparse else None, config.blend, config.rerope_window or 0
    )


def _find_obstacle(flag: str, config: EngineConfig, spec: DecoderSpec) -> str | None:
    """Returns why the model cannot have the method that `flag` turns on, or None if it can."""
    if not spec.is_native:
        return "it needs a native model, and transformers runs this one"
    if spec.pooler:
        return "this model makes vectors, not text"
    if spec.mla or spec.compressed_attention:
        return "it works on keys and values, and this model keeps latents"
    if spec.bidirectional_images:
        return "an image's tokens attend both ways in this model"
    if spec.sliding_window_heads or spec.head_size > _MAX_HEAD_SIZE:
        return f"it needs heads of one size in every layer, with up to {_MAX_HEAD_SIZE} channels"
    if spec.block_indexer:
        return "this model's own indexer chooses the keys that it attends to"
    if not any(layer.has_attention and not spec.uses_window_cache(layer) for layer in spec.layers):
        return "no layer of this model attends to its whole past"
    if flag == "--sparse-attention" and config.rerope_window:
        return "a list of pages loses the distances that --rerope-window goes by"
    if flag != "--sparse-attention" and any(layer.omits_rope for layer in spec.layers):
        return "it rotates cached keys again, and some of this model's layers have no RoPE"
    if flag == "--blend":
        if spec.hybrid_cache_window or spec.recurrent:
            return "this model's windows or recurrent states keep no whole document"
        if spec.residual_streams:
            return "its probe reads one residual stream, and this model has several"
        if len(spec.layers) < 2:
            return "it picks tokens at the second layer, and this model has one"
        if config.data_parallel_size > 1:
            return "data-parallel engines step together, so --data-parallel-size must be 1"
    if flag == "--rerope-window":
        scaling = spec.rope.get("rope_type")
        if any(layer.sliding_window for layer in spec.layers):
            return "this model has sliding windows"
        if any(layer.query_scale for layer in spec.layers):
            return "this model scales its queries by their position"
        if spec.vision and spec.vision.mrope_axes:
            return "this model's RoPE follows the grid of an image"
        if scaling not in ("default", "linear", "llama3"):
            return f"this model's RoPE is stretched by {scaling!r} already"
        if (config.rerope_window or 0) >= spec.max_positions:
            return f"it must be below the trained length of {spec.max_positions}"
    return None


def _read_sparse_config(config: EngineConfig, spec: DecoderSpec) -> SparseAttentionConfig:
    policy = SPARSE_POLICIES[config.sparse_attention]
    selector = replace(policy.new_selector(spec.head_size), refresh_interval=config.sparse_refresh)
    budget = policy.budget
    requested = config.sparse_budget
    if requested:
        budget = SparseBudget(requested) if requested <= 1 else SparseBudget(1, max_tokens=requested)
    if (selector.summary_kind == "calibrated") != bool(config.sparse_calibration):
        raise StartupError(
            "--sparse-attention double and --sparse-calibration go together; "
            "`shoal calibrate --sparse-attention double` writes the file"
        )
    path = config.sparse_calibration
    channels = read_top_channels(Path(path).expanduser(), spec, selector.num_channels) if path else None
    return SparseAttentionConfig(selector, budget, config.num_dense_tokens, channels, config.sparse_offload_bytes or 0)
