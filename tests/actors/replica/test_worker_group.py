"""One replica of four ranks on two Ray nodes: two engines of two tensor-parallel ranks, sharing their experts."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import shoal
from tests.support.harness.rank_processes import RankProcesses
from tests.support.marks import long
from tests.support.models.checkpoints import TINY_VOCAB, oracle_logprobs
from tests.support.services.server import wait_for
from tests.support.services.streams import streaming
from tests.support.training.weight_versions import (
    generate_body,
    make_engine_request,
    output_token_logprobs,
    reply_token_logprobs,
    weight_versions,
)

LAYOUT = ["--tensor-parallel-size", 2, "--data-parallel-size", 2, "--enable-expert-parallel", "--redundant-experts", 4]
STREAMS, TOKENS = 4, 100


@pytest.fixture(scope="module")
def group(seeded, nodes):
    with nodes.serving(seeded("dots1")[0], *LAYOUT, "--rebalance", "manual") as server:
        yield server


@pytest.fixture(scope="module")
def quiet(group):
    with streaming(group, STREAMS, TOKENS) as results:
        pass
    return results


def test_the_ranks_span_both_nodes_and_match_transformers(group, quiet, seeded):
    (replica,) = group.replicas()
    nodes = [rank["node_id"] for rank in replica["ranks"]]
    assert len(set(replica["pids"])) == 4 and len(replica["nodes"]) == 2
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3] and replica["numerics"].endswith("/tp2-ep")
    for i, stream in enumerate(quiet):
        tokens, logprobs = zip(*stream, strict=True)
        expected = oracle_logprobs(seeded("dots1")[1], [i + 1] * 40 + list(tokens), TINY_VOCAB)[39:]
        assert logprobs == pytest.approx(expected.tolist(), abs=3e-4)


def test_rebalancing_under_load_changes_no_bit_and_shows_in_status_and_metrics(group, quiet):
    with ThreadPoolExecutor() as pool:
        rebalancing = pool.submit(group.call, "/admin/rebalance", {})
        while not rebalancing.done():
            with streaming(group, STREAMS, TOKENS) as results:
                pass
            assert results == quiet
    outcome = rebalancing.result().json
    assert outcome["moved"] > 0 and outcome["imbalance_after"] - 1 < (outcome["imbalance_before"] - 1) / 2

    with streaming(group, STREAMS, TOKENS) as results:
        pass
    assert results == quiet
    group.wait_until_quiet()
    experts = group.replicas()[0]["experts"]
    assert experts["moved"] == outcome["moved"] == group.metric("shoal_experts_moved_total")
    assert experts["imbalance"] == group.metric("shoal_expert_imbalance") < outcome["imbalance_before"]
    assert (
        0
        < max(experts["load"][1])
        < sum(group.metric("shoal_expert_tokens_total", layer="1", expert=str(e)) for e in range(12))
    )


@pytest.mark.parametrize(
    ("signum", "rank", "event"),
    [
        pytest.param(signal.SIGKILL, 2, "crashed", id="a leader killed"),
        pytest.param(signal.SIGSTOP, 3, "crashed: rank 3 has not answered", id="a follower frozen"),
        long(signal.SIGSTOP, 0, "fell silent", id="the first rank frozen"),
        long(None, None, "crashed: no rank has made headway", id="a thread hung"),
    ],
)
def test_a_lost_rank_ends_its_whole_group_and_the_streams_go_on_in_the_next(group, nodes, quiet, signum, rank, event):
    (victim,) = group.replicas()
    with streaming(group, STREAMS, TOKENS) as results:
        if signum:
            os.kill(victim["pids"][rank], signum)
        else:
            (nodes.plugin / "hang").touch()
    assert results == quiet
    assert f"{victim['id']} {event}" in group.log.read_text()
    wait_for(lambda: not any(map(psutil.pid_exists, victim["pids"])))
    assert [replica["state"] for replica in group.replicas()] == ["ready"]


def test_routed_experts_and_new_weights_hold_through_rebalancing_and_sleep(group, tmp_path):
    def routed():
        result = group.call("/generate", generate_body(return_routed_experts=True)).json
        return reply_token_logprobs(result), result["meta_info"]["routed_experts"]

    def rebalance(token):
        group.call("/generate", generate_body([token] * 900))
        return group.call("/admin/rebalance", {}).json["moved"]

    client, weights = shoal.Client(f"127.0.0.1:{group.port}"), next(weight_versions(tmp_path, "dots1"))
    before = routed()
    assert rebalance(5) and routed() == before
    client.update_weights(weights.model)
    with RankProcesses(weights.folder, tensor_parallel_size=2, enable_expert_parallel=True) as ranks:
        expected = output_token_logprobs(ranks.run(make_engine_request())["r"])
    assert routed()[0] == expected
    group.call("/generate", generate_body([9] * 900))
    client.sleep()
    assert group.call("/admin/rebalance", {}).json["moved"]
    client.wake()
    assert routed()[0] == expected and rebalance(200) and routed()[0] == expected
    client.rollback()
    assert routed() == before
