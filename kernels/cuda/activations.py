"""Triton kernels for elementwise activations and soft caps.

Each program takes BLOCK columns of one row. `width` is the number of columns in the result.
"""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    """Returns tanh(x) without overflow, and keeps NaN."""
    return 2 / (1 + tl.exp(-2 * tl.where(x < -40.0, -40.0, x))) - 1  # `tl.maximum` would hide a NaN


@triton.jit
def times_sigmoid(x, logit):
    """Returns x * sigmoid(logit) without overflow, and keeps NaN."""
    return x / (1 + tl.exp(-tl.where(logit < -80.0, -80.0, logit)))


@triton.jit
def squared_relu(x):
    """Returns relu(x) ** 2, and keeps NaN."""
    return tl.where(x < 0, 0.0, x * x)


@triton.jit
def apply_gate(gate, value, linear, cubic, limit, shift):
    """Returns the gated activation that `GatedActivation` describes, given its four parameters."""
    gate = tl.where(gate > limit, limit, gate)
    value = tl.where(value > limit, limit, tl.where(value < -limit, -limit, value))
    return times_sigmoid(gate, gate * (linear + cubic * gate * gate)) * (value + shift)


@triton.jit
def scale_by_sigmoid_kernel(x, logits, width, BLOCK: tl.constexpr):
    """Multiplies each row of `x` in place by the sigmoid of that row's single logit."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = x + row * width + column
    mask = column < width
    tl.store(pointers, times_sigmoid(tl.load(pointers, mask=mask, other=0.0), tl.load(logits + row)), mask=mask)


@triton.jit
def soft_cap_kernel(x, cap, width, BLOCK: tl.constexpr):
    """Replaces `x` in place with cap * tanh(x / cap)."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = x + row * width + column
    mask = column < width
    tl.store(pointers, cap * tanh(tl.load(pointers, mask=mask, other=0.0) / cap), mask=mask)


@triton.jit
def sigmoid_gate_kernel(x, logits, width, BLOCK: tl.constexpr):
    """Multiplies `x` in place by the sigmoid of `logits`, which has the same shape."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = row * width + column
    mask = column < width
    result = times_sigmoid(tl.load(x + offsets, mask, 0.0).to(tl.float32), tl.load(logits + offsets, mask, 0.0))
    tl.store(x + offsets, result.to(x.dtype.element_ty), mask=mask)


@triton.jit
def squared_relu_kernel(product, out, width, BLOCK: tl.constexpr):
    """Writes relu(product) ** 2 to `out`."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(product + row * width + column, mask=column < width, other=0.0)
    tl.store(out + row * width + column, squared_relu(x).to(out.dtype.element_ty), mask=column < width)
