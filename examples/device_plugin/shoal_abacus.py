"""A device for Shoal in a package of its own: `pip install .`, then `shoal serve MODEL --device abacus`.

A real one would name its own torch device, such as "npu", and Ray's resource for it, such as "NPU".
"""

import torch

import shoal


class Abacus(shoal.ReferenceBackend):
    """Plain torch on the CPU, with a memory limit and one kernel replaced."""

    collectives = "gloo"
    # The overrides below suit every model. A backend with its own cache layout, matrix products or graphs lists only
    # the features that its code handles, as in `extras = frozenset({"encoders", "quantized weights"})`.
    extras = shoal.ReferenceBackend.ALL_EXTRAS

    def free_memory(self):
        return min(super().free_memory(), 4 << 30)

    def rms_norm(self, hidden, weight, eps):
        return torch.nn.functional.rms_norm(hidden, weight.shape, weight, eps)


DEVICE = shoal.Device(open=lambda config, model: Abacus(model.dtype, "cpu"), ray_resource=None)
