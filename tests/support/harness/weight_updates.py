"""A weight store and a worker's `WeightUpdater`, with no Ray between them."""

from dataclasses import replace

import torch

from shoal.actors.protocol.weight_messages import EngineState, ReplicaTarget
from shoal.actors.storage.files import UploadInbox
from shoal.actors.weights.store import WeightStore, WeightVersion
from shoal.actors.weights.updater import WeightUpdater
from shoal.client.bucket_packing import BucketBuffer, pack_bucket
from shoal.client.tensor_pieces import get_named_tensors, group_into_buckets, iter_tensor_pieces
from shoal.configs.engine import EngineConfig
from shoal.engine.engine import Engine
from tests.support.harness.engines import run_requests
from tests.support.training.weight_versions import make_engine_request, output_token_logprobs

SMALL_SETTINGS = {"max_num_seqs": 4, "max_model_len": 64, "kv_cache_memory_bytes": 2 << 20}


async def make_current(weight_store, update):
    """Seals a staged update, makes it the current version, and returns its manifest's name."""
    manifest = await weight_store.seal(update, weight_store.tensors(weight_store.state.current))
    weight_store.save(current=WeightVersion("new", manifest), previous=weight_store.state.current)
    weight_store.close_staging(update)
    return manifest


class WeightUpdateHarness:
    """A weight store, and one engine on a node that cannot see the store's folder."""

    def __init__(self, folder, scratch, backend=None, **settings):
        self.config = EngineConfig(model=str(folder), **SMALL_SETTINGS | settings)
        self.weight_store = WeightStore(scratch / "store", "owner", durable=True)
        self.engine = Engine(self.config, backend)
        self.updater = WeightUpdater("node", scratch / "node")
        self.engine_state = EngineState()
        self._num_commits = 0

    async def __aenter__(self):
        self.store = replace(await self.weight_store.listen("127.0.0.1"), marker="elsewhere")
        self.model_config = await self.weight_store.import_checkpoint(self.config, [])
        await self.updater.start(self.config, self.target(), "127.0.0.1")
        return self

    async def __aexit__(self, *_):
        pass

    def target(self):
        return ReplicaTarget(self.engine_state, self.store)

    async def stage(self, *buckets):
        """Uploads buckets as one update, makes that the store's current version, and returns its manifest's name."""
        update = self.weight_store.open_staging(self.config, self.model_config)
        for bucket in buckets:
            inbox = UploadInbox(self.weight_store.folder.parent / "inbox", "127.0.0.1")
            async with inbox.new_file(self.store) as (path, upload):
                path.write_bytes(bucket)
                await update.add_upload(upload, "the body")
        return await make_current(self.weight_store, update)

    async def apply_state(self, **changes):
        """Changes fields of the engine's state, by the same calls as a `WorkerGroup` makes."""
        self.engine_state = replace(self.engine_state, **changes)
        runner = self.engine.runner
        plan = await self.updater.prepare(runner, self.target())
        if plan.needs_rewrite:
            runner.stage_change(lambda: self.updater.rewrite(runner))
            self._num_commits += 1
            self.engine.apply_changes_up_to(self._num_commits)
            run_requests(self.engine)
        self.updater.resume(self.engine)
        self.updater.finish()

    async def push(self, weights, limit=1 << 30, sent=None):
        """Takes weights all the way into the engine, in buckets of `limit` bytes, and as deltas from any `sent`."""
        buckets = make_buckets(weights, self.engine.backend.dtype, limit, sent)
        await self.apply_state(manifest=await self.stage(*buckets))

    def answer(self):
        return sample_output(self.engine)


def sample_output(engine):
    return output_token_logprobs(run_requests(engine, make_engine_request(tokens=4))["r"])


def make_buckets(weights, dtype=torch.float32, limit=1 << 30, sent=None):
    pieces = iter_tensor_pieces(get_named_tensors(weights)[0], dtype, tied=False, is_leader=True, gather=False)
    return [make_bucket(*bucket, sent=sent) for bucket in group_into_buckets(pieces, limit)]


def make_bucket(*pieces, sent=None):
    return pack_bucket(list(pieces), BucketBuffer(shared=False), sent).file.tobytes()
