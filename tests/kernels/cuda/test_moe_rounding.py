"""The bound on the experts' kernels in bfloat16, which the interpreter cannot multiply and plain torch emulates.

On an H200, the int4 and adapter cases each had one value in 262,144 beyond 0.03 * (1 + |value|) of a reference that
kept float32 between the products. Rounding alone does that, in sums whose terms cancel.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

from shoal.kernels.check.case import LLAMA_8B, KernelCase
from shoal.kernels.check.cases.moe import moe_workload
from shoal.kernels.check.run_on_gpu import compare_with_reference
from shoal.kernels.cuda.backend import TritonBackend
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.reference.backend import ReferenceBackend, _gate
from shoal.kernels.reference.lora import lora_expand
from tests.support.marks import exhaustive

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, about masked elements

INT4 = QuantFormat("int4", 32, narrow=True, scale_dtype="bfloat16")
OPTIONS = {"int4": {"formats": (INT4, INT4), "biased": True}, "adapters": {"adapted": True}}

# Weights are scaled by their inputs, so this gives as many values as the real sizes, with the same distribution.
NARROW = replace(LLAMA_8B, hidden_size=256, moe_intermediate_size=128, num_decode_seqs=1024)
SMALL = replace(LLAMA_8B, hidden_size=128, moe_intermediate_size=64, num_decode_seqs=16, num_experts=6)


class Emulated(ReferenceBackend):
    """Computes the experts in plain torch, and rounds wherever the Triton kernels do."""

    sum_error = 1e-5  # of a float32 sum on tensor cores, relative to a typical sum: 256 steps that each truncate

    def activation_of(self, sums):
        return (sums + self.sum_error * sums.std() * torch.randn_like(sums)).to(self.dtype).float()

    def update(self, site, x, adapters, expert):
        return lora_expand(site, lambda tokens, a: self.activation_of(x[tokens] @ a.T), adapters, expert)

    def experts(self, x, slots, pool, cells, first, out=None):
        return self.adapted_experts(x, slots, pool, cells, first, out, None)

    def adapted_experts(self, x, slots, pool, cells, first, out, updates):
        out = x.new_zeros(*slots.shape, pool.width)
        for nth, cell in enumerate(cells.tolist()):
            rows, choices = torch.where(slots == first + nth)
            if cell < 0 or not len(rows):
                continue
            gate_up, down = self._expert_matrices(pool, cell)
            inputs = x[rows].float()
            product = self._product(inputs, gate_up)
            if updates:
                whose = (updates.down.rows[rows], int(updates.experts[nth]))
                product += self.update(updates.gate_up, inputs, *whose)
            inner = self.activation_of(_gate(product, pool.gate))
            result = self.activation_of(self._product(inner, down))
            if updates:
                result += self.update(updates.down, inner, *whose)
            out[rows, choices] = result.to(self.dtype)
        return out.flatten(1)


class Unrounded(Emulated):
    """Keeps float32 until an expert's result is stored."""

    def activation_of(self, sums):
        return sums


def seeded_case(name, sizes, seed=0):
    def setup(backend):
        torch.manual_seed(seed)
        return moe_workload(backend, sizes.num_decode_seqs, sizes, **OPTIONS[name])

    return KernelCase(name, setup)


def test_the_emulation_and_the_reference_round_where_the_kernels_do():
    """It has no quantized case, since the GPU's layout rounds a product's inputs even for `Unrounded`."""
    case = seeded_case("adapters", SMALL)
    kernels = case.build(TritonBackend(torch.float16, "cpu")).run()
    emulated = Emulated(torch.float16)
    emulated.sum_error = 0

    def distance(backend):
        return (case.build(backend).run() - kernels).abs().mean()

    unrounded = distance(Unrounded(torch.float16))
    assert distance(emulated) < unrounded / 5
    assert distance(ReferenceBackend(torch.float16)) < unrounded / 5


@pytest.mark.parametrize("name", OPTIONS)
def test_rounding_alone_takes_a_few_sums_that_cancel_beyond_a_bound_on_the_sum(name):
    seeds = range(6)
    strays = 0
    for seed in seeds:
        case = seeded_case(name, NARROW, seed)
        unrounded = case.build(Unrounded(torch.bfloat16))
        expected = unrounded.run()
        errors = (case.build(Emulated(torch.bfloat16)).run() - expected).abs()
        beyond = errors > 0.03 * (1 + expected.abs())
        assert (expected[beyond].abs() < unrounded.term_sizes()[beyond] / 4).all()
        strays += int(beyond.sum())
    assert 0 < strays < 5 * len(seeds)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("sizes", "seeds"), [pytest.param(NARROW, 3, id="narrow"), exhaustive(LLAMA_8B, 1, id="real")])
@pytest.mark.timeout(1800)
def test_correct_rounding_passes_the_comparison(name, sizes, seeds):
    for seed in range(seeds):
        ours, _ = compare_with_reference(seeded_case(name, sizes, seed), Emulated(torch.bfloat16))
        assert ours.run().numel() == 262_144


class TooLarge(Emulated):
    """Gives results that are 2% too large, which a bound of 3% of the sum would allow."""

    def combine(self, results, slots, weights):
        return super().combine(results, slots, weights) * 1.02


class LosesAnInput(Emulated):
    def adapted_experts(self, x, *rest):
        return super().adapted_experts(x.index_fill(1, torch.tensor([0]), 0), *rest)


class LosesOneValue(Emulated):
    def combine(self, results, slots, weights):
        sums = super().combine(results, slots, weights)
        sums.view(-1)[(sums.abs() - 0.25).abs().argmin()] = 0
        return sums


class GivesNan(Emulated):
    def combine(self, results, slots, weights):
        sums = super().combine(results, slots, weights)
        sums[-1, -1] = torch.nan
        return sums


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("faulty", [TooLarge, LosesAnInput, LosesOneValue, GivesNan])
def test_a_small_fault_fails_the_comparison(name, faulty):
    with pytest.raises(AssertionError, match="each value's bound"):
        compare_with_reference(seeded_case(name, NARROW), faulty(torch.bfloat16))


@pytest.mark.parametrize("name", OPTIONS)
def test_the_kernels_pass_but_not_with_the_wrong_weights(name):
    class WrongCells(TritonBackend):
        def adapted_experts(self, x, slots, pool, cells, *rest):
            return super().adapted_experts(x, slots, pool, torch.where(cells == 0, 1, cells), *rest)

    check = partial(compare_with_reference, seeded_case(name, SMALL))
    check(TritonBackend(torch.float16, "cpu"))
    with pytest.raises(AssertionError, match="each value's bound"):
        check(WrongCells(torch.float16, "cpu"))
