"""The parts of a layer that only Gemma 4 has."""
