"""Several ranks as one engine: against transformers, against one rank, and while experts move."""

import os
import random
import signal
import sys

import numpy as np
import pytest
import torch

from shoal.actors.policies.expert_placement import imbalance, plan_placement, rank_loads
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.backend import ModelTraits
from shoal.kernels.cuda.device import choose_deep_ep
from shoal.kernels.cuda.distributed.deep_ep import check_shape
from shoal.kernels.interface.shapes import DispatchShape
from tests.support.fakes.fake_accelerator import FakeAccelerator
from tests.support.fakes.fake_deep_ep import FakeDeepEpAccelerator
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.rank_processes import (
    RankProcesses,
    expert_counts,
    model_hash,
    pairs_computed,
    placement_in_use,
    shrink_socket_buffers,
)
from tests.support.models.checkpoints import TINY_VOCAB, edit_json, logprobs_of, oracle_logprobs

SMALL_STEPS = {"max_num_batched_tokens": 48, "max_num_seqs": 8, "max_model_len": 128}
EP = {"enable_expert_parallel": True}


def sizes(tp=1, pp=1, dp=1):
    return {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "data_parallel_size": dp, **SMALL_STEPS}


def requests(salt="", tokens=6):
    """Ragged, with a shared prefix, penalties and scored prompts."""
    rng = random.Random(0)
    common = rng.choices(range(256), k=20)
    return [
        Request(
            str(i),
            common[: 20 * (i % 2)] + rng.choices(range(256), k=length),
            SamplingParams(
                max_tokens=tokens + i, seed=i, logprobs=1, prompt_logprobs=None if i % 3 else 0, presence_penalty=0.5
            ),
            cache_salt=salt,
        )
        for i, length in enumerate([9, 70, 1, 14, 33])
    ]


def all_bits(outputs):
    return {name: (own[0].prefill.prompt_logprobs, output_bits(own)) for name, own in outputs.items()}


def assert_matches(outputs, oracle):
    for request in requests():
        own = outputs[request.id]
        ours = logprobs_of(own)
        expected = oracle_logprobs(oracle, request.prompt + [output.token for output in own], TINY_VOCAB)
        torch.testing.assert_close(ours, expected[-len(ours) :], atol=3e-4, rtol=0)


def shuffled(placement, experts, rng):
    """Any placement: every expert is somewhere, and no rank has one twice."""
    result, (_, ranks, slots) = placement.copy(), placement.shape
    for layer in result:
        order = rng.permutation(experts)
        for rank in range(ranks):
            own = order[rank::ranks]
            layer[rank] = rng.permutation([*own, *rng.permutation(np.setdiff1d(order, own))[: slots - len(own)]])
    return result


BIASED = {"attention_bias": True, "mlp_bias": True}
NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 144, "tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        pytest.param("llama", NINE_HEADS, sizes(tp=2), id="three KV heads on two ranks"),
        pytest.param("llama", BIASED, sizes(tp=3), id="two KV heads on three ranks"),
        pytest.param("llama", NINE_HEADS, sizes(tp=2, pp=2), id="parts and stages"),
        pytest.param("qwen3", {}, sizes(tp=2) | {"async_scheduling": True}, id="overlapped"),
        pytest.param("granitemoeshared", {}, sizes(tp=3), id="slices of stacked experts"),
        pytest.param("mixtral", {}, sizes(tp=2) | {"enforce_eager": True}, id="slices of separate experts"),
        pytest.param("granitemoe", {}, sizes(tp=4) | EP, id="ten experts on four ranks"),
    ],
)
def test_a_layout_matches_transformers(seeded, family, shape, settings):
    folder, oracle = seeded(family, **shape)
    with RankProcesses(folder, **settings) as ranks:
        assert_matches(ranks.run(*requests()), oracle)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("qwen3", sizes(pp=3), id="stages"),
        pytest.param("qwen3", sizes(pp=2) | {"kv_cache_memory_bytes": 8 * 8192}, id="stages, preempting"),
        pytest.param("qwen3_moe", sizes(dp=3) | EP | {"async_scheduling": True}, id="engines"),
        pytest.param("dots1", sizes(dp=2, pp=2) | EP | {"enable_dbo": True, "hosts": "abab"}, id="engines and stages"),
        pytest.param("deepseek_v3", sizes(dp=2) | EP, id="engines, with latents"),
        pytest.param("gemma3_text", sizes(pp=2), id="stages, with two RoPEs"),
    ],
)
def test_stages_and_engines_give_the_bits_of_one_rank(seeded, family, settings):
    folder, _ = seeded(family)
    alone = new_engine(folder, dtype="bfloat16")
    with RankProcesses(folder, dtype="bfloat16", **settings) as ranks:
        assert (ranks.numerics, ranks.call("ask", model_hash)[0]) == (alone.runner.numerics, alone.runner.model_hash)
        expected = all_bits(run_requests(alone, *requests(tokens=20)))
        assert all_bits(ranks.run(*requests(tokens=20))) == expected
        assert all_bits(ranks.run(*requests("other engines idle", tokens=20), num_engines=1)) == expected


def test_bits_depend_on_neither_the_batch_nor_the_transport(seeded):
    folder, oracle = seeded("dots1")
    with RankProcesses(folder, **sizes(tp=3), **EP) as ranks:
        assert_matches(together := ranks.run(*requests()), oracle)
        for request in requests("alone"):
            assert all_bits(ranks.run(request))[request.id] == all_bits(together)[request.id]
    for changes in ({"hosts": "aab", "redundant_experts": 5}, {"all2all_backend": "torch", "enable_dbo": True}):
        with RankProcesses(folder, **sizes(tp=3), **EP, **changes) as ranks:
            assert all_bits(ranks.run(*requests())) == all_bits(together)


@pytest.mark.parametrize(
    "settings",
    [sizes(tp=2, dp=2) | {"enable_dbo": True}, sizes(tp=2, pp=2) | {"hosts": "abab"}],
    ids=["parts and engines", "parts and stages on two hosts"],
)
def test_moving_experts_at_every_step_changes_no_bit(seeded, settings):
    folder, _ = seeded("granitemoeshared")
    rng, moves = np.random.default_rng(0), []
    with RankProcesses(folder, dtype="bfloat16", redundant_experts=3, **EP, **settings) as ranks:
        quiet = all_bits(ranks.run(*requests(tokens=30)))

        def move():
            if len(moves) < 12:
                moves.append(shuffled(ranks.placement, 10, rng))
                ranks.move(moves[-1])

        move()  # while idle
        ranks.add(*requests("moving", tokens=30))
        assert all_bits(ranks.collect(move)) == quiet
        assert len(moves) == 12
        assert all((own == moves[-1][layers]).all() for layers, own in ranks.call("ask", placement_in_use))
        assert all_bits(ranks.run(*requests("moved", tokens=30))) == quiet


@pytest.mark.parametrize(
    "settings",
    [sizes(dp=2, tp=2) | {"enable_dbo": True}, sizes(dp=2, pp=2) | {"cpu_offload_gb": 1e-4}],
    ids=["parts and engines", "stages, engines and offload"],
)
def test_the_fixed_capacity_exchange_drops_nothing_and_counts_no_padding(seeded, settings):
    folder, oracle = seeded("granitemoeshared", num_hidden_layers=4)
    with RankProcesses(folder, make_backend=FakeAccelerator, redundant_experts=2, **EP, **settings) as ranks:
        assert_matches(ranks.run(*requests()), oracle)
        ranks.move(shuffled(ranks.placement, 10, np.random.default_rng(0)))
        assert_matches(ranks.run(*requests("moved"), num_engines=1), oracle)

        before = sum(counts.sum() for counts in ranks.call("ask", expert_counts))
        ranks.run(*(Request(str(i), [i] * 5, SamplingParams(max_tokens=3)) for i in range(3)), num_engines=1)
        rows = 3 * (3 * (5 + 2) + 3)  # the last of the four layers sees only the rows that sample
        assert sum(counts.sum() for counts in ranks.call("ask", expert_counts)) - before == 4 * rows


def test_after_a_move_each_rank_computes_the_share_that_was_planned(seeded):
    with RankProcesses(
        seeded("mixtral", num_hidden_layers=1)[0],
        make_backend=FakeAccelerator,
        redundant_experts=6,
        **sizes(tp=3),
        **EP,
    ) as ranks:

        def measure(salt):
            before = [np.array(ranks.call("ask", question)) for question in (expert_counts, pairs_computed)]
            ranks.run(*(Request(str(i), [7], SamplingParams(max_tokens=1), cache_salt=salt) for i in range(120)))
            after = [np.array(ranks.call("ask", question)) for question in (expert_counts, pairs_computed)]
            return (after[0] - before[0]).sum(0).astype(float), after[1] - before[1]

        load, uneven = measure("before")
        ranks.move(plan_placement(load, ranks.placement, np.zeros((1, 3))))
        fresh, even = measure("after")
        assert even == pytest.approx(rank_loads(fresh, ranks.placement)[0], abs=3)  # the turns of three senders
        assert imbalance(fresh, ranks.placement) < 1.05 < uneven.max() / uneven.mean()


def test_a_deep_pipeline_does_not_wait_for_itself(seeded):
    folder, oracle = seeded("llama", num_hidden_layers=6)
    with RankProcesses(folder, **sizes(pp=6)) as ranks:
        crowd = [Request(f"x{i}", [i] * 5, SamplingParams(max_tokens=8)) for i in range(12)]
        assert_matches(ranks.run(*crowd, *requests()), oracle)


def test_stages_on_two_hosts_take_inputs_larger_than_their_sockets_hold(seeded):
    folder, _ = seeded("llama", num_hidden_layers=2, max_position_embeddings=8192)
    with RankProcesses(folder, hosts="ab", pipeline_parallel_size=2, max_num_seqs=512) as ranks:
        ranks.call("ask", shrink_socket_buffers)
        outputs = ranks.run(
            *(Request(str(i), [5] * 4096 + [i % 250], SamplingParams(max_tokens=3)) for i in range(512))
        )
    assert [len(own) for own in outputs.values()] == [3] * 512


def test_a_collective_that_a_rank_never_joins_fails_and_gives_no_token(seeded):
    with RankProcesses(seeded("qwen3")[0], patience=3, **sizes(tp=2)) as ranks:
        os.kill(ranks.processes[1].pid, signal.SIGSTOP)
        with pytest.raises(TimeoutError, match="never came"):
            ranks.run(*requests())


def test_a_tensor_that_no_rank_reads_is_refused(tiny_copy):
    edit_json(tiny_copy / "config.json", num_hidden_layers=2)
    with pytest.raises(StartupError, match=r"such as model\.layers\.2"), RankProcesses(tiny_copy, **sizes(pp=2)):
        pass


def test_deep_ep_is_driven_as_its_documentation_asks(seeded):
    folder, oracle = seeded("dots1", hidden_size=256, num_hidden_layers=2)
    with RankProcesses(
        folder, make_backend=FakeDeepEpAccelerator, enable_dbo=True, redundant_experts=4, **sizes(dp=2, tp=2), **EP
    ) as ranks:
        assert_matches(ranks.run(*requests()), oracle)


@pytest.mark.parametrize(
    ("settings", "dtype", "cause"),
    [
        ({}, torch.float16, "only bfloat16"),
        ({}, torch.bfloat16, "needs DeepEP 2"),
    ],
)
def test_deep_ep_is_refused_where_it_cannot_work(monkeypatch, settings, dtype, cause):
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    with pytest.raises(StartupError, match=cause):
        choose_deep_ep(EngineConfig(model="m", all2all_backend="deepep", **settings), ModelTraits(dtype, 64))


def test_deep_ep_is_refused_for_a_shape_that_it_cannot_compile():
    with pytest.raises(StartupError, match="a multiple of 256"):
        check_shape(DispatchShape(max_num_tokens=64, hidden_size=2880, top_k=4, slots_per_rank=4), ranks=8)
