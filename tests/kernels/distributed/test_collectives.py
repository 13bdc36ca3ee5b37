"""Sums, gathers and all-to-alls between up to four ranks over gloo. `collective_cases.py` has the assertions."""

from types import SimpleNamespace

import pytest
import torch

from shoal.configs.errors import StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.cuda.distributed import deep_ep
from shoal.kernels.distributed.token_dispatcher import RoutedTokens
from shoal.kernels.interface.shapes import DispatchShape
from tests.support.harness import collective_cases
from tests.support.harness.gloo_group import GlooGroupProcesses
from tests.support.harness.rank_processes import RankProcesses
from tests.support.models.checkpoints import TINY_VOCAB, logprobs_of, oracle_logprobs


@pytest.fixture(scope="module")
def group():
    processes = GlooGroupProcesses(4)
    yield processes
    processes.close()


@pytest.mark.parametrize(
    ("hosts", "dtype", "max_share"),
    [
        ("abcd", torch.bfloat16, 1 / 4),
        ("abcd", torch.float16, 1 / 4),
        ("abcd", torch.float32, 1 / 2),
        ("ab", torch.bfloat16, 1 / 2),
    ],
    ids=str,
)
def test_a_sum_has_rank_orders_bits_and_moves_a_share_of_the_bytes_of_gathering_float32(group, hosts, dtype, max_share):
    group.run(collective_cases.sum_and_count, dtype, max_share, hosts=hosts)


@pytest.mark.parametrize("hosts", ["ab", "abc", "abcd"])
def test_a_row_has_the_same_sum_in_any_batch_and_only_rounded_sums_lose_bits(group, hosts):
    group.run(collective_cases.sum_any_rows, torch.bfloat16, hosts=hosts)


def test_a_float16_models_sums_may_pass_the_largest_float16(group):
    group.run(collective_cases.sum_beyond_float16)


def test_a_backend_that_is_not_invariant_gets_the_sum_in_some_order(group):
    group.run(collective_cases.sum_in_any_order)


@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_cpus_sum_in_float32_wherever_their_ranks_are(group, hosts):
    group.run(collective_cases.sum_on_cpus, hosts=hosts)


def test_a_model_rounds_its_layers_outputs_and_not_its_embeddings(seeded):
    folder, oracle = seeded("llama", num_hidden_layers=2)
    request = Request("r", list(range(30)), SamplingParams(max_tokens=4, seed=0, logprobs=0))
    sizes = {"max_num_batched_tokens": 32, "max_num_seqs": 2, "max_model_len": 64}
    with RankProcesses(
        folder, make_backend=collective_cases.RoundingAccelerator, tensor_parallel_size=3, **sizes
    ) as ranks:
        outputs = ranks.run(request)["r"]
        transfer_dtypes = ranks.call("ask", collective_cases.transferred_dtypes)[0]
    assert transfer_dtypes[-5:] == [torch.float32] + 4 * [torch.float16]
    expected = oracle_logprobs(oracle, request.prompt + [output.token for output in outputs], TINY_VOCAB)
    torch.testing.assert_close(logprobs_of(outputs), expected[-4:], atol=2e-2, rtol=0)


def test_only_the_first_rank_receives_the_logits(group):
    group.run(collective_cases.gather_columns)


@pytest.mark.parametrize(("hosts", "dtype"), [("aaaa", torch.float16), ("aa", torch.float16), ("aaa", torch.float32)])
def test_small_sums_go_through_symmetric_memory_with_the_bits_of_large_ones(group, hosts, dtype):
    group.run(collective_cases.sum_through_symmetric_memory, dtype, hosts=hosts)


@pytest.mark.parametrize(
    "fault", [None, "identify", "shared GPU", "allocate", "rendezvous", "other memory", "stale reads"]
)
def test_every_rank_falls_back_if_symmetric_memory_fails_on_one(group, fault):
    group.run(collective_cases.fall_back, fault)


@pytest.mark.parametrize(
    ("slots", "rows", "share", "skewed"),
    [(8, 4096, 1, True), (8, 37, 3, False), (2, 37, 2, True), (1, 5, 1, False), (8, 1, 4, True), (8, 0, 1, True)],
)
def test_the_all_to_all_gives_the_bits_of_one_rank_in_a_graph_and_out_of_it(group, slots, rows, share, skewed):
    group.run(collective_cases.dispatch, slots, rows, share, skewed)


@pytest.mark.parametrize(("name", "max_slots"), [("EPBuffer", 512), ("ElasticBuffer", 256)])
def test_deep_ep_is_found_under_either_name_with_that_versions_limit(monkeypatch, name, max_slots):
    capacities = []

    def dispatch(x, num_max_tokens_per_rank, **_):
        capacities.append(num_max_tokens_per_rank)
        return [None] * 5

    monkeypatch.setattr(deep_ep.dist, "all_reduce", lambda *_, **__: None)
    library = SimpleNamespace(topk_idx_t=torch.int64, **{name: lambda *_, **__: SimpleNamespace(dispatch=dispatch)})
    backend = SimpleNamespace(device="cpu", in_graph=True)
    peers = SimpleNamespace(rank_in_group=0, world_size=2, group=None)
    dispatcher = deep_ep.DeepEpDispatcher(backend, peers, DispatchShape(4096, 256, 2, max_slots), library)
    for rows in (3, 576, 2304, 4096):
        next(
            dispatcher.dispatch_and_combine(
                RoutedTokens(torch.zeros(rows, 256), torch.zeros(rows, 2), torch.zeros(rows, 2), rows), None
            )
        )
    assert capacities == [4, 1024, 4096, 4096]
    with pytest.raises(StartupError, match=f"up to {max_slots} experts on a rank"):
        deep_ep.DeepEpDispatcher(backend, peers, DispatchShape(4096, 256, 2, max_slots + 1), library)


def test_a_deep_ep_with_neither_buffer_is_refused(monkeypatch):
    monkeypatch.setattr(deep_ep.importlib, "import_module", lambda _: SimpleNamespace(__version__="1.2.1"))
    with pytest.raises(StartupError, match=r"version 1\.2\.1 is installed"):
        deep_ep.import_deep_ep()
