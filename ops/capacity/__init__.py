"""`shoal bench`: sends load to a running fleet with guidellm, and estimates the replicas that it needs."""
