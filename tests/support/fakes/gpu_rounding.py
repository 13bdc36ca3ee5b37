"""Plain torch that holds quantized weights and rounds as the CUDA kernels do. It is fast enough for a real model."""

from shoal.kernels.cuda.quantized.layout import PlanarLayout
from shoal.kernels.reference.backend import ReferenceBackend


class GpuRoundingBackend(ReferenceBackend):
    extras = ReferenceBackend.ALL_EXTRAS

    def __init__(self, dtype):
        super().__init__(dtype)
        self.quant_layout = PlanarLayout(dtype)

    def quant_format_for(self, kind, inputs, sensitivity):
        return self.quant_layout.format_for(kind, inputs, sensitivity)

    def linear(self, x, matrix):
        return super().linear(x.to(self.dtype), matrix)
