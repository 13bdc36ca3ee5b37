"""The transformers backend, for models that the native decoder does not describe.

transformers' own code runs them, on Shoal's kernels and paged cache.
"""
