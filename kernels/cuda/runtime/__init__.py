"""How Triton kernels are launched and tuned, and what they know of the GPU."""
