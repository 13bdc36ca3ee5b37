"""Turns logits into tokens: logits processors, grammars and the sampler."""
