"""Quantized weights: reading them as published, and choosing how each matrix is held."""
