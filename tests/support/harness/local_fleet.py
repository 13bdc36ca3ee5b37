"""Runs gateways' routers and replicas' engines in one process, over real sockets and without Ray."""

import asyncio
import functools
import itertools
import threading
from dataclasses import replace

from shoal.actors.gateway.accounts import TenantAccount
from shoal.actors.gateway.routing.replica_connections import ReplicaConnections
from shoal.actors.gateway.routing.router import Router
from shoal.actors.gateway.telemetry.metrics import GatewayMetrics, RouterMeter
from shoal.actors.protocol.control import Heartbeat
from shoal.actors.replica.engine_server import EngineServer
from shoal.configs.layout import read_parallel_layout
from shoal.configs.settings import ModelSettings, build_model_settings
from shoal.engine.request import Request, SamplingParams
from tests.support.harness.engines import output_bits
from tests.support.harness.rank_processes import RankProcesses, ServingRank

STEP_DELAY_SECONDS = 0.01

_ids = itertools.count()


def make_request(prompt, tokens=8, seed=0, **others):
    """Returns a seeded request with a new id, which asks for `tokens` output tokens and their logprobs."""
    return Request(f"r{next(_ids)}", list(prompt), SamplingParams(tokens, seed=seed, logprobs=1), **others)


async def wait_until(condition):
    """Polls a condition until it holds, for at most a minute."""
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def collect_stream(stream):
    """Returns a stream's outputs, up to one that has a finish reason."""
    outputs = []
    async with asyncio.timeout(60):
        while not (outputs and outputs[-1].finish_reason):
            outputs += await stream.next_outputs()
    return outputs


class LocalGateway:
    """A real router and its replica connections, without HTTP. `faulty_replicas` lists those reported as faulty."""

    def __init__(self, settings):
        self.metrics = GatewayMetrics(["m"])
        self.faulty_replicas = []
        self.router = Router(settings, RouterMeter(self.metrics, "m"), self.faulty_replicas.append)
        self.replicas = ReplicaConnections(self.router)

    def open(self, *requests, account=None):
        """Submits requests as one stream."""
        return self.router.submit(list(requests), account or TenantAccount())

    def replica_of(self, stream):
        """Returns the id of the replica that runs a stream, or None if the stream is waiting."""
        return next((engine.replica_id for engine in self.router.engines if stream in engine.streams), None)

    def count(self, name, **labels):
        """Returns the sum of the metric samples that have this name and these labels."""
        counts = self.metrics.counts().items()
        return sum(
            value
            for (_, sample, sample_labels), value in counts
            if sample == name and labels.items() <= set(sample_labels)
        )


class LocalFleet:
    """Gateways and replicas, as an asynchronous context manager. Each engine step is delayed by `pace` seconds."""

    def __init__(self, folder, gateways=1, **settings):
        self.values = {"model": str(folder), "kv_cache_memory_bytes": 8 << 20, "cpu_threads": 1} | settings
        self.gateways = [LocalGateway(build_model_settings(self.values)) for _ in range(gateways)]
        self.groups = {}
        self.gateway = self.gateways[0]
        self.servers = {}
        self.listed = {}
        self.pace = 0

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.pace = 0
        for server in self.servers.values():
            server.stop()
        for group in self.groups.values():
            group.__exit__()

    async def add(self, name, before_sampling=None, prefills=False, **settings):
        """Starts a single-rank replica in this process. `before_sampling` may replace each step's logits."""
        self.servers[name] = server = EngineServer(build_model_settings(self.values | settings))
        info, _ = await server.listen("127.0.0.1")
        runner = server.engine_loop.started.result()
        sample = runner._sample

        def paced(step, logits):
            threading.Event().wait(self.pace)
            return sample(step, before_sampling(step, logits) if before_sampling else logits)

        runner._sample = paced
        server.engine_loop.ended.add_done_callback(
            functools.partial(_stop_if_crashed, asyncio.get_running_loop(), server)
        )
        await self._announce(name, (info,), prefills)
        return server

    async def add_group(self, name, prefills=False, **settings):
        """Starts a replica of several ranks, each of which is a process."""
        values = self.values | settings
        self.groups[name] = group = RankProcesses(values.pop("model"), kind=ServingRank, config=ModelSettings, **values)
        await asyncio.to_thread(group.__enter__)
        started = group.call("ask_started")
        engines = []
        for ranks in read_parallel_layout(build_model_settings(self.values | settings)).rank_groups(
            "pp_rank", "tp_rank"
        ):
            engines.append(replace(started[ranks[0]][0], kv_endpoints=tuple(started[rank][1] for rank in ranks)))
            group.call("meet", engines[-1].kv_endpoints, ranks=ranks[:1])
        await self._announce(name, tuple(engines), prefills)
        return group

    async def retire(self, name):
        """Drains and stops a replica, as a scale-down does."""
        del self.listed[name]
        await self.servers[name].drain()
        self.servers.pop(name).stop()

    async def ask(self, request):
        """Runs a copy of a request. Returns its output bits, and the number of prompt tokens that were cached."""
        outputs = await collect_stream(self.gateway.open(replace(request, id=f"r{next(_ids)}")))
        return output_bits(outputs), outputs[0].prefill.cached_tokens

    async def _announce(self, name, engines, prefills):
        """Announces a replica to every gateway, and waits until all have connected to it."""
        self.listed[name] = Heartbeat(name, "m", (), "ready", engines, is_prefill=prefills)
        for gateway in self.gateways:
            gateway.replicas.update(self.listed, ())
        await wait_until(
            lambda: all(name in [engine.replica_id for engine in gateway.router.engines] for gateway in self.gateways)
        )

    async def idle(self):
        """Waits until no engine holds a request or a page, and checks that no gateway holds a request."""
        live = [server.engine_loop for server in self.servers.values() if not server.engine_loop.ended.done()]
        await wait_until(lambda: not any(e.stats.running or e.stats.waiting or e.stats.kv_usage for e in live))
        assert not any(gateway.router.collect_demand().num_sequences for gateway in self.gateways)


def _stop_if_crashed(loop, server, ended):
    """Stops a server whose engine has raised, as a replica does."""
    if ended.exception():
        loop.call_soon_threadsafe(server.stop)


def async_test(test):
    return functools.wraps(test)(lambda *arguments, **fixtures: asyncio.run(test(*arguments, **fixtures)))


def long_requests(count=6, tokens=600):
    return [make_request(range(i, i + 100), tokens, seed=i) for i in range(count)]


async def start_streams(fleet, requests):
    """Slows the engines down, submits each request as a stream, and waits until all have a few outputs."""
    fleet.pace = STEP_DELAY_SECONDS
    streams = [fleet.gateway.open(request) for request in requests]
    await wait_until(lambda: all(len(stream.pending_outputs) > 3 for stream in streams))
    return streams


async def finish_streams(fleet, streams):
    """Runs streams to their end at full speed, and returns each one's output bits."""
    fleet.pace = 0
    results = [output_bits(await collect_stream(stream)) for stream in streams]
    await fleet.idle()
    return results
