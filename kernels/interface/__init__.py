"""The specification of `Backend`, in one module for each job, and the types that its operations take.

This file imports nothing, so that `shapes`, `quantization` and `page_selector` can be imported without torch.
"""
