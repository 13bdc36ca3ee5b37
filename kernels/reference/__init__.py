"""Plain torch: the specification of each operation, and what the fast versions are tested against."""
