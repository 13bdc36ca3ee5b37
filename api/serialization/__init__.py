"""Reads, validates and writes JSON bodies without blocking the event loop."""
