"""Tests a router that has more engines than it considers for one request. The engines here are only messages."""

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

NUM_ENGINES = 100


def large_fleet(num_with_other_numerics=0, max_num_seqs=1):
    """Returns a gateway and its fake engines."""
    gateway = LocalGateway(build_model_settings({"model": "m"}))
    info = engine_messages.EngineInfo(Address("", 0, b""), b"", 16, max_num_seqs, 512)
    engines = []
    for index in range(NUM_ENGINES):
        model_hash = bytes([index < num_with_other_numerics])
        heartbeat = Heartbeat(str(index), "m", (), engines=(replace(info, model_hash=model_hash),))
        engines.append(EngineClient(heartbeat, 0, SimpleNamespace(send=lambda message: None)))
    gateway.router.add_engines(engines)
    return gateway, engines


def receive_outputs(gateway, engine, outputs=(), cache=(), adapters=None):
    message = engine_messages.EngineOutputs(
        list(outputs),
        dict.fromkeys(cache, True),
        engine_messages.OtherGatewaysLoad(),
        0,
        engine.info.model_hash,
        b"",
        adapters,
    )
    gateway.router.on_outputs(engine, message)


def test_a_call_finds_the_one_engine_with_its_prefix_or_its_adapter():
    gateway, engines = large_fleet()
    first = gateway.open(make_request(range(300)))
    keys = first.short_page_keys(engines[0].info)
    gateway.router.abort(first, list(first.unfinished))
    receive_outputs(gateway, engines[37], cache=keys)
    receive_outputs(gateway, engines[71], adapters=frozenset("a"))
    receive_outputs(gateway, engines[5])
    assert gateway.replica_of(gateway.open(make_request([*range(200), 1, 1]))) == "37"
    assert gateway.replica_of(gateway.open(make_request([1], adapter="a"))) == "71"


def test_every_engine_is_filled_within_a_keepalive_and_freed_room_at_once():
    gateway, engines = large_fleet()
    streams = [gateway.open(make_request([n])) for n in range(NUM_ENGINES + 1)]
    for engine in engines:
        receive_outputs(gateway, engine)
    assert all(engine.streams for engine in engines) and gateway.replica_of(streams[-1]) is None
    (oldest,) = engines[50].streams
    receive_outputs(gateway, engines[50], [TokenOutput(oldest.wire_id(*oldest.unfinished), 1, finish_reason="length")])
    assert gateway.replica_of(streams[-1]) == "50"


def test_a_stream_resumes_with_its_own_numerics_however_few_have_them():
    gateway, engines = large_fleet(num_with_other_numerics=2)
    stream = gateway.open(make_request([1]))
    gateway.router.dispatch(stream, engines[0], 1)
    stream.model_hash = engines[0].info.model_hash
    gateway.router.remove_engines(engines[:1])
    assert gateway.replica_of(stream) == "1"


def test_calls_with_one_prompt_meet_before_it_is_cached_and_leave_no_trace():
    gateway, _ = large_fleet(max_num_seqs=16)
    streams = [gateway.open(make_request(range(1000))) for _ in range(8)]
    assert len(set(map(gateway.replica_of, streams))) == 1
    for stream in streams:
        gateway.router.abort(stream, list(stream.unfinished))
    assert not gateway.router.engines._pools[False]._holders


def test_an_eviction_does_not_hide_another_engine_that_has_the_prefix():
    gateway, engines = large_fleet()
    keys = RequestStream({"": make_request(range(300), cache_salt="0:")}, None, 0).short_page_keys(engines[0].info)
    for engine in (engines[3], engines[9]):
        receive_outputs(gateway, engine, cache=keys)
    gateway.router.on_outputs(
        engines[9],
        engine_messages.EngineOutputs(
            [], dict.fromkeys(keys, False), engine_messages.OtherGatewaysLoad(), 0, b"\0", b""
        ),
    )
    assert gateway.replica_of(gateway.open(make_request(range(300)))) == "3"


def test_a_stream_that_waits_to_resume_in_one_pool_does_not_hold_up_the_other():
    gateway, engines = large_fleet()
    prefiller = EngineClient(
        Heartbeat("p", "m", (), engines=(engines[0].info,), is_prefill=True), 0, engines[0].connection
    )
    gateway.router.remove_engines(engines[17:])
    gateway.router.add_engines([prefiller])
    for n in range(17):
        gateway.open(make_request([n]))
    for engine in engines[:17]:
        receive_outputs(gateway, engine)
    gateway.router.remove_engines(engines[16:17])
    assert gateway.replica_of(gateway.open(make_request(range(1000)))) == "p"
