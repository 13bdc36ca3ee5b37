"""Block-sparse attention in Triton. These kernels are tested in the interpreter, and have not run on a GPU."""
