"""The choice of tiles and libraries: it follows the clock, and cannot change a bit."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter
from triton.runtime.errors import OutOfResources

from shoal.kernels.check.case import CaseSizes
from shoal.kernels.check.cases import all_cases
from shoal.kernels.cuda.backend import TritonBackend
from shoal.kernels.cuda.gemm import cublas
from shoal.kernels.cuda.gemm.matmul_runner import MatmulRunner
from shoal.kernels.cuda.runtime.target import INTERPRETER
from shoal.kernels.cuda.runtime.tuning import CheckingTuner, KernelVariants
from shoal.kernels.interface.lora import MAX_LORA_PARTS, LoraBatch
from shoal.kernels.interface.shapes import Heads

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, about masked elements

SMALL = CaseSizes(
    hidden_size=200,
    intermediate_size=72,
    vocab_size=64,
    heads=Heads(4, 1, 32),
    num_prefill_tokens=70,
    num_decode_seqs=9,
    context_len=100,
    num_experts=8,
    moe_intermediate_size=40,
)
SECONDS = {"reference": 5, "slow": 9, "fast": 2, "wrong": 1, "too large": 0}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


class Race:
    """An operation whose variants take the `SECONDS`, and all agree but the `wrong`."""

    def __init__(self, wrong=("wrong",), result=1.0):
        self.wrong = wrong
        self.result = result
        self.timed = []
        self.last = None

    def run(self, variant):
        if variant == "too large":
            raise OutOfResources(2, 1, "shared memory")
        self.last = variant
        return torch.tensor([self.result * (1 + (variant in self.wrong))])

    def time(self, work):
        work()
        self.timed.append(self.last)
        return SECONDS[self.last]

    def choose(self, device="chip", measured=None):
        variants = KernelVariants("reference", measured, ["too large", "wrong", "slow", "fast"])
        return CheckingTuner(device, self.time).choose("problem", variants, lambda: self.run)


def test_the_fastest_that_agrees_is_timed_once_for_each_chip_and_checked_at_every_start(tmp_path):
    assert (first := Race()).choose() == "fast"
    assert sorted(first.timed) == ["fast", "reference", "slow"]
    assert (again := Race()).choose() == "fast" and not again.timed
    assert (elsewhere := Race()).choose("another chip") == "fast" and elsewhere.timed
    assert Race(wrong=("wrong", "fast")).choose() == "reference"  # as after a new driver
    for path in tmp_path.rglob("*.txt"):
        path.write_bytes(b"\xff")
    assert Race().choose() == "fast"


def test_a_measured_variant_is_checked_but_not_timed():
    assert (race := Race()).choose(measured="slow") == "slow" and not race.timed
    assert Race().choose(measured="wrong") == "fast"


@pytest.mark.parametrize("result", [0.0, torch.inf])
def test_a_trial_that_could_not_fail_admits_no_variant(result):
    assert Race(result=result).choose(measured="wrong") == "reference"


def test_start_up_ends_with_a_warning_of_what_failed_and_no_trial_runs_after_it(caplog):
    tuner = CheckingTuner()
    assert tuner.choose("known", KernelVariants("reference", "wrong", ["fast"]), lambda: Race().run) == "fast"
    tuner.end_trials()
    assert "for known, wrong: its bits differ" in caplog.text
    assert tuner.choose("known", KernelVariants("reference", "fast"), pytest.fail) == "fast"
    assert tuner.choose("new", KernelVariants("reference", "fast"), pytest.fail) == "reference"


def settings():
    names = [f"allow_{kind}_reduced_precision_reduction{end}" for kind in ("bf16", "fp16") for end in ("", "_split_k")]
    return [getattr(torch.backends.cuda.matmul, name) for name in names], torch.backends.cuda.preferred_blas_library()


@pytest.fixture
def library_calls(monkeypatch):
    """Stands for cuBLAS. It adds in order only if it is told to and the outputs are even, as was seen on an H200."""
    calls = []
    preferred = ["cublas"]

    def prefer(library=None):
        preferred[0] = library or preferred[0]
        return preferred[0]

    def mm(x, weights, out_dtype=None, out=None):
        calls.append(len(x))
        whole = settings() == ([False] * 4, "cublaslt") and weights.shape[1] % 2 == 0
        halves = []
        for starts in np.array_split(np.arange(0, len(weights), 16), 1 if whole else 2):
            total = torch.zeros(len(x), weights.shape[1])
            for k in starts:
                total = (total + x[:, k : k + 16].double() @ weights[k : k + 16].double()).float()
            halves.append(total)
        result = sum(halves).to(out_dtype or x.dtype)
        return result if out is None else out.copy_(result)

    def addmm(before, x, weights, out_dtype, out):
        return torch.add(before, mm(x, weights, out_dtype), out=out)

    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", prefer)
    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(torch, "addmm", addmm)
    monkeypatch.setattr(MatmulRunner, "has_cublas", lambda self, x: True)
    return calls


def product(backend, operation, x, outputs, bias):
    generator = torch.Generator().manual_seed(1)
    matrix = backend.new_matrix(outputs, x.shape[1], bias=bias, gated=operation == "gated_linear")
    backend.fill(matrix, *(torch.randn(shape, generator=generator) / 9 for shape in (matrix.data.shape, outputs)))
    if operation != "linear_add":
        return getattr(backend, operation)(x, matrix)
    backend.linear_add(x, matrix, hidden := torch.ones(len(x), outputs))
    return hidden


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("operation", "outputs"), [("linear", 40), ("linear_add", 40), ("gated_linear", 80), ("linear", 41)]
)
def test_a_row_has_one_set_of_bits_at_every_row_count(library_calls, operation, outputs, bias):
    backend = TritonBackend(torch.float16, "cpu")
    backend.in_graph = True
    x = torch.randn(80, 200, generator=torch.Generator().manual_seed(0)).half()
    before = (settings(), torch.get_rng_state().tolist())
    whole = product(backend, operation, x, outputs, bias)
    # The trial, and then the product itself unless the library differed.
    assert library_calls == [80] * (1 if outputs % 2 else 2)
    assert [rejection.variant for rejection in backend.tuner.rejected] == ["cublas"] * (outputs % 2)
    for rows in (1, 17, 64):
        assert torch.equal(product(backend, operation, x[:rows], outputs, bias), whole[:rows])
    assert (settings(), torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize("operation", ["linear", "linear_add", "gated_linear"])
def test_the_trial_notices_a_split_of_the_inputs_in_the_smallest_product(library_calls, monkeypatch, operation):
    monkeypatch.setattr(cublas, "_REDUCTION_SETTINGS", ())
    backend = TritonBackend(torch.float16, "cpu")
    backend.in_graph = True
    product(backend, operation, torch.ones(65, 64).half(), 2, bias=False)
    assert [rejection.variant for rejection in backend.tuner.rejected] == ["cublas"]


def test_outside_a_graph_only_a_backend_that_is_not_deterministic_uses_cublas(library_calls):
    x = torch.ones(70, 64).half()
    product(TritonBackend(torch.float16, "cpu"), "linear", x, 16, bias=False)
    assert library_calls == []
    product(TritonBackend(torch.float16, "cpu", invariant=False), "linear", x, 16, bias=False)
    assert library_calls == [70]


def test_every_tile_that_may_be_timed_has_the_references_bits():
    timed = []
    tuner = CheckingTuner("chip", lambda work: timed.append(work) or 1.0)
    backend = TritonBackend(torch.float16, "cpu", target=replace(INTERPRETER, num_sms=78), tuner=tuner)
    for rows in (1, 32, 64, 128):
        product(backend, "gated_linear", torch.ones(rows, 600).half(), 140, bias=True)
    next(case for case in all_cases(SMALL) if case.name == "experts 9 rows").build(backend).run()
    assert len(timed) > 20 and tuner.rejected == []


@pytest.mark.parametrize("name", ["linear 1 rows", "experts 9 rows", "attention decode 9"])
def test_on_a_chip_whose_small_tiles_add_in_another_order_they_are_not_used(monkeypatch, name):
    case = next(case for case in all_cases(SMALL) if case.name == name)
    expected = case.build(TritonBackend(torch.float16, "cpu")).run()
    in_order = interpreter.InterpreterBuilder.create_dot

    def backwards_in_small_tiles(self, a, b, sums, *rest):
        if min(sums.data.shape[0], 64 if name.startswith("att") else sums.data.shape[1]) < 64:
            a = replace(a, data=a.data[:, ::-1])
            b = replace(b, data=b.data[::-1])
        return in_order(self, a, b, sums, *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", backwards_in_small_tiles)
    backend = TritonBackend(torch.float16, "cpu")
    actual = case.build(backend).run()
    assert backend.tuner.rejected
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_a_row_without_an_adapter_has_the_same_gate_in_a_step_with_adapters():
    backend = TritonBackend(torch.float16, "cpu")
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)).half()
    matrix = backend.new_matrix(64, 64, bias=True, gated=True)
    backend.fill(matrix, x[:1].T * x[1:2], x[2])
    nobody = torch.full((3,), -1, dtype=torch.int32)
    updates = LoraBatch(nobody, torch.zeros(1, 2 * MAX_LORA_PARTS).long(), torch.zeros(1).long(), [], 64, (32, 32))
    assert torch.equal(backend.adapted_gated_linear(x, matrix, updates), backend.gated_linear(x, matrix))
