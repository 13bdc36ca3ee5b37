"""`shoal bench`: load from guidellm on a running fleet, and what it says about the size that the fleet needs."""
