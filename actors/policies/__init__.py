"""Decisions as pure functions of a snapshot. Nothing here imports Ray."""
