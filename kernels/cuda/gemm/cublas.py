"""Multiplies by weights through cuBLAS, which is faster than Triton for many tokens and unquantized 16-bit weights."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from shoal.kernels.cuda.gemm.matmul import apply_epilogue
from shoal.kernels.cuda.runtime.launch import KernelLauncher
from shoal.kernels.interface.dense import Matrix

_REDUCTION_SETTINGS = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")


@contextlib.contextmanager
def without_split_k() -> Iterator[None]:
    """Makes torch use cuBLASLt with no split-K, so that it adds a product's terms in Triton's order.

    The settings belong to the whole process, so they are put back afterwards. A graph keeps the kernels they chose.
    """
    settings = torch.backends.cuda.matmul
    library = torch.backends.cuda.preferred_blas_library()
    before = {name: (getattr(settings, name), getattr(settings, f"{name}_split_k")) for name in _REDUCTION_SETTINGS}
    try:
        torch.backends.cuda.preferred_blas_library("cublaslt")
        for name in _REDUCTION_SETTINGS:
            setattr(settings, name, (False, False))
        yield
    finally:
        for name, value in before.items():
            setattr(settings, name, value)
        torch.backends.cuda.preferred_blas_library(library)


def multiply(launch: KernelLauncher, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool) -> None:
    """Does what `matmul.multiply` does, with a second kernel only for a bias or a gate."""
    weights = matrix.data.T
    if matrix.bias is not None:
        product = torch.mm(x, weights, out_dtype=torch.float32)
        apply_epilogue(launch, product, matrix.bias, out, gate=matrix.gated, add=add)
    elif matrix.gated:  # the largest product, whose halves are about to be rounded anyway
        apply_epilogue(launch, torch.mm(x, weights), None, out, gate=True, add=add)
    elif add:
        torch.addmm(out, x, weights, out_dtype=torch.float32, out=out)
    elif out.dtype == x.dtype:
        torch.mm(x, weights, out=out)
    else:
        torch.mm(x, weights, out_dtype=torch.float32, out=out)
