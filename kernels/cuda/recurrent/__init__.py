"""Recurrent layers on CUDA: Mamba-2 and the gated delta rule."""
