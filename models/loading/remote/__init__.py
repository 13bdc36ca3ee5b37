"""Checkpoints on the Hugging Face hub or in an object store, of which a node fetches only the bytes that it reads."""
