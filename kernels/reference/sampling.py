"""Sampling as a race: each allowed token gets Gumbel noise, and the highest noisy score wins.

The noise is a function of a key and the token's id alone, so nothing else in the batch can move it.
"""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """A bijection on 32 bits, with the constants of Chris Wellons's public-domain `lowbias32`."""
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * 0x846CA68B & _WORD
    return x ^ x >> 16


def gumbel_noise(key: int, tokens: Tensor) -> Tensor:
    bits = _mix(_mix(tokens + (key & _WORD) & _WORD) ^ (key >> 32 & _WORD))
    uniform = (bits.double() + 0.5) / 2**32
    # Small uniforms give the large noise, where a float keeps all its precision.
    return -torch.log(-torch.log1p(-uniform))


def sample_token(logits: Tensor, key: int, temperature: float, top_k: float, top_p: float, min_p: float) -> int:
    """Filters apply in the order top-k, top-p, min-p. Tokens with equal logits stay or go together."""
    if not logits.max().isfinite():
        return -1
    if temperature == 0:
        return int(logits.argmax())
    scores = (logits.double() - logits.max()) / temperature
    if 0 < top_k < len(scores):
        scores[scores < scores.topk(int(top_k)).values[-1]] = -torch.inf
    if top_p < 1:
        ranked = scores.sort(descending=True).values
        kept = int((ranked.softmax(0).cumsum(0) < top_p).sum()) + 1
        scores[scores < ranked[:kept][-1]] = -torch.inf
    scores[scores.exp() < min_p] = -torch.inf
    return int((scores + gumbel_noise(key, torch.arange(len(scores), device=scores.device))).argmax())
