"""Turns the engine's outputs into text, logprobs and OpenAI's replies."""
