"""`shoal check`, which says whether and how a model would be served. It starts no Ray and reads no weights."""
