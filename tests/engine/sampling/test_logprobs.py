"""The values that rows of logits report, by each of the ways in which they are computed."""

import pytest
import torch

from shoal.engine.sampling.logprobs import LOGPROB_FLOOR, LogprobQuery, compute_logprobs
from shoal.kernels.cpu.backend import CpuBackend
from shoal.kernels.reference.backend import ReferenceBackend

VOCAB = 3001
QUERIES = [
    LogprobQuery(),
    LogprobQuery(256),
    LogprobQuery(1000),
    LogprobQuery(VOCAB),
    LogprobQuery(3, (VOCAB - 1, 0, 7)),
    LogprobQuery(3, (5, 5, 2000)),
    LogprobQuery(600, (9,), as_logits=True),
    LogprobQuery(as_logits=True),
]


@pytest.mark.parametrize("backend_class", [CpuBackend, ReferenceBackend])
def test_a_token_has_the_same_bits_however_it_is_asked_for_and_in_any_batch(backend_class):
    backend = backend_class(torch.float32)
    generator = torch.Generator().manual_seed(0)
    logits = (torch.randn(len(QUERIES), VOCAB, generator=generator) * 2).round() / 3  # with ties, and 0.0 beside -0.0
    logits[3, 100:] = -torch.inf
    logits[4] -= 9  # a normalizer near zero has more precision than any logprob
    tokens = torch.arange(len(QUERIES), dtype=torch.int32)
    results = compute_logprobs(backend, logits, tokens, QUERIES)()
    for row, (query, result) in enumerate(zip(QUERIES, results, strict=True)):
        one = slice(row, row + 1)
        assert compute_logprobs(backend, logits[one], tokens[one], [query])() == [result]
        values, ids = backend.compute_logprobs(logits[one], tokens[one], VOCAB)
        ranked = ids[0, 1:].tolist()
        assert ranked == logits[row].sort(descending=True, stable=True).indices.tolist()
        exact = logits[row, ranked] if query.as_logits else values[0, 1:].clamp(min=LOGPROB_FLOOR)
        by_id = dict(zip(ranked, exact.tolist(), strict=True))
        assert (result.logprob, result.rank) == (by_id[row], ids[0, 0])
        assert result.top_logprobs == list(by_id.items())[: query.num_top]
        assert result.token_id_logprobs == [(token, by_id[token]) for token in query.token_ids]
