"""The inference engine: it takes requests, and schedules and runs the steps that produce their tokens.

`request`, `sequence`, `cache`, `scheduler` and `step` import no torch.
"""
