"""Checkpoints with seeded random weights, for checks, benchmarks and tests. They need transformers."""
