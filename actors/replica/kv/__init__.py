"""Moves KV pages into and out of an engine's cache: from other replicas, and to and from KV stores."""
