"""A recurrent layer in plain torch, one token at a time."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.batch import Batch
from shoal.kernels.interface.recurrent import KimiDeltaInputs, RecurrentWeights
from shoal.kernels.interface.shapes import RecurrentLayerShape


def recurrent_scan(
    product: Tensor, weights: RecurrentWeights, shape: RecurrentLayerShape, states: Tensor, batch: Batch[Tensor]
) -> Tensor:
    """Returns the heads' outputs [tokens, heads, value size] before the gate, and saves the states that `batch` names.

    A page of `states` holds the state [heads, key size, value size], and then the convolution's last inputs.
    """
    gates_end = shape.conv_channels + shape.intermediate_size
    conv_inputs, _, scalars = product.float().tensor_split([shape.conv_channels, gates_end], dim=1)
    steps = functional.softplus(scalars[:, : shape.heads] + weights.step_bias).clamp(*shape.step_limits)
    strengths = scalars[:, shape.heads :].sigmoid() if shape.delta else steps
    decays = (-steps * weights.rates).exp()[:, :, None]
    return _scan(conv_inputs, decays, strengths, weights, shape, states, batch)


def kimi_delta_scan(
    inputs: KimiDeltaInputs, weights: RecurrentWeights, shape: RecurrentLayerShape, states: Tensor, batch: Batch[Tensor]
) -> Tensor:
    """Returns what `recurrent_scan` does, for Kimi delta attention."""
    steps = (inputs.steps + weights.step_bias).unflatten(1, (shape.heads, shape.key))
    decays = (shape.min_log_decay * (steps * weights.rates[:, None]).sigmoid()).exp()
    weights = replace(weights, skips=torch.zeros_like(weights.skips))
    return _scan(inputs.qkv, decays, inputs.strengths.sigmoid(), weights, shape, states, batch)


def _scan(
    conv_inputs: Tensor,
    decays: Tensor,
    strengths: Tensor,
    weights: RecurrentWeights,
    shape: RecurrentLayerShape,
    states: Tensor,
    batch: Batch[Tensor],
) -> Tensor:
    """Runs the convolution and the recurrence. `decays` is [tokens, heads, 1 or key size]."""
    out = conv_inputs.new_empty(len(conv_inputs), shape.heads, shape.value)
    slots = batch.slots.tolist()
    for sequence, (first, stop) in enumerate(itertools.pairwise(batch.query_starts.tolist())):
        page = states[batch.pages[batch.page_starts[sequence]]]
        if not batch.positions[first]:
            page = torch.zeros_like(page)
        state, conv_state = page.tensor_split([shape.intermediate_size * shape.key])
        state = state.view(shape.heads, shape.key, -1)
        conv_state = conv_state.view(-1, shape.conv_channels)
        for token in range(first, stop):
            window = torch.cat([conv_state, conv_inputs[token, None]])
            conv_state = window[1:]
            q, k, v = _split_heads(functional.silu((window * weights.taps).sum(0) + weights.tap_bias), shape)
            state = state * decays[token, :, :, None]
            update = v - (state * k).sum(1) if shape.delta else v
            state = state + k * (update * strengths[token, :, None])[:, None]
            out[token] = (state * q).sum(1) + weights.skips[:, None] * v
            if slots[token] >= 0:
                states[slots[token]] = torch.cat([state.flatten(), conv_state.flatten()])
    return out


def _split_heads(conv_output: Tensor, shape: RecurrentLayerShape) -> tuple[Tensor, Tensor, Tensor]:
    """Returns one token's queries and keys [heads, key size, 1], and its values [heads, value size]."""
    qk, v = conv_output.tensor_split([-shape.intermediate_size])
    qk = qk.view(2, shape.groups, shape.key, 1).repeat_interleave(shape.heads // shape.groups, 1)
    if shape.delta:
        q, k = qk * (qk.square().sum(2, keepdim=True) + 1e-6).rsqrt()
        q = q * shape.key**-0.5
    else:
        q, k = qk
    return q, k, v.view(shape.heads, -1)
