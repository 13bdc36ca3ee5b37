"""A dispatcher with more lanes than it looks at for one call. The lanes here are only messages."""

from dataclasses import replace
from types import SimpleNamespace

from shoal.actors.gateway.routing.engine_client import EngineClient
from shoal.actors.gateway.routing.stream import RequestStream
from shoal.actors.protocol import engine_messages
from shoal.actors.protocol.connection import Address
from shoal.actors.protocol.control import Heartbeat
from shoal.configs.settings import build_model_settings
from shoal.engine.request import TokenOutput
from tests.support.harness.local_fleet import LocalGateway, make_request

LANES = 100


def crowd(odd_ones=0, seats=1):
    """The odd ones have other numerics."""
    gateway, info = (
        LocalGateway(build_model_settings({"model": "m"})),
        engine_messages.EngineInfo(Address("", 0, b""), b"", 16, seats, 512),
    )
    reports = [
        Heartbeat(str(n), "m", (), engines=(replace(info, model_hash=bytes([n < odd_ones])),)) for n in range(LANES)
    ]
    lanes = [EngineClient(report, 0, SimpleNamespace(send=lambda message: None)) for report in reports]
    gateway.dispatcher.add_engines(lanes)
    return gateway, lanes


def hear(gateway, lane, outputs=(), cache=(), adapters=None):
    news = engine_messages.EngineOutputs(
        list(outputs),
        dict.fromkeys(cache, True),
        engine_messages.OtherGatewaysLoad(),
        0,
        lane.info.model_hash,
        b"",
        adapters,
    )
    gateway.dispatcher.on_outputs(lane, news)


def test_a_call_finds_the_one_lane_with_its_prefix_or_its_adapter():
    gateway, lanes = crowd()
    first = gateway.open(make_request(range(300)))
    keys = first.short_page_keys(lanes[0].info)
    gateway.dispatcher.abort(first, list(first.unfinished))
    hear(gateway, lanes[37], cache=keys)
    hear(gateway, lanes[71], adapters=frozenset("a"))
    hear(gateway, lanes[5])
    assert gateway.replica_of(gateway.open(make_request([*range(200), 1, 1]))) == "37"
    assert gateway.replica_of(gateway.open(make_request([1], adapter="a"))) == "71"


def test_every_seat_is_filled_within_a_pulse_and_a_freed_one_at_once():
    gateway, lanes = crowd()
    streams = [gateway.open(make_request([n])) for n in range(LANES + 1)]
    for lane in lanes:
        hear(gateway, lane)
    assert all(lane.streams for lane in lanes) and gateway.replica_of(streams[-1]) is None
    (oldest,) = lanes[50].streams
    hear(gateway, lanes[50], [TokenOutput(oldest.wire_id(*oldest.unfinished), 1, finish_reason="length")])
    assert gateway.replica_of(streams[-1]) == "50"


def test_a_stream_resumes_with_its_own_numerics_however_few_have_them():
    gateway, lanes = crowd(odd_ones=2)
    stream = gateway.open(make_request([1]))
    gateway.dispatcher.dispatch(stream, lanes[0], 1)
    stream.model_hash = lanes[0].info.model_hash
    gateway.dispatcher.remove_engines(lanes[:1])
    assert gateway.replica_of(stream) == "1"


def test_calls_with_one_prompt_meet_before_it_is_cached_and_leave_no_trace():
    gateway, _ = crowd(seats=16)
    streams = [gateway.open(make_request(range(1000))) for _ in range(8)]
    assert len(set(map(gateway.replica_of, streams))) == 1
    for stream in streams:
        gateway.dispatcher.abort(stream, list(stream.unfinished))
    assert not gateway.dispatcher.engines._pools[False]._holders


def test_an_eviction_does_not_hide_another_lane_that_has_the_prefix():
    gateway, lanes = crowd()
    keys = RequestStream({"": make_request(range(300), cache_salt="0:")}, None, 0).short_page_keys(lanes[0].info)
    for lane in (lanes[3], lanes[9]):
        hear(gateway, lane, cache=keys)
    gateway.dispatcher.on_outputs(
        lanes[9],
        engine_messages.EngineOutputs(
            [], dict.fromkeys(keys, False), engine_messages.OtherGatewaysLoad(), 0, b"\0", b""
        ),
    )
    assert gateway.replica_of(gateway.open(make_request(range(300)))) == "3"


def test_a_stream_that_waits_to_resume_in_one_pool_does_not_hold_up_the_other():
    gateway, lanes = crowd()
    prefiller = EngineClient(Heartbeat("p", "m", (), engines=(lanes[0].info,), is_prefill=True), 0, lanes[0].connection)
    gateway.dispatcher.remove_engines(lanes[17:])
    gateway.dispatcher.add_engines([prefiller])
    for n in range(17):
        gateway.open(make_request([n]))
    for lane in lanes[:17]:
        hear(gateway, lane)
    gateway.dispatcher.remove_engines(lanes[16:17])
    assert gateway.replica_of(gateway.open(make_request(range(1000)))) == "p"
