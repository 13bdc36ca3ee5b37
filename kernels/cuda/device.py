"""Opening a GPU: checks that it can serve, and chooses the libraries that it uses."""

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
    FEATURE_LONG_CONTEXT,
    FEATURE_MLA,
    FEATURE_QUANTIZED_KV,
    FEATURE_RECURRENT_LAYERS,
    FEATURE_TRANSFORMERS_BACKEND,
)


def open_cuda(config: EngineConfig, model: ModelTraits) -> Backend:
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

    obstacle = why_not_invariant(config, model)
    attention = choose_attention(config, model, why_flashinfer_unavailable)
    ops = CudaBackend(model.dtype, not obstacle, config.gpu_memory_utilization)
    if obstacle:
        ops.why_not_invariant = obstacle
    if attention == "flashinfer":
        ops.attention_impl = FlashInferAttention(ops, importlib.import_module("flashinfer"), torch.cuda.Event)
    elif attention == "torch":
        ops.attention_impl = None
    ops.deep_ep = choose_deep_ep(config, model)
    chunks = FEATURE_RECURRENT_LAYERS in model.extras and config.deterministic is False and model.dtype != torch.float32
    if chunks and (library := import_fla_ops()):
        ops.chunked_scan = FlaChunkedScan(library, model.dtype)
    return ops


def why_not_invariant(config: EngineConfig, model: ModelTraits) -> str | None:
    """Says why a request's bits will depend on its batch, or returns None. `--deterministic` refuses any such cause."""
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
    if config.all2all_backend != "deepep":
        return None
    if model.dtype != torch.bfloat16:
        raise StartupError("DeepEP carries only bfloat16; use --dtype bfloat16")
    return import_deep_ep()


def choose_attention(config: EngineConfig, model: ModelTraits, why_no_flashinfer: Callable[[], str | None]) -> str:
    """`auto` is Triton even with `--no-deterministic`: on an H200 it was faster in most kinds of step."""
    if config.attention_backend != "flashinfer":
        return "torch" if config.attention_backend == "torch" else "triton"
    if model.dtype == torch.float32:
        obstacle: str | None = "it does not compute in float32"
    elif not model.causal:
        obstacle = "it is not used for encoders"
    elif unusual := model.extras & {
        FEATURE_MLA,
        FEATURE_ATTENTION_SINKS,
        FEATURE_TRANSFORMERS_BACKEND,
        FEATURE_QUANTIZED_KV,
        FEATURE_LONG_CONTEXT,
    }:
        obstacle = f"it is not used for {min(unusual)}"
    elif odd := {model.head_size, model.draft_head_size} - {0, *FLASHINFER_HEAD_SIZES}:
        obstacle = f"it takes head sizes {FLASHINFER_HEAD_SIZES}, not {min(odd)}"
    else:
        obstacle = why_no_flashinfer()
    if obstacle:
        raise StartupError(f"FlashInfer cannot be used: {obstacle}")
    return "flashinfer"
