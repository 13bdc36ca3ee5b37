"""Multiplies tokens' queries by a scale that grows in steps with their positions. It has not run on a GPU."""

import triton
import triton.language as tl


@triton.jit
def scale_by_position_kernel(x, row_stride, positions, scales, period, offset, width, BLOCK: tl.constexpr):
    """Scales BLOCK of the first `width` columns of one token's row in place."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(scales + (tl.load(positions + row) + offset) // period)
    pointers = x + row * row_stride + column
    tl.store(pointers, tl.load(pointers, column < width, 0.0) * scale, column < width)
