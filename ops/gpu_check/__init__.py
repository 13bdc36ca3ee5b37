"""`make gpu-check`: checks the kernels, every family and every feature on one GPU, and times whole steps."""

from shoal.ops.seeded.large import seeded_checkpoint

__all__ = ["seeded_checkpoint"]
