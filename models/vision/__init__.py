"""Turns images into the features that replace their tokens. `decoding` and `geometry` need no torch."""
