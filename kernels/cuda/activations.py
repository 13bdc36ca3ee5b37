"""Gates and caps: what is done to each number of a product by itself. A program takes some columns of one row."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    return 2 / (1 + tl.exp(-2 * tl.where(x < -40.0, -40.0, x))) - 1  # `tl.maximum` would hide a NaN


@triton.jit
def times_sigmoid(x, logit):
    return x / (1 + tl.exp(-tl.where(logit < -80.0, -80.0, logit)))


@triton.jit
def apply_gate(g, v, linear, cubic, limit, shift):
    """As `Gate` describes it."""
    g, v = tl.where(g > limit, limit, g), tl.where(v > limit, limit, tl.where(v < -limit, -limit, v))
    return times_sigmoid(g, g * (linear + cubic * g * g)) * (v + shift)


@triton.jit
def gate_kernel(out, product, linear, cubic, limit, shift, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(product + 2 * row * width + column, mask=column < width, other=0.0)
    v = tl.load(product + (2 * row + 1) * width + column, mask=column < width, other=0.0)
    result = apply_gate(g, v, linear, cubic, limit, shift)
    tl.store(out + row * width + column, result.to(out.dtype.element_ty), mask=column < width)


@triton.jit
def scale_by_sigmoid_kernel(x, logits, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = x + row * width + column, column < width
    tl.store(at, times_sigmoid(tl.load(at, mask=mask, other=0.0), tl.load(logits + row)), mask=mask)


@triton.jit
def soft_cap_kernel(x, cap, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = x + row * width + column, column < width
    tl.store(at, cap * tanh(tl.load(at, mask=mask, other=0.0) / cap), mask=mask)


@triton.jit
def sigmoid_gate_kernel(x, logits, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = row * width + column, column < width
    result = times_sigmoid(tl.load(x + at, mask, 0.0).to(tl.float32), tl.load(logits + at, mask, 0.0))
    tl.store(x + at, result.to(x.dtype.element_ty), mask=mask)


@triton.jit
def squared_relu_kernel(product, out, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(product + row * width + column, mask=column < width, other=0.0)
    tl.store(out + row * width + column, tl.where(x < 0, 0.0, x * x).to(out.dtype.element_ty), mask=column < width)
