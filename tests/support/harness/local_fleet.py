"""Gateways' dispatchers and replicas' engines in one process, over real sockets and with no Ray."""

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
    return Request(f"r{next(_ids)}", list(prompt), SamplingParams(tokens, seed=seed, logprobs=1), **others)


async def wait_until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def collect_stream(stream):
    outputs = []
    async with asyncio.timeout(60):
        while not (outputs and outputs[-1].finish_reason):
            outputs += await stream.next_outputs()
    return outputs


class LocalGateway:
    def __init__(self, settings):
        self.metrics, self.blamed = GatewayMetrics(["m"]), []
        self.dispatcher = Router(settings, RouterMeter(self.metrics, "m"), self.blamed.append)
        self.replicas = ReplicaConnections(self.dispatcher)

    def open(self, *requests, account=None):
        return self.dispatcher.submit(list(requests), account or TenantAccount())

    def replica_of(self, stream):
        return next((lane.replica_id for lane in self.dispatcher.engines if stream in lane.streams), None)

    def count(self, name, **labels):
        counts = self.metrics.counts().items()
        return sum(value for (_, sample, own), value in counts if sample == name and labels.items() <= set(own))


class LocalFleet:
    """An asynchronous context manager. While `pace` is above zero, each step takes that many seconds longer."""

    def __init__(self, folder, gateways=1, **settings):
        self.values = {"model": str(folder), "kv_cache_memory_bytes": 8 << 20, "cpu_threads": 1} | settings
        self.gateways = [LocalGateway(build_model_settings(self.values)) for _ in range(gateways)]
        self.groups = {}
        self.gateway, self.servers, self.listed, self.pace = self.gateways[0], {}, {}, 0

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.pace = 0
        for server in self.servers.values():
            server.stop()
        for group in self.groups.values():
            group.__exit__()

    async def add(self, name, before_sampling=None, prefills=False, **settings):
        self.servers[name] = server = EngineServer(build_model_settings(self.values | settings))
        info, _ = await server.listen("127.0.0.1")
        runner = server.engine_loop.started.result()
        sample = runner._sample

        def paced(step, logits):
            threading.Event().wait(self.pace)
            return sample(step, before_sampling(step, logits) if before_sampling else logits)

        runner._sample = paced
        server.engine_loop.ended.add_done_callback(functools.partial(_end, asyncio.get_running_loop(), server))
        await self._list(name, (info,), prefills)
        return server

    async def add_group(self, name, prefills=False, **settings):
        """Of several ranks, each a process."""
        values = self.values | settings
        self.groups[name] = group = RankProcesses(values.pop("model"), kind=ServingRank, config=ModelSettings, **values)
        await asyncio.to_thread(group.__enter__)
        started, lanes = group.call("ask_started"), []
        for team in read_parallel_layout(build_model_settings(self.values | settings)).rank_groups(
            "pp_rank", "tp_rank"
        ):
            lanes.append(replace(started[team[0]][0], kv_endpoints=tuple(started[rank][1] for rank in team)))
            group.call("meet", lanes[-1].kv_endpoints, ranks=team[:1])
        await self._list(name, tuple(lanes), prefills)
        return group

    async def retire(self, name):
        """As in a scale-down."""
        del self.listed[name]
        await self.servers[name].drain()
        self.servers.pop(name).stop()

    async def ask(self, asked):
        """Gives its bits, and the tokens that were not computed for it."""
        outputs = await collect_stream(self.gateway.open(replace(asked, id=f"r{next(_ids)}")))
        return output_bits(outputs), outputs[0].prefill.cached_tokens

    async def _list(self, name, lanes, prefills):
        self.listed[name] = Heartbeat(name, "m", (), "ready", lanes, is_prefill=prefills)
        for gateway in self.gateways:
            gateway.replicas.update(self.listed, ())
        await wait_until(lambda: all(name in [lane.replica_id for lane in g.dispatcher.engines] for g in self.gateways))

    async def idle(self):
        """No request and no page is left anywhere."""
        live = [server.engine_loop for server in self.servers.values() if not server.engine_loop.ended.done()]
        await wait_until(lambda: not any(e.stats.running or e.stats.waiting or e.stats.kv_usage for e in live))
        assert not any(gateway.dispatcher.collect_demand().num_sequences for gateway in self.gateways)


def _end(loop, server, ended):
    """As a replica does when its engine has raised."""
    if ended.exception():
        loop.call_soon_threadsafe(server.stop)


def async_test(test):
    return functools.wraps(test)(lambda *arguments, **fixtures: asyncio.run(test(*arguments, **fixtures)))


def long_requests(count=6, tokens=600):
    return [make_request(range(i, i + 100), tokens, seed=i) for i in range(count)]


async def start_streams(site, asked):
    site.pace = STEP_DELAY_SECONDS
    streams = [site.gateway.open(one) for one in asked]
    await wait_until(lambda: all(len(stream.pending_outputs) > 3 for stream in streams))
    return streams


async def finish_streams(site, streams):
    site.pace = 0
    results = [output_bits(await collect_stream(stream)) for stream in streams]
    await site.idle()
    return results
