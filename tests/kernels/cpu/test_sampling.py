import itertools
import random

import pytest
import torch

from shoal.engine.sampling.sampler import noise_key
from shoal.kernels.cpu.backend import CpuBackend
from shoal.kernels.cpu.native import supported_isas
from shoal.kernels.reference.backend import ReferenceBackend


@pytest.fixture(params=supported_isas())
def cpu(request):
    torch.manual_seed(0)
    return CpuBackend(torch.float32, request.param)


@pytest.mark.parametrize("vocab", [5, 1003, 49152])
def test_every_mix_of_filters_picks_the_reference_token(cpu, vocab):
    mixes = list(itertools.product([0, 0.05, 0.7, 1, 5], [0, 1, 3, 400], [0, 0.3, 0.95, 1], [0, 0.05, 1]))
    settings = torch.tensor(mixes)
    logits = torch.randn(len(mixes), vocab) * 3
    logits[::2] = logits[::2].round()  # ties, and exact zeros
    logits[::3, 1] = -torch.inf
    logits[::5] -= logits[::5].amax(1, keepdim=True)
    keys = torch.tensor([random.Random(i).getrandbits(64) - 2**63 for i in range(len(mixes))])
    assert torch.equal(
        cpu.sample(logits, settings, keys), ReferenceBackend(torch.float32).sample(logits, settings, keys)
    )


@pytest.mark.parametrize("varied", range(3), ids=["seed", "choice", "position"])
def test_draws_follow_the_softmax(varied):
    draws, logits = 40_000, torch.linspace(-3, 2, 37)
    keys = torch.tensor([noise_key(*(i if part == varied else 7 for part in range(3))) for i in range(draws)])
    settings = torch.tensor([0.8, 0, 1, 0]).expand(draws, 4)
    tokens = CpuBackend(torch.float32).sample(logits.expand(draws, -1), settings, keys)
    expected = (logits / 0.8).softmax(0) * draws
    chi_square = ((tokens.bincount(minlength=37) - expected) ** 2 / expected).sum()
    assert chi_square < 68  # the 99.9th percentile for 36 degrees of freedom


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_broken_row_gives_minus_one_and_spares_the_others(cpu, temperature):
    logits = torch.zeros(4, 50)
    logits[0, 49] = torch.nan
    logits[1, 3] = torch.inf
    logits[2] = -torch.inf
    logits[3, 20] = 99
    settings = torch.tensor([temperature, 0, 0.9, 0]).expand(4, 4)
    assert cpu.sample(logits, settings, torch.arange(4)).tolist() == [-1, -1, -1, 20]


@pytest.mark.parametrize(("vocab", "alternatives"), [(49157, 0), (49157, 20), (7, 7)])
def test_logprobs_with_ties(cpu, vocab, alternatives):
    logits, tokens = (torch.randn(9, vocab) * 4).round(), torch.randint(vocab, (9,), dtype=torch.int32)
    logits[0, 3:] = -torch.inf
    expected = ReferenceBackend(torch.float32).compute_logprobs(logits, tokens, alternatives)
    torch.testing.assert_close(cpu.compute_logprobs(logits, tokens, alternatives), expected, atol=1e-4, rtol=0)
