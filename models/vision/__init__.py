"""Images: from their bytes to the rows that stand for them. Only `tower` and `packed` need torch."""
