"""Shoal's settings. `engine.py` has plain dataclasses for every layer, and `settings.py` adds validation."""
