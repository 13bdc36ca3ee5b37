"""The models, step shapes and hardware limits that the timed checks use."""
