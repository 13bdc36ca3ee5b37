"""Plain torch that holds quantized weights and rounds as the CUDA kernels do. It is fast enough for a real model."""

import torch

from shoal.kernels.cuda.quantized.layout import PlanarLayout
from shoal.kernels.reference.backend import ReferenceBackend


class _HopperLayout(PlanarLayout):
    def sum_w8a8_terms(self, x, weight, activation_format):
        """Hopper's FP8 units add 32 terms at a time, and truncate the running sum to about 14 bits."""
        if activation_format != ("fp8", 0):  # int8 sums are exact, and those of groups go on in float32
            return super().sum_w8a8_terms(x, weight, activation_format)
        sums = x.new_zeros(len(x), len(weight))
        for left, right in zip(x.split(32, 1), weight.split(32, 1), strict=True):
            sums.addmm_(left, right.T).view(torch.int32).bitwise_and_(-1 << 10)
        return sums


class GpuRoundingBackend(ReferenceBackend):
    extras = ReferenceBackend.ALL_EXTRAS

    def __init__(self, dtype):
        super().__init__(dtype)
        self.quant_layout = _HopperLayout(dtype)

    def quant_format_for(self, kind, inputs, sensitivity):
        return self.quant_layout.format_for(kind, inputs, sensitivity)

    def linear(self, x, matrix):
        return super().linear(x.to(self.dtype), matrix)
