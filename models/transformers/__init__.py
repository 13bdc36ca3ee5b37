"""Models that the native decoder does not describe. transformers runs them, on our kernels and our cache."""
