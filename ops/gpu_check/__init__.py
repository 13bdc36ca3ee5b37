"""`make gpu-check`: checks the kernels, every family and every feature on one GPU, and times whole steps."""
