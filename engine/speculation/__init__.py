"""Speculative decoding: drafts the next tokens, so that one step can verify several. It never changes an output."""
