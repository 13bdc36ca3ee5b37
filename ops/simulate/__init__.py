"""`shoal simulate`: the real policies, over replicas that are only a model of what their steps cost."""
