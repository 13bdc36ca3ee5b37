"""Architectures and checkpoints. `card`, `spec`, `hub`, `headers`, `manifest` and `names` import no torch."""
