"""Requests in, tokens out. `request`, `sequence`, `cache`, `scheduler` and `step` import no torch."""
