"""Runs one rank's part of the model on its device, and owns the KV tensors."""
