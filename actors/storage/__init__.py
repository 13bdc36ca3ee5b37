"""Keeps the fleet's state and files on disk, and copies files between nodes."""
