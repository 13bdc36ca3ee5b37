"""Opens a GPU for serving: checks that it is usable, and chooses the optional libraries.

Neither FlashInfer nor flash-linear-attention is a default. FlashInfer plans its splits by the batch, and
flash-linear-attention's bits depend on where a chunk begins. Neither has been tested for determinism on a GPU. The GPU
check reports whether they keep their bits.
"""

import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType

import torch

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.kernels.backend import Backend, ModelTraits
from shoal.kernels.cuda.attention.flashinfer_attention import (
    FLASHINFER_HEAD_SIZES,
    FlashInferAttention,
    why_flashinfer_unavailable,
)
from shoal.kernels.cuda.distributed.deep_ep import import_deep_ep
from shoal.kernels.cuda.recurrent.flash_linear_attention import FlaChunkedScan, import_fla_ops
from shoal.kernels.interface.shapes import (
    FEATURE_ATTENTION_SINKS,
    FEATURE_BLOCK_ATTENTION,
    FEATURE_CHUNKED_ATTENTION,
    FEATURE_COMPRESSED_ATTENTION,
    FEATURE_LONG_CONTEXT,
    FEATURE_LOOKAHEAD,
    FEATURE_MLA,
    FEATURE_QUANTIZED_KV,
    FEATURE_RECURRENT_LAYERS,
    FEATURE_TRANSFORMERS_BACKEND,
)

_UNSUPPORTED_BY_FLASHINFER = frozenset(
    {
        FEATURE_MLA,
        FEATURE_COMPRESSED_ATTENTION,
        FEATURE_CHUNKED_ATTENTION,
        FEATURE_BLOCK_ATTENTION,
        FEATURE_ATTENTION_SINKS,
        FEATURE_TRANSFORMERS_BACKEND,
        FEATURE_QUANTIZED_KV,
        FEATURE_LONG_CONTEXT,
        FEATURE_LOOKAHEAD,
    }
)


def open_cuda(config: EngineConfig, model: ModelTraits) -> Backend:
    """Returns the CUDA backend for a model, or raises StartupError if this machine cannot run it as configured."""
    if not torch.cuda.is_available():
        cause = "torch finds no GPU" if torch.version.cuda else "this build of torch has no CUDA"
        raise StartupError(f"--device cuda cannot be used: {cause}")
    if torch.cuda.get_device_capability() < (8, 0):
        raise StartupError(
            f"CUDA needs compute capability 8.0, which {torch.cuda.get_device_name()} lacks; use --device cpu"
        )
    if importlib.util.find_spec("triton") is None:
        raise StartupError("--device cuda needs Triton; install Shoal with its `cuda` extra")
    from shoal.kernels.cuda.gpu import CudaBackend

    variance_cause = why_not_invariant(config, model)
    attention = choose_attention(config, model, why_flashinfer_unavailable)
    backend = CudaBackend(model.dtype, not variance_cause, config.gpu_memory_utilization)
    if variance_cause:
        backend.why_not_invariant = variance_cause
    if attention == "flashinfer":
        backend.attention_impl = FlashInferAttention(backend, importlib.import_module("flashinfer"), torch.cuda.Event)
    elif attention == "torch":
        backend.attention_impl = None
    backend.deep_ep = choose_deep_ep(config, model)
    is_recurrent = FEATURE_RECURRENT_LAYERS in model.extras
    if is_recurrent and config.deterministic is False and model.dtype != torch.float32:
        library = import_fla_ops()
        if library:
            backend.chunked_scan = FlaChunkedScan(library, model.dtype)
    return backend


def why_not_invariant(config: EngineConfig, model: ModelTraits) -> str | None:
    """Returns why a request's bits will depend on its batch, or None if they will not.

    Raises StartupError if there is such a cause under `--deterministic`.
    """
    if config.deterministic is False:
        return "--no-deterministic was given"
    if config.attention_backend in ("flashinfer", "torch"):
        cause = f"--attention-backend {config.attention_backend} is not batch-invariant"
    elif config.all2all_backend == "deepep":
        cause = "DeepEP's sums depend on where the experts are"
    elif FEATURE_TRANSFORMERS_BACKEND in model.extras:
        cause = "transformers runs this model, and torch's own kernels are not batch-invariant on a GPU"
    else:
        return None
    if config.deterministic:
        raise StartupError(f"--deterministic cannot be had: {cause}")
    return cause


def choose_deep_ep(config: EngineConfig, model: ModelTraits) -> ModuleType | None:
    """Returns the DeepEP library if `--all2all-backend` selects it, or else None."""
    if config.all2all_backend != "deepep":
        return None
    if model.dtype != torch.bfloat16:
        raise StartupError("DeepEP carries only bfloat16; use --dtype bfloat16")
    return import_deep_ep()


def choose_attention(config: EngineConfig, model: ModelTraits, why_no_flashinfer: Callable[[], str | None]) -> str:
    """Returns "triton", "torch" or "flashinfer", or raises StartupError if FlashInfer is selected but unusable.

    `auto` means Triton even with `--no-deterministic`: on an H200 it was faster in most kinds of step.
    """
    if config.attention_backend != "flashinfer":
        return "torch" if config.attention_backend == "torch" else "triton"
    unsupported_features = model.extras & _UNSUPPORTED_BY_FLASHINFER
    unsupported_sizes = {model.head_size, model.draft_head_size} - {0, *FLASHINFER_HEAD_SIZES}
    if model.dtype == torch.float32:
        obstacle: str | None = "it does not compute in float32"
    elif not model.causal:
        obstacle = "it is not used for encoders"
    elif unsupported_features:
        obstacle = f"it is not used for {min(unsupported_features)}"
    elif unsupported_sizes:
        obstacle = f"it takes head sizes {FLASHINFER_HEAD_SIZES}, not {min(unsupported_sizes)}"
    else:
        obstacle = why_no_flashinfer()
    if obstacle:
        raise StartupError(f"FlashInfer cannot be used: {obstacle}")
    return "flashinfer"
