"""`shoal simulate` runs the real routing and scaling policies over replicas that only model their step times."""
