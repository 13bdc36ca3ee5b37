"""The cases for Qwen 4's gated residual and n-gram embedding."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.batch import IMAGE_PLACEHOLDER_TOKEN
from shoal.kernels.check.case import CaseSizes, CaseWorkload, KernelCase, new_state_batch, random_normal
from shoal.kernels.interface.ngram_embedding import NgramTable, NgramWeights
from shoal.kernels.interface.shapes import NgramShape

_NUM_STREAMS = 4
_RANK = 48
_EOS = 2


def gated_residual_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    """Yields one case for the gated residual, and one for the n-gram embedding."""
    size = sizes.hidden_size
    yield KernelCase("gated residual", partial(gated_residual_workload, num_tokens=sizes.num_decode_seqs, size=size))
    yield KernelCase("n-gram embedding", partial(ngram_workload, size=size))


def gated_residual_workload(backend: Backend, num_tokens: int, size: int) -> CaseWorkload:
    ops = backend.gated_residual_ops()
    streams = random_normal(backend, num_tokens, _NUM_STREAMS * size)
    weight = random_normal(backend, _NUM_STREAMS * size)
    logits = random_normal(backend, *streams.shape)
    product = 4 * random_normal(backend, num_tokens, _RANK + _NUM_STREAMS)
    result = random_normal(backend, num_tokens, size)

    def run() -> tuple[Tensor, ...]:
        normed = ops.normalize_streams(streams, weight, 1e-5, _NUM_STREAMS)
        updated = streams.clone()
        ops.add_to_streams(updated, result, product)
        mixed = ops.mix_streams(normed, logits, _NUM_STREAMS)
        return normed, ops.low_rank_silu(product, _RANK, _NUM_STREAMS), mixed, updated

    return CaseWorkload(run, 5 * streams.nbytes)


def ngram_workload(backend: Backend, size: int) -> CaseWorkload:
    """Returns lookups in a plain table and in an FP8 one, of which other ranks hold both ends, and then the sum.

    One sequence begins, one resumes within the convolution's reach of its start, and one decodes.
    """
    ops = backend.ngram_ops()
    shape = NgramShape(_NUM_STREAMS, size, ngram_size=3, taps=4)
    chunks = [(11, 11), (3, 4), (1, 40)]
    host, batch = new_state_batch(backend, chunks)
    num_tokens = len(host.positions)
    tokens = np.random.default_rng(0).integers(5, size=num_tokens, dtype=np.int32)
    tokens[3] = IMAGE_PLACEHOLDER_TOKEN
    batch.tokens = backend.upload(tokens)
    states = backend.new_states(2 * len(chunks), shape.state)
    states.copy_(random_normal(backend, *states.shape))
    states[:, shape.tokens_start :].abs_().round_()

    rows = random_normal(backend, 40, 24, dtype=backend.dtype)
    codes = (64 * random_normal(backend, *rows.shape)).abs().clamp(max=126).byte() | (rows < 0).byte() << 7
    hashing = ([2**60 + 1, 2**59 + 7, 12345], [11, 13, 17, 19], [0, 11, 24, 41])
    multipliers, head_sizes, head_offsets = (backend.upload(np.array(numbers, np.int64)) for numbers in hashing)
    table = partial(NgramTable, first_row=7, multipliers=multipliers, head_sizes=head_sizes, head_offsets=head_offsets)
    tables = [
        table(stored, scales, eos_token=_EOS, image_token=6)
        for stored, scales in ((rows, None), (codes, random_normal(backend, len(rows)) / 64))
    ]
    streams = random_normal(backend, num_tokens, shape.channels)
    product = random_normal(backend, num_tokens, shape.channels + size)
    key_norm, query_norm, conv_norm = random_normal(backend, 3, shape.channels)
    weights = NgramWeights(key_norm, query_norm, conv_norm, random_normal(backend, shape.taps, shape.channels), 1e-5)

    def run() -> tuple[Tensor, ...]:
        plain, dequantized = (ops.lookup_ngrams(each, shape, states, batch) for each in tables)
        ops.add_ngram_values(streams, product, weights, shape, states, batch)
        return ops.as_activation(plain), dequantized, streams, states

    return CaseWorkload(run, states.nbytes + 3 * streams.nbytes)
