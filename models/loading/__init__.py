"""Finds a checkpoint's files, reads their tensors, and loads one rank's shard of them."""
