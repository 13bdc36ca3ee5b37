"""Runs a gateway and its replicas with some features on. The test takes the controller's place, and there is no Ray."""

import asyncio
import itertools
import shutil
from dataclasses import replace
from types import SimpleNamespace

from shoal.actors.protocol.lora_messages import LoraCatalog, LoraEntry
from shoal.actors.protocol.weight_messages import EngineState, ReplicaTarget
from shoal.actors.weights.store import WeightStore
from tests.support.harness.local_fleet import LocalGateway, collect_stream
from tests.support.harness.local_replica import LocalReplica
from tests.support.harness.rank_processes import PROCESS_CONTEXT
from tests.support.harness.weight_updates import make_current

# Seconds that are added to each step, so that streams outlast what is done to them.
USUAL_STEP_DELAY = 0.03
STEP_DELAY_DURING_CHANGE = 0.2
STEP_DELAY_DURING_START = 1.0


def _read_traits(runner):
    """Returns what a worker's runner shows of the features that it has on."""
    sparse = runner.model.sparse_attention
    is_offloaded = sparse and runner.kv_memory.num_device_cache_pages
    return {
        "stages": runner.parallel_state.layout.pp_size,
        "micro_batches": len(runner.parallel_state.ctx.dispatchers),
        "async_scheduling": runner.async_scheduling,
        "num_copied": sparse.transfer_counts().num_copied if is_offloaded else 0,
        "is_quantized": bool(runner.model_config.quant_plan.quant_forms),
    }


async def _all_outputs(stream):
    outputs = []
    while stream.unfinished or stream.pending_outputs:
        outputs += await collect_stream(stream)
    return outputs


class FeatureFleet:
    """The fleet of one `FeatureScenario`. It is an asynchronous context manager."""

    def __init__(self, scenario):
        self.scenario = scenario
        self._settings = scenario.settings()
        self.gateway = LocalGateway(self._settings)
        self.replicas = {}  # all that were ever started, by name
        self.streams = []
        self.outputs = []
        self.prefills = False  # whether the replicas that serve the streams are in the prefill pool
        self._weight_store = WeightStore(scenario.scratch / "store", "owner", durable=False)
        self._engine_state = EngineState()
        self._heartbeats = {}  # of the live replicas, by name
        self._step_delay = PROCESS_CONTEXT.RawValue("d", 0)
        self._names = (f"replica-{n}" for n in itertools.count())

    async def __aenter__(self):
        self._store_location = await self._weight_store.listen("127.0.0.1")
        self._model_config = await self._weight_store.import_checkpoint(self._settings, [])
        entries = {}
        for adapter_id, file in self.scenario.adapters():
            entries[adapter_id] = LoraEntry(adapter_id, "", False, 0)
            shutil.copy(file, self._store_location.folder)
        self._catalog = LoraCatalog(self._store_location, entries)
        return self

    async def __aexit__(self, *_):
        for name in list(self._heartbeats):
            self.kill(name)

    async def run(self):
        """Sends the scenario's calls, has each feature act on the fleet, and collects the outputs and traits."""
        features = self.scenario.features
        for feature in features:
            if feature.before:
                await feature.before(self)
        self.serving = next(self._names)
        await self.start(self.serving)
        await self.converge(manifest=self._weight_store.state.current.manifest)
        self._step_delay.value = USUAL_STEP_DELAY
        self.streams = [self.gateway.open(*call) for call in self.scenario.calls()]
        for feature in features:
            if feature.midway:
                await self._wait_for_more_tokens()
                self._step_delay.value = STEP_DELAY_DURING_CHANGE
                await feature.midway(self)
                self._step_delay.value = USUAL_STEP_DELAY
        await self._wait_for_more_tokens()
        self._step_delay.value = 0
        self.outputs = [await _all_outputs(stream) for stream in self.streams]

        by_rank = await self.replicas[self.serving].inspect_runners(_read_traits)
        self.traits = SimpleNamespace(**{name: max(traits[name] for traits in by_rank) for name in by_rank[0]})
        groups = [self.replicas[name].group for name in self._heartbeats]
        await self.until(lambda: not any(group.stats().running or group.stats().kv_usage for group in groups))

    async def start(self, name, prefills=None):
        """Starts a replica, and returns when the gateway has connected to it."""
        is_prefill = self.prefills if prefills is None else prefills
        replica = LocalReplica(name, self._settings, self.scenario.scratch, self._step_delay)
        self.replicas[name] = replica
        try:
            self._heartbeats[name] = await replica.start(self._target(), self._catalog, is_prefill)
        except BaseException:
            replica.kill()
            raise
        self.gateway.replicas.update(self._heartbeats, ())
        await self.until(lambda: name in [engine.replica_id for engine in self.gateway.router.engines])

    async def start_successor(self):
        """Starts the replica that will take over the streams, and returns the name of the one that has them now."""
        predecessor = self.serving
        self.serving = next(self._names)
        self._step_delay.value = STEP_DELAY_DURING_START
        await self.start(self.serving)
        self._step_delay.value = STEP_DELAY_DURING_CHANGE
        return predecessor

    async def retire(self, name):
        await self.replicas[name].group.drain()
        self.kill(name)

    def kill(self, name):
        del self._heartbeats[name]
        self.replicas[name].kill()

    async def stage(self, folder):
        """Makes a checkpoint the weight store's current version, and returns its manifest's name."""
        update = self._weight_store.open_staging(self._settings, self._model_config)
        await self._weight_store.add_folder(update, self._model_config, str(folder), [str(folder)], lambda: None)
        manifest = await make_current(self._weight_store, update)
        self.pushed_manifest = self._weight_store.folder / manifest
        return manifest

    async def converge(self, **changes):
        """Changes fields of the engines' state, and returns when every live replica has applied that."""
        self._engine_state = replace(self._engine_state, **changes)
        errors = asyncio.gather(*(self.replicas[name].targets.publish(self._target()) for name in self._heartbeats))
        await self.until(errors.done)
        assert not any(errors.result())

    async def ask_briefly(self):
        """Runs the scenario's calls for only two outputs each, which caches their prompts."""
        for call in self.scenario.calls(num_outputs=2):
            requests = [replace(request, id=f"brief-{request.id}") for request in call]
            await _all_outputs(self.gateway.open(*requests))

    async def until(self, condition):
        """Waits for a condition, and fails at once if a replica does."""
        async with asyncio.timeout(120):
            while not condition():
                for replica in self.replicas.values():
                    assert not replica.group.failure.done(), replica.group.failure.result()
                await asyncio.sleep(0.005)

    async def _wait_for_more_tokens(self):
        """Waits until every stream has had a few more tokens from the replica that is serving."""
        for stream in self.streams:
            await self.until(lambda s=stream: self.gateway.replica_of(s) == self.serving or not s.unfinished)
        due = [len(stream.pending_outputs) + 3 for stream in self.streams]
        await self.until(
            lambda: all(len(s.pending_outputs) >= n or not s.unfinished for s, n in zip(self.streams, due, strict=True))
        )
        last_outputs = [(stream.error, stream.pending_outputs[-1:]) for stream in self.streams]
        assert all(stream.unfinished for stream in self.streams), last_outputs

    def _target(self):
        metadata_files = self._weight_store.metadata_files()
        return ReplicaTarget(self._engine_state, self._store_location, metadata_files=metadata_files)
