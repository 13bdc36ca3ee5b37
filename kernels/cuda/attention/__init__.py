"""Paged attention on CUDA, in Triton or through FlashInfer, and DeepSeek's indexer."""
