"""Requests that are pinned to a weight version, and the routing of streams across an update."""

import asyncio

import pytest

from shoal.api.errors import ApiError
from shoal.api.sglang_generate import GenerateReply
from shoal.engine.request import TokenOutput
from tests.support.harness.local_fleet import (
    LocalFleet,
    async_test,
    collect_stream,
    make_request,
    start_streams,
    wait_until,
)
from tests.support.models.images import new_frontend


async def set_engine_state(fleet, name, version, paused=False):
    """Gives a replica's engine a label and a pause state, and waits until the gateway knows the label."""

    def apply(engine):
        engine.weight_version = version
        engine.paused = paused

    await asyncio.wrap_future(fleet.servers[name].engine_loop.call_with_engine(apply))
    await wait_until(
        lambda: (name, version) in {(e.replica_id, e.weight_version) for e in fleet.gateway.router.engines}
    )


def summary(outputs):
    """Returns the versions that generated tokens, and the finish reason."""
    return {output.weight_version for output in outputs if output.token is not None}, outputs[-1].finish_reason


@async_test
async def test_a_pinned_stream_ends_at_an_update_and_a_waiting_one_is_judged_when_it_would_run(tiny_folder):
    async with LocalFleet(tiny_folder) as fleet:
        await fleet.add("a")
        requests = [make_request([1], 600, weight_version=version) for version in ("default", "")]
        pinned, free = await start_streams(fleet, requests)
        await set_engine_state(fleet, "a", "default", paused=True)
        old, new = (fleet.gateway.open(make_request([2], weight_version=version)) for version in ("default", "2"))
        await wait_until(lambda: fleet.servers["a"].engine_loop.stats.waiting == 2)
        await set_engine_state(fleet, "a", "2")
        fleet.pace = 0
        assert [summary(await collect_stream(stream)) for stream in (pinned, free, old, new)] == [
            ({"default"}, "abort"),
            ({"default", "2"}, "length"),
            (set(), "abort"),
            ({"2"}, "length"),
        ]
        await fleet.idle()


@async_test
async def test_a_pinned_stream_goes_to_its_version_and_a_failover_gives_it_no_other(tiny_folder):
    async with LocalFleet(tiny_folder) as fleet:
        await fleet.add("a")
        await fleet.add("b")
        await set_engine_state(fleet, "b", "2")
        streams = await start_streams(fleet, [make_request([i], 600, weight_version="2") for i in range(4)])
        assert set(map(fleet.gateway.replica_of, streams)) == {"b"}
        fleet.servers.pop("b").stop()
        for stream in streams:
            assert summary(await collect_stream(stream)) == ({"2"}, "abort")
            assert stream.attempts[-1].replica_id == "a"
        await fleet.idle()


@async_test
async def test_a_stream_that_waits_through_an_update_prefers_the_new_weights(tiny_folder):
    async with LocalFleet(tiny_folder) as fleet:
        server = await fleet.add("a")
        (stream,) = await start_streams(fleet, [make_request([1], 600)])
        fleet.gateway.router.set_hold_mode("retract", asleep=False)
        (engine,) = fleet.gateway.router.engines
        old_hash = stream.model_hash
        server.engine_loop.started.result().set_weights_hash(b"new")
        await wait_until(lambda: engine.info.model_hash != old_hash)
        assert stream.model_hash == engine.info.model_hash


def test_a_pinned_call_with_no_output_is_a_conflict(tiny_folder):
    frontend = new_frontend(tiny_folder)

    def abort_under(version):
        reply = GenerateReply(frontend, {"input_ids": [1], "weight_version": 7})
        (request,) = reply.output_processor.requests()
        assert request.weight_version == "7"
        output = TokenOutput(request.id, None, finish_reason="abort", weight_version=version)
        reply.output_processor.process_outputs([output])
        return reply.build_materialized_body()["meta_info"]["finish_reason"]["type"]

    assert abort_under("7") == "abort"
    with pytest.raises(ApiError, match="needs weight version '7', and '8' is served") as caught:
        abort_under("8")
    assert (caught.value.status, caught.value.code) == (409, "weight_version_mismatch")
