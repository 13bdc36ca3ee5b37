"""`shoal eval`: measures quality."""
