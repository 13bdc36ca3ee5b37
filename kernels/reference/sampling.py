"""Gumbel-max sampling in plain torch: each allowed token gets Gumbel noise, and the highest noisy score is chosen.

The noise depends only on a key and the token's id, so nothing else in the batch can change it.
"""

import torch
from torch import Tensor

_UINT32_MASK = 0xFFFFFFFF


def _hash32(x: Tensor) -> Tensor:
    """Hashes 32-bit values. It is a bijection, with the constants of Chris Wellons's public-domain `lowbias32`."""
    x = (x ^ x >> 16) * 0x7FEB352D & _UINT32_MASK
    x = (x ^ x >> 15) * 0x846CA68B & _UINT32_MASK
    return x ^ x >> 16


def gumbel_noise(key: int, tokens: Tensor) -> Tensor:
    """Returns float64 noise for each of the token ids in `tokens`, under a 64-bit `key`."""
    low_key = key & _UINT32_MASK
    high_key = (key >> 32) & _UINT32_MASK
    bits = _hash32(_hash32((tokens + low_key) & _UINT32_MASK) ^ high_key)
    uniform = (bits.double() + 0.5) / 2**32
    # Small uniforms give the large noise, where a float keeps all its precision.
    return -torch.log(-torch.log1p(-uniform))


def sample_token(logits: Tensor, key: int, temperature: float, top_k: float, top_p: float, min_p: float) -> int:
    """Samples one token from `logits` [vocabulary], or returns -1 if they have no finite maximum.

    Filters apply in the order top-k, top-p, min-p. Tokens with equal logits are kept or dropped together.
    """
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
