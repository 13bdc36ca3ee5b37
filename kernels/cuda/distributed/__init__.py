"""Tensor-parallel sums and expert dispatch between GPUs."""
