"""Connects the ranks of a replica, and keeps them running the same steps."""
