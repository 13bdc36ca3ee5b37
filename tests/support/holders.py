"""A store of weights and a rank's holder, with no Ray between them."""

from dataclasses import replace

import torch

from shoal.actors.weights.archive import Archive, Version
from shoal.actors.weights.decrees import Regime, Stance
from shoal.actors.weights.depot import Inbox
from shoal.actors.weights.holder import Holder
from shoal.client.packing import Buffer, pack
from shoal.client.pieces import fill_buckets, list_pieces, name_tensors
from shoal.configs.engine import EngineConfig
from shoal.engine.engine import Engine
from tests.support.engines import run
from tests.support.versions import pairs, request

SMALL = {"max_num_seqs": 4, "max_model_len": 64, "kv_cache_memory_bytes": 2 << 20}


async def make_current(archive, staging):
    """Gives its manifest."""
    manifest = await archive.seal(staging, archive.tensors(archive.saved.current))
    archive.save(current=Version("new", manifest), previous=archive.saved.current)
    archive.close(staging)
    return manifest


class Bench:
    """A store, and one engine on a node that cannot see its folder."""

    def __init__(self, folder, scratch, ops=None, **settings):
        self.config = EngineConfig(model=str(folder), **SMALL | settings)
        self.archive, self.engine = Archive(scratch / "store", "owner", durable=True), Engine(self.config, ops)
        self.holder, self.stance, self.commits = Holder("node", scratch / "node"), Stance(), 0

    async def __aenter__(self):
        self.store = replace(await self.archive.listen("127.0.0.1"), mark="elsewhere")
        self.card = await self.archive.adopt(self.config, [])
        await self.holder.start(self.config, Regime(self.stance, self.store), "127.0.0.1")
        return self

    async def __aexit__(self, *_):
        pass

    async def stage(self, *buckets):
        staging, archive = self.archive.open(self.config, self.card), self.archive
        for bucket in buckets:
            async with Inbox(archive.folder.parent / "inbox", "127.0.0.1").new_file(self.store) as (path, upload):
                path.write_bytes(bucket)
                await archive.take(staging, upload, "the body")
        return await make_current(archive, staging)

    async def take(self, **stance):
        self.stance, runner = replace(self.stance, **stance), self.engine.runner
        if (await self.holder.prepare(runner, Regime(self.stance, self.store))).rewrites:
            runner.stage(lambda: self.holder.rewrite(runner))
            self.commits += 1
            self.engine.commit(self.commits)
            run(self.engine)
        self.holder.resume(self.engine)
        self.holder.finish()

    async def push(self, weights, limit=1 << 30, sent=None):
        await self.take(manifest=await self.stage(*buckets(weights, self.engine.ops.dtype, limit, sent)))

    def answer(self):
        return answer(self.engine)


def answer(engine):
    return pairs(run(engine, request(tokens=4))["r"])


def buckets(weights, dtype=torch.float32, limit=1 << 30, sent=None):
    pieces = list_pieces(name_tensors(weights)[0], dtype, tied=False, leads=True, gather=False)
    return [bucket(*own, sent=sent) for own in fill_buckets(pieces, limit)]


def bucket(*pieces, sent=None):
    return pack(list(pieces), Buffer(shared=False), sent).file.tobytes()
