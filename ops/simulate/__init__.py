"""`shoal simulate` runs the real routing and scaling policies over replicas that only model their step times.

In the manual's comparison on two Zen 3 cores, the real p95 time between tokens at one request a second ranged from 55
to 80 ms over the five rounds. At 0.8 a second that fleet had two steady states: it settled on two replicas or on three,
with first tokens after 1.1 or 1.7 s.
"""
