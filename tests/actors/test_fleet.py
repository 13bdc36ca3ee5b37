"""Two replicas under Serve: whatever happens to one, each stream equals its quiet run."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import REAL_MODEL
from tests.support.server import serving, wait_for

STREAMS, TOKENS = 6, 400


@pytest.fixture(scope="module")
def two_replicas(real_folder):
    with serving(REAL_MODEL, "--replicas", 2, "--rank-timeout", 5) as server:
        yield server


@pytest.fixture
def fleet(two_replicas):
    scale(two_replicas, 2)
    settle(two_replicas, 2)
    yield two_replicas
    two_replicas.wait_until_idle()


@pytest.fixture(scope="module")
def quiet(two_replicas):
    with streaming(two_replicas) as results:
        pass
    return results


def scale(server, replicas):
    assert server.call("/admin/scale", {"replicas": replicas}).json["models"][0]["desired_replicas"] == replicas


def settle(server, replicas):
    wait_for(lambda: [replica["state"] for replica in server.replicas()] == ["ready"] * replicas)


@contextlib.contextmanager
def streaming(server):
    """The body runs once every stream has begun. Afterwards the list holds what each one received."""
    begun = threading.Semaphore(0)

    def follow(i):
        ask = {"prompt": f"Story {i}: once", "max_tokens": TOKENS, "seed": i, "logprobs": 1, "echo": True}
        text, logprobs = "", []
        for chunk in server.client().completions.create(
            model=REAL_MODEL, **ask, stream=True, extra_body={"ignore_eos": True}
        ):
            if not logprobs:
                begun.release()
            text += chunk.choices[0].text
            logprobs += chunk.choices[0].logprobs.token_logprobs
        assert len(logprobs) > TOKENS
        return text, logprobs

    with ThreadPoolExecutor(STREAMS) as pool:
        futures, results = [pool.submit(follow, i) for i in range(STREAMS)], []
        for _ in futures:
            assert begun.acquire(timeout=120)
        yield results
        assert not any(future.done() for future in futures), "the streams ended before the upset"
        results += [future.result() for future in futures]


def busy_replica(server):
    wait_for(lambda: [replica["running"] for replica in server.replicas()] == [STREAMS // 2] * 2)
    return server.replicas()[0]


def test_a_replica_that_serve_scales_away_hands_its_streams_over(fleet, quiet):
    before = fleet.log.read_text()
    with streaming(fleet) as results:
        busy_replica(fleet)
        scale(fleet, 1)
        wait_for(lambda: [replica["running"] for replica in fleet.replicas()] == [STREAMS])
    assert results == quiet
    assert "has stopped" in fleet.log.read_text().removeprefix(before)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_replica_is_replaced_and_its_streams_go_on(fleet, quiet, blow):
    with streaming(fleet) as results:
        victim = busy_replica(fleet)
        os.kill(victim["pids"][0], blow)
    assert results == quiet
    wait_for(lambda: victim["id"] not in [replica["id"] for replica in fleet.replicas()])
    settle(fleet, 2)
    assert victim["pids"][0] not in [process.pid for process in fleet.process.children(recursive=True)]


def test_streams_wait_while_there_is_no_replica_at_all(fleet, quiet):
    with streaming(fleet) as results:
        scale(fleet, 0)
        settle(fleet, 0)
        assert fleet.call("/health").status == 503
        assert fleet.metric("vllm:num_requests_waiting") == STREAMS
        scale(fleet, 1)
    assert results == quiet


def test_traffic_does_not_need_the_controller(fleet, quiet):
    (controller,) = (p for p in fleet.process.children(recursive=True) if "ray::Controller" in "".join(p.cmdline()[:1]))
    before = {replica["id"] for replica in fleet.replicas()}
    with streaming(fleet) as results:
        controller.kill()
    assert results == quiet
    wait_for(lambda: fleet.call("/admin/status").status == 200)
    wait_for(lambda: {replica["id"] for replica in fleet.replicas()} == before)


@pytest.mark.parametrize(
    "body", [{"replicas": -1}, {"replicas": "many"}, {"tensor_parallel_size": 2}, {"size": 1}], ids=str
)
def test_a_bad_scale_changes_nothing(fleet, body):
    reply = fleet.call("/admin/scale", body)
    assert reply.status == 400 and next(iter(body)) in reply.error
    assert fleet.call("/admin/status").json["models"][0]["desired_replicas"] == 2


def test_a_dense_model_has_nothing_to_rebalance(fleet):
    reply = fleet.call("/admin/rebalance", {})
    assert reply.status == 400 and "--enable-expert-parallel" in reply.error
    assert [replica["experts"] for replica in fleet.replicas()] == [None, None]
