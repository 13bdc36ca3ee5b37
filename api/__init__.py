"""Converts request bodies to engine requests, and the engines' outputs to replies."""
