"""Qwen 4's gated residual and n-gram embedding. They are tested in the interpreter, and have not run on a GPU."""
