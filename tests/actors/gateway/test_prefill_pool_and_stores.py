"""Stores and a prefill pool in a real fleet: from the flags to the status, the metrics and a restart."""

import itertools
import json
import os
import signal

import pytest

import shoal
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.services.server import wait_for


def ask(server, first, tokens=8, length=300):
    """Gives its logprobs, and the tokens that were not computed for it."""
    body = {"prompt": [(first + 3 * i) % 256 for i in range(length)], "max_tokens": tokens, "ignore_eos": True}
    reply = server.call("/v1/completions", body | {"seed": 1, "logprobs": 0}).json
    return reply["choices"][0]["logprobs"]["token_logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def change(server, route, body, roles):
    def settled():
        (model,) = server.call("/admin/status").json["models"]
        found = sorted((replica["role"], replica["state"], len(replica["pids"])) for replica in model["replicas"])
        return found == [(role, "ready", ranks) for role, ranks in roles] and not model["changing"]

    assert server.call(route, body).status == 200
    wait_for(settled)


def passed_on(server):
    return server.metric("shoal_requests_moved_total", 0, how="prefilled")


def crosses(server, first):
    """Whether a new prompt's stream went from pool to pool, with its pages."""
    moves, size = passed_on(server), server.metric("shoal_kv_transfer_bytes_total", 0)
    assert len(ask(server, first, 600)[0]) == 600
    return passed_on(server) == moves + 1 and server.metric("shoal_kv_transfer_bytes_total", 0) > size


def wait_for_links(server, first):
    """The status is the controller's. The gateway links to a ready replica a moment later."""
    firsts = itertools.count(first)
    wait_for(lambda: crosses(server, next(firsts)), seconds=30)


@pytest.mark.long
def test_a_fleet_keeps_its_pages_and_its_pools_across_changes_and_a_restart(nodes, tiny_folder, tmp_path):
    flags = ["--kv-store", "memory://?size=16MiB", "--kv-store", f"file://{tmp_path}/kv?timeout=20"]
    flags += ["--state-dir", tmp_path / "state", "--allow-path", tmp_path]
    with nodes.serving(tiny_folder, *flags) as server:
        events = server.send("/admin/kv_events").getresponse()
        logprobs, cached = ask(server, 0, 600)
        assert cached == 0 and any(json.loads(line[6:])["stored"] for line in events if line.strip())
        events.close()
        wait_for(lambda: server.metric("shoal_kv_store_bytes_total", 0, tier="file", operation="save"))
        change(server, "/admin/scale", {"prefill_replicas": 1}, [("decode", 1), ("prefill", 1)])
        wait_for_links(server, 10)
        moves = passed_on(server)
        other, _ = ask(server, 1, 600)
        assert passed_on(server) == moves + 1
        os.kill(next(r for r in server.replicas() if r["role"] == "decode")["pids"][0], signal.SIGKILL)
        assert ask(server, 1, 600)[0] == other

    with nodes.serving(tiny_folder, *flags) as server:
        change(server, "/admin/scale", {"replicas": 1}, [("decode", 1), ("prefill", 1)])
        assert ask(server, 0, 600) == (logprobs, 288)
        wait_for(lambda: 'tier="file"} 18.0' in server.call("/metrics").data.decode())

        wider = {"settings": {"prefill-tensor-parallel-size": 2}}
        change(server, "/admin/configure", wider, [("decode", 1), ("prefill", 2)])
        wait_for_links(server, 130)
        assert crosses(server, 2)

        tiny_checkpoint(tmp_path / "new", seed=1)
        shoal.Client(f"http://127.0.0.1:{server.port}").update_weights(tmp_path / "new", version="new")
        changed, cached = ask(server, 0, length=200)
        assert cached == 0 and crosses(server, 3)

        def hits_after_a_sleep():
            for route in ("/release_memory_occupation", "/resume_memory_occupation"):
                assert server.call(route, {}).status == 200
            logprobs, cached = ask(server, 0, length=200)
            assert logprobs == changed
            return cached == 192

        wait_for(hits_after_a_sleep, seconds=20)  # a store that is slower to answer than computing is passed over

        change(server, "/admin/scale", {"replicas": 0}, [("prefill", 2)])
        assert len(ask(server, 3, length=20)[0]) == 8 and server.call("/health").status == 200
