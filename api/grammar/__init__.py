"""Turns a request's structured-output fields into llguidance grammars."""
