"""Shoal and its peers on the same workloads and the same machine: `python -m shoal.ops.bench`."""
