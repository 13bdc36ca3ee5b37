"""Tracks which KV pages hold which tokens: the prefix cache, page allocation and loads from outside the engine."""
