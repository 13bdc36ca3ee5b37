"""A dispatcher with more lanes than it looks at for one call. The lanes here are only messages."""

from dataclasses import replace
from types import SimpleNamespace

from shoal.actors import wire
from shoal.actors.gateway.lane import Lane
from shoal.actors.gateway.stream import Stream
from shoal.actors.link import Address
from shoal.actors.messages import Report
from shoal.configs.settings import model_settings
from shoal.engine.request import Output
from tests.support.lanes import Gateway, request

LANES = 100


def crowd(odd_ones=0, seats=1):
    """The odd ones have other numerics."""
    gateway, info = Gateway(model_settings({"model": "m"})), wire.LaneInfo(Address("", 0, b""), b"", 16, seats, 512)
    reports = [Report(str(n), "m", (), lanes=(replace(info, model_hash=bytes([n < odd_ones])),)) for n in range(LANES)]
    lanes = [Lane(report, 0, SimpleNamespace(send=lambda message: None)) for report in reports]
    gateway.dispatcher.add_lanes(lanes)
    return gateway, lanes


def hear(gateway, lane, outputs=(), cache=(), adapters=None):
    news = wire.News(list(outputs), dict.fromkeys(cache, True), wire.Others(), 0, lane.info.model_hash, b"", adapters)
    gateway.dispatcher.receive(lane, news)


def test_a_call_finds_the_one_lane_with_its_prefix_or_its_adapter():
    gateway, lanes = crowd()
    first = gateway.open(request(range(300)))
    keys = first.keys(lanes[0].info)
    gateway.dispatcher.abort(first, list(first.unfinished))
    hear(gateway, lanes[37], cache=keys)
    hear(gateway, lanes[71], adapters=frozenset("a"))
    hear(gateway, lanes[5])
    assert gateway.replica_of(gateway.open(request([*range(200), 1, 1]))) == "37"
    assert gateway.replica_of(gateway.open(request([1], adapter="a"))) == "71"


def test_every_seat_is_filled_within_a_pulse_and_a_freed_one_at_once():
    gateway, lanes = crowd()
    streams = [gateway.open(request([n])) for n in range(LANES + 1)]
    for lane in lanes:
        hear(gateway, lane)
    assert all(lane.streams for lane in lanes) and gateway.replica_of(streams[-1]) is None
    (oldest,) = lanes[50].streams
    hear(gateway, lanes[50], [Output(oldest.wire_id(*oldest.unfinished), 1, finish="length")])
    assert gateway.replica_of(streams[-1]) == "50"


def test_a_stream_resumes_with_its_own_numerics_however_few_have_them():
    gateway, lanes = crowd(odd_ones=2)
    stream = gateway.open(request([1]))
    gateway.dispatcher.place(stream, lanes[0], 1)
    stream.model_hash = lanes[0].info.model_hash
    gateway.dispatcher.remove_lanes(lanes[:1])
    assert gateway.replica_of(stream) == "1"


def test_calls_with_one_prompt_meet_before_it_is_cached_and_leave_no_trace():
    gateway, _ = crowd(seats=16)
    streams = [gateway.open(request(range(1000))) for _ in range(8)]
    assert len(set(map(gateway.replica_of, streams))) == 1
    for stream in streams:
        gateway.dispatcher.abort(stream, list(stream.unfinished))
    assert not gateway.dispatcher.lanes._pools[False]._holders


def test_an_eviction_does_not_hide_another_lane_that_has_the_prefix():
    gateway, lanes = crowd()
    keys = Stream({"": request(range(300), cache_salt="0:")}, None, 0).keys(lanes[0].info)
    for lane in (lanes[3], lanes[9]):
        hear(gateway, lane, cache=keys)
    gateway.dispatcher.receive(lanes[9], wire.News([], dict.fromkeys(keys, False), wire.Others(), 0, b"\0", b""))
    assert gateway.replica_of(gateway.open(request(range(300)))) == "3"


def test_a_stream_that_waits_to_resume_in_one_pool_does_not_hold_up_the_other():
    gateway, lanes = crowd()
    prefiller = Lane(Report("p", "m", (), lanes=(lanes[0].info,), prefills=True), 0, lanes[0].link)
    gateway.dispatcher.remove_lanes(lanes[17:])
    gateway.dispatcher.add_lanes([prefiller])
    for n in range(17):
        gateway.open(request([n]))
    for lane in lanes[:17]:
        hear(gateway, lane)
    gateway.dispatcher.remove_lanes(lanes[16:17])
    assert gateway.replica_of(gateway.open(request(range(1000)))) == "p"
