"""A gateway and its replicas with some features on. It stands in for the controller, and Ray is not there."""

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

# Seconds more for a step, so that streams outlast what is done to them: usually, in a change, and as a replica starts.
PACE, WALK, CRAWL = 0.03, 0.2, 1.0


def _traits(runner):
    sparse = runner.model.sparse_attention
    return {
        "stages": runner.parallel_state.layout.pp_size,
        "micro_batches": len(runner.parallel_state.ctx.dispatchers),
        "overlaps": runner.async_scheduling,
        "copied": sparse.transfer_counts().num_copied if sparse and runner.kv.slots else 0,
        "packed": bool(runner.model_config.quant_plan.quant_forms),
    }


async def _all_outputs(stream):
    outputs = []
    while stream.unfinished or stream.pending_outputs:
        outputs += await collect_stream(stream)
    return outputs


class FeatureFleet:
    """An asynchronous context manager."""

    def __init__(self, setup):
        self.setup, self._settings = setup, setup.settings()
        self.gateway, self._archive = (
            LocalGateway(self._settings),
            WeightStore(setup.scratch / "store", "owner", durable=False),
        )
        self.replicas, self._listed, self._pace = {}, {}, PROCESS_CONTEXT.RawValue("d", 0)
        self.streams, self.outputs, self._names = [], [], (f"replica-{n}" for n in itertools.count())
        self.prefills = False  # whether the replicas that serve the streams do

    async def __aenter__(self):
        self._store = await self._archive.listen("127.0.0.1")
        self._card, self._stance = await self._archive.import_checkpoint(self._settings, []), EngineState()
        self._catalog = LoraCatalog(
            self._store, {own: LoraEntry(own, "", False, 0) for own, _ in self.setup.adapters()}
        )
        for _, file in self.setup.adapters():
            shutil.copy(file, self._store.folder)
        return self

    async def __aexit__(self, *_):
        for name in list(self._listed):
            self.kill(name)

    async def run(self):
        features = self.setup.features
        for feature in features:
            if feature.before:
                await feature.before(self)
        await self.start(name := next(self._names))
        await self.converge(manifest=self._archive.state.current.manifest)
        self.serving, self._pace.value = name, PACE
        self.streams = [self.gateway.open(*call) for call in self.setup.calls()]
        for feature in features:
            if feature.midway:
                await self._flow()
                self._pace.value = WALK
                await feature.midway(self)
                self._pace.value = PACE
        await self._flow()
        self._pace.value = 0
        self.outputs = [await _all_outputs(stream) for stream in self.streams]
        ranks = await self.replicas[self.serving].ask(_traits)
        self.traits = SimpleNamespace(**{name: max(rank[name] for rank in ranks) for name in ranks[0]})
        live = [self.replicas[name].group for name in self._listed]
        await self.until(lambda: not any((own := group.stats()).running or own.kv_usage for group in live))

    async def start(self, name, prefills=None):
        prefills = self.prefills if prefills is None else prefills
        self.replicas[name] = replica = LocalReplica(name, self._settings, self.setup.scratch, self._pace)
        try:
            self._listed[name] = await replica.start(self._regime(), self._catalog, prefills)
        except BaseException:
            replica.kill()
            raise
        self.gateway.replicas.update(self._listed, ())
        await self.until(lambda: name in [lane.replica_id for lane in self.gateway.dispatcher.engines])

    async def start_successor(self):
        """Gives the name of the one that has the streams."""
        before, self.serving, self._pace.value = self.serving, next(self._names), CRAWL
        await self.start(self.serving)
        self._pace.value = WALK
        return before

    async def retire(self, name):
        await self.replicas[name].group.drain()
        self.kill(name)

    def kill(self, name):
        del self._listed[name]
        self.replicas[name].kill()

    async def stage(self, folder):
        archive = self._archive
        staging = archive.open_staging(self._settings, self._card)
        await archive.add_folder(staging, self._card, str(folder), [str(folder)], int)
        self.pushed = archive.folder / (manifest := await make_current(archive, staging))
        return manifest

    async def converge(self, **stance):
        self._stance = replace(self._stance, **stance)
        posting = asyncio.gather(*(self.replicas[name].regimes.post(self._regime()) for name in self._listed))
        await self.until(posting.done)
        assert not any(posting.result())

    async def ask_briefly(self):
        for call in self.setup.calls(outputs=2):
            await _all_outputs(self.gateway.open(*(replace(own, id=f"brief-{own.id}") for own in call)))

    async def until(self, condition):
        async with asyncio.timeout(120):
            while not condition():
                for replica in self.replicas.values():
                    assert not replica.group.failure.done(), replica.group.fault.result()
                await asyncio.sleep(0.005)

    async def _flow(self):
        """Until every stream has had a few more tokens from the replica that is serving."""
        for stream in self.streams:
            await self.until(lambda own=stream: self.gateway.replica_of(own) == self.serving or not own.unfinished)
        due = [len(stream.pending_outputs) + 3 for stream in self.streams]
        await self.until(
            lambda: all(len(s.pending_outputs) >= n or not s.unfinished for s, n in zip(self.streams, due, strict=True))
        )
        assert all(stream.unfinished for stream in self.streams), [
            (own.error, own.pending_outputs[-1:]) for own in self.streams
        ]

    def _regime(self):
        return ReplicaTarget(self._stance, self._store, metadata_files=self._archive.metadata_files())
