"""Quantized weights on a GPU: their layout, and their products in dense layers and in experts.

A W8A8 product (`w8a8.py`) multiplies 8-bit weights by 8-bit activations on tensor cores. A weight-only product
(`weight_only.py`) unpacks the weights to 16 bits first. `layout.py` says which of the two a format takes.
"""
