"""Architectures and checkpoints. `card`, `spec`, `hub` and `headers` import no torch."""
