"""The modules that a decoder is built from."""
