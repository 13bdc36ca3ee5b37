"""Triton kernels for sparse attention, KV offload, Blend and ReRoPE."""
