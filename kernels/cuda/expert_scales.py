"""Multiplies tokens' routing weights by a learned scale for each expert. It has not run on a GPU."""

import triton
import triton.language as tl

from shoal.kernels.cuda.runtime.pdl import pdl_prologue


@triton.jit
def scale_by_expert_kernel(
    weights, ids, scales, TOP_K: tl.constexpr, CHOICES: tl.constexpr, USE_PDL: tl.constexpr = False
):
    """Scales one token's TOP_K weights in place. CHOICES is TOP_K rounded up to a power of two."""
    pdl_prologue(USE_PDL)
    choice = tl.arange(0, CHOICES)
    is_real = choice < TOP_K
    offsets = tl.program_id(0).to(tl.int64) * TOP_K + choice
    scale = tl.load(scales + tl.load(ids + offsets, is_real, 0))
    tl.store(weights + offsets, tl.load(weights + offsets, is_real, 0.0) * scale, is_real)
