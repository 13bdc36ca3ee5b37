"""The controller's saved state: its files, which model each folder belongs to, and their repair."""
