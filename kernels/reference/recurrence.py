"""A recurrent layer in plain torch, one row at a time."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.backend import RecurrentWeights
from shoal.kernels.batch import Batch
from shoal.kernels.interface.shapes import RecurrentLayerShape


def recurrent_scan(
    product: Tensor, own: RecurrentWeights, rule: RecurrentLayerShape, states: Tensor, batch: Batch[Tensor]
) -> Tensor:
    """Gives the heads' results [rows, heads, value], before the gate. A page is the state [heads, key, value], and then
    the convolution's last inputs."""
    inputs, _, rest = product.float().tensor_split(
        [rule.conv_channels, rule.conv_channels + rule.intermediate_size], dim=1
    )
    steps = functional.softplus(rest[:, : rule.heads] + own.step_bias).clamp(*rule.step_limits)
    strengths = rest[:, rule.heads :].sigmoid() if rule.delta else steps
    out, slots = product.new_empty(len(product), rule.heads, rule.value), batch.slots.tolist()
    for sequence, (first, stop) in enumerate(itertools.pairwise(batch.query_starts.tolist())):
        page = states[batch.pages[batch.page_starts[sequence]]]
        state, tail = (page if batch.positions[first] else torch.zeros_like(page)).tensor_split(
            [rule.intermediate_size * rule.key]
        )
        state, tail = state.view(rule.heads, rule.key, -1), tail.view(-1, rule.conv_channels)
        for row in range(first, stop):
            window = torch.cat([tail, inputs[row, None]])
            q, k, v = _heads(functional.silu((window * own.taps).sum(0) + own.tap_bias), rule)
            state, tail = state * (-steps[row] * own.rates).exp()[:, None, None], window[1:]
            change = (v - (state * k).sum(1) if rule.delta else v) * strengths[row, :, None]
            state = state + k * change[:, None]
            out[row] = (state * q).sum(1) + own.skips[:, None] * v
            if slots[row] >= 0:
                states[slots[row]] = torch.cat([state.flatten(), tail.flatten()])
    return out


def _heads(mixed: Tensor, rule: RecurrentLayerShape) -> tuple[Tensor, Tensor, Tensor]:
    """Queries and keys [heads, key, 1], and values [heads, value]."""
    both, v = mixed.tensor_split([-rule.intermediate_size])
    both = both.view(2, rule.groups, rule.key, 1).repeat_interleave(rule.heads // rule.groups, 1)
    q, k = both * (both.square().sum(2, keepdim=True) + 1e-6).rsqrt() if rule.delta else both
    return q * rule.key**-0.5 if rule.delta else q, k, v.view(rule.heads, -1)
