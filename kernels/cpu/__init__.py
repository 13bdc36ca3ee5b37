"""The CPU backend: C++ kernels in `csrc/`, recorded once and replayed as one native call a step."""
