"""Lists all the GPU checks."""

import importlib.util

from shoal.kernels.cuda.attention.flashinfer_attention import why_flashinfer_unavailable
from shoal.ops.gpu_check.check import GpuCheck
from shoal.ops.gpu_check.checks.approximations import approximation_checks
from shoal.ops.gpu_check.checks.families import family_checks
from shoal.ops.gpu_check.checks.features import feature_checks
from shoal.ops.gpu_check.checks.kernels import kernel_checks
from shoal.ops.gpu_check.checks.quantized_weights import quantized_weight_checks
from shoal.ops.gpu_check.checks.ranks import rank_checks
from shoal.ops.gpu_check.checks.serving import serving_checks
from shoal.ops.gpu_check.checks.steps import step_checks


def all_checks(device: str, layers: int) -> list[GpuCheck]:
    """Lists every check for the device, including those that will be skipped.

    The timed models have at most `layers` layers.
    """
    no_flashinfer: str | None = "it needs a GPU"
    no_fla: str | None = "it needs a GPU"
    if device == "cuda":
        cause = why_flashinfer_unavailable()
        no_flashinfer = f"FlashInfer cannot be used: {cause}" if cause else None
        no_fla = None if importlib.util.find_spec("fla") else "flash-linear-attention is not installed"
    return [
        *kernel_checks(device, no_flashinfer),
        *family_checks(),
        *feature_checks(no_flashinfer, no_fla),
        *quantized_weight_checks(),
        *approximation_checks(),
        *rank_checks(),
        *step_checks(device, layers),
        *serving_checks(device, layers),
    ]
