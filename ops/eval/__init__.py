"""`shoal eval` measures quality: lm-eval's tasks on a fleet, and the long-context methods in this process."""
