"""Model architectures and checkpoints.

`config`, `spec`, `shard` and, under `loading`, `hub`, `headers`, `manifest` and `names` import no torch.
"""
