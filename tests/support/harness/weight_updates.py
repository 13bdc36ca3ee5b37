"""A store of weights and a rank's holder, with no Ray between them."""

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


async def make_current(archive, staging):
    """Gives its manifest."""
    manifest = await archive.seal(staging, archive.tensors(archive.state.current))
    archive.save(current=WeightVersion("new", manifest), previous=archive.state.current)
    archive.close_staging(staging)
    return manifest


class WeightUpdateHarness:
    """A store, and one engine on a node that cannot see its folder."""

    def __init__(self, folder, scratch, ops=None, **settings):
        self.config = EngineConfig(model=str(folder), **SMALL_SETTINGS | settings)
        self.archive, self.engine = WeightStore(scratch / "store", "owner", durable=True), Engine(self.config, ops)
        self.holder, self.stance, self.commits = WeightUpdater("node", scratch / "node"), EngineState(), 0

    async def __aenter__(self):
        self.store = replace(await self.archive.listen("127.0.0.1"), marker="elsewhere")
        self.card = await self.archive.import_checkpoint(self.config, [])
        await self.holder.start(self.config, ReplicaTarget(self.stance, self.store), "127.0.0.1")
        return self

    async def __aexit__(self, *_):
        pass

    async def stage(self, *buckets):
        staging, archive = self.archive.open_staging(self.config, self.card), self.archive
        for bucket in buckets:
            async with UploadInbox(archive.folder.parent / "inbox", "127.0.0.1").new_file(self.store) as (path, upload):
                path.write_bytes(bucket)
                await archive.add_upload(staging, upload, "the body")
        return await make_current(archive, staging)

    async def take(self, **stance):
        self.stance, runner = replace(self.stance, **stance), self.engine.runner
        if (await self.holder.prepare(runner, ReplicaTarget(self.stance, self.store))).needs_rewrite:
            runner.stage_change(lambda: self.holder.rewrite(runner))
            self.commits += 1
            self.engine.commit_staged_changes(self.commits)
            run_requests(self.engine)
        self.holder.resume(self.engine)
        self.holder.finish()

    async def push(self, weights, limit=1 << 30, sent=None):
        await self.take(manifest=await self.stage(*make_buckets(weights, self.engine.backend.dtype, limit, sent)))

    def answer(self):
        return sample_output(self.engine)


def sample_output(engine):
    return output_token_logprobs(run_requests(engine, make_engine_request(tokens=4))["r"])


def make_buckets(weights, dtype=torch.float32, limit=1 << 30, sent=None):
    pieces = iter_tensor_pieces(get_named_tensors(weights)[0], dtype, tied=False, leads=True, gather=False)
    return [make_bucket(*own, sent=sent) for own in group_into_buckets(pieces, limit)]


def make_bucket(*pieces, sent=None):
    return pack_bucket(list(pieces), BucketBuffer(shared=False), sent).file.tobytes()
