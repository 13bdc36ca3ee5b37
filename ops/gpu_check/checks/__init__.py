"""The GPU checks themselves, one module for each group."""
