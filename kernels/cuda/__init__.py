"""The CUDA backend. Only `gpu.py` and FlashInfer need a GPU; the rest also runs in Triton's interpreter."""
