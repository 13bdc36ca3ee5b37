"""DeepSeek-V4's attention in Triton. This has not run on a GPU."""
