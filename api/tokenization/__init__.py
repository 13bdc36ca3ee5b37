"""Converts between text and token ids."""
