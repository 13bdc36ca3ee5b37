"""The fleet's decisions, as functions of a snapshot. Nothing here imports Ray, so all of it is tested without Ray."""
