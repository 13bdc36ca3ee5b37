"""A logits processor: `shoal serve MODEL --logits-processors no_echo=examples/logits_processors.py:NoRepeatedNgram`.

A request then chooses it with {"logits_processors": [{"name": "no_echo", "args": {"size": 3}}]}.
"""

import math

from torch import Tensor


class NoRepeatedNgram:
    """Bans each token that would repeat a run of `size` tokens that the output already has."""

    def __init__(self, size: int = 3) -> None:
        if not isinstance(size, int) or size < 1:
            raise ValueError("size must be a whole number from 1 up")
        self._size = size

    def __call__(self, prompt: list[int], output: list[int], logits: Tensor) -> None:
        prefix_length = self._size - 1
        tail = output[len(output) - prefix_length :]
        banned = [
            output[i + prefix_length]
            for i in range(len(output) - prefix_length)
            if output[i : i + prefix_length] == tail
        ]
        logits[banned] = -math.inf
