"""The small models that guess a large one's next tokens."""
