"""Makes Triton's interpreter faster, and its products as regular as a GPU's."""

import dataclasses
import functools

import numpy as np
import torch
from triton.runtime import interpreter

# It would patch the language anew at each call of a helper, and work out overflow checks that only debugging reads.
_patch_once = functools.cache(interpreter._patch_lang)


def _call_helper(self, *arguments, **options):
    _patch_once(self.fn)
    return self.rewrite()(*arguments, **options)


def _values(operand):
    if operand.dtype.is_fp8():  # the interpreter holds its bytes
        return torch.tensor(np.ascontiguousarray(operand.data)).view(torch.float8_e4m3fn).double().numpy()
    return operand.data.astype(np.float64)


def _dot_in_order(self, a, b, sums, *_):
    """Adds the terms in order, 16 at a time, as tensor cores do. BLAS would round a row by its place in the tile."""
    left = _values(a).reshape(len(a.data), -1, 16).transpose(1, 0, 2)
    right = _values(b).reshape(-1, 16, b.data.shape[1])
    total = sums.data
    for part in left @ right:
        total = (total + part).astype(sums.data.dtype)
    return interpreter.TensorHandle(total, sums.dtype.scalar)


def emulate_tensor_cores():
    interpreter.InterpreterBuilder.create_dot = _dot_in_order


def speed_up_interpreter():
    """Spares it work that changes no result, which is about half of its time."""
    interpreter.InterpretedFunction.__call__ = _call_helper
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
