"""Guessing the next tokens, so that one step can confirm several. A guess never changes an output."""
