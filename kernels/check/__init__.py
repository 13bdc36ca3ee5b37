"""`python -m shoal.kernels.check`: runs each CUDA kernel against its reference, or with no GPU compiles it."""
