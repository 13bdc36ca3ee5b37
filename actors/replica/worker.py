"""One rank of a replica. Rank 0 lives in the replica's own process, and each other is a Ray actor."""

import asyncio
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.actors.lora.worker_cache import WorkerLoraCache
from shoal.actors.protocol.connection import Address
from shoal.actors.protocol.control import LOADING_TIMEOUT_SECONDS, HostPosition, RankInfo
from shoal.actors.protocol.controller_client import session_folder
from shoal.actors.protocol.engine_messages import EngineInfo, KVEndpoint
from shoal.actors.protocol.profiling import ProfileRequest
from shoal.actors.protocol.weight_messages import ReplicaTarget
from shoal.actors.replica import heap
from shoal.actors.replica.compilers import compiler_cpu_seconds
from shoal.actors.replica.engine_server import EngineServer
from shoal.actors.replica.worker_profiler import WorkerProfiler
from shoal.actors.storage import checkpoint_transfer
from shoal.actors.weights.updater import UpdatePlan, WeightUpdater
from shoal.configs.engine import EngineConfig
from shoal.engine.cache.stores.tier_client import TierMetrics
from shoal.engine.distributed.expert_moves import stage_expert_moves
from shoal.engine.distributed.parallel_state import Rendezvous
from shoal.engine.loop import RankDriver
from shoal.engine.request import EngineStats
from shoal.engine.sampling.custom import load_processor
from shoal.models.config import ModelConfig
from shoal.models.shard import ExpertPlacement


@dataclass(frozen=True)
class WorkerStartResult:
    engine_info: EngineInfo | None  # if it leads one
    kv_endpoint: KVEndpoint
    weights_from: str | None
    numerics: str
    why_not_deterministic: str | None
    weight_bytes: int
    file_cache_address: Address | None


@dataclass(frozen=True)
class WorkerStats:
    engine_stats: EngineStats
    awake: bool
    progress: tuple[float, ...]  # changes for as long as work goes on
    expert_counts: NDArray[np.int64] | None  # of its sparse layers' experts
    expert_placement: ExpertPlacement | None  # of those, as its steps now use it
    warnings: list[str]
    kv_store_stats: TierMetrics
    stall_allowance_seconds: float = 0.0  # seconds that the work under way may take with no sign of headway


class Worker:
    def __init__(self) -> None:
        heap.start_malloc_trim_thread()
        self._here = RankInfo.for_this_process()
        self._place: HostPosition | None = None
        self._flipped: Future[float] = Future()
        self._profile: WorkerProfiler | None = None
        self._last_headway: tuple[float, ...] = ()
        self._holder = WeightUpdater(self._here.node_id, session_folder() / "weights")

    async def get_location(self) -> RankInfo:
        return self._here

    @property
    def model_config(self) -> ModelConfig:
        return self._runner.model_config

    async def import_processor(self, name: str, source: str) -> None:
        await asyncio.to_thread(load_processor, name, source)

    async def start(
        self,
        config: EngineConfig,
        donors: list[checkpoint_transfer.FileSource],
        regime: ReplicaTarget,
        place: HostPosition,
        meeting: Rendezvous | None,
    ) -> WorkerStartResult:
        """Waits for the model to load, and raises what stopped it."""
        if stored := await self._holder.start(config, regime, self._here.node):
            config, weights_from = stored, None
        else:
            config, weights_from = await checkpoint_transfer.fetch_checkpoint(
                config, donors, session_folder() / "models"
            )
        self._server = EngineServer(config, place, meeting)
        self._loop = self._server.engine_loop
        lane, port = await self._server.listen(self._here.node)
        self._runner = runner = self._loop.started.result()
        self._stock = WorkerLoraCache(config, self._server, session_folder() / "adapters")
        numerics = (runner.numerics, runner.why_not_deterministic)
        return WorkerStartResult(
            lane, port, weights_from, *numerics, runner.model.weight_bytes(), self._holder.file_cache_address
        )

    async def set_engine_endpoints(self, team: tuple[KVEndpoint, ...]) -> None:
        """For a leader: its lane's ranks."""
        self._server.page_server.engine_endpoints = team

    async def wait_until_ended(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._loop.ended))

    async def get_stats(self, place: HostPosition) -> WorkerStats:
        if place != self._place:
            self._place = place
            self._loop.submit(lambda worker: self._share_host(worker, place))
        loop, experts = self._loop, self._runner.model.expert_store
        counts = (await asyncio.to_thread(experts.token_counts.to, "cpu", copy=True)).numpy() if experts else None
        pending = self._server.warnings
        warnings = [f"on {self._here.node}, {pending.popleft()}" for _ in range(len(pending))]
        placement = experts.placement if experts else None
        headway = await self._headway()
        allowance = LOADING_TIMEOUT_SECONDS if loop.is_blocked_by_encoder else self._runner.step_times.timeout_seconds()
        stores = self._server.kv_store_stats()
        return WorkerStats(loop.stats, not loop.is_idle, headway, counts, placement, warnings, stores, allowance)

    async def stage_expert_move(self, placement: ExpertPlacement) -> None:
        """Brings this rank's new experts, while steps go on."""
        store, movers = self._runner.model.expert_store, self._runner.parallel_state.expert_transfer_group
        if store and "weights" in self._holder.engine_state.asleep:  # waking fills each slot with its new expert
            self._flipped = self._runner.stage_change(
                store.stage_placement(placement[store.shard.moe_layers], lambda cells: None)
            )
        elif store and movers:
            flip = await asyncio.to_thread(stage_expert_moves, store, movers, placement[store.shard.moe_layers])
            self._flipped = self._runner.stage_change(flip)
        else:  # a stage with no sparse layer still counts the commit
            self._flipped = self._runner.stage_change(lambda: None)

    async def call_lora_cache(self, method: str, *arguments: object) -> Any:
        return await self._stock.call(method, *arguments)

    async def prepare_target(self, regime: ReplicaTarget) -> UpdatePlan:
        return await self._holder.prepare(self._runner, regime)

    async def pause(self, rewriting: bool) -> None:
        """Returns when no step of its own lane's requests is under way."""
        if rewriting:
            self._flipped = self._runner.stage_change(lambda: self._holder.rewrite(self._runner))
        if self._loop.is_leader:
            await asyncio.wrap_future(self._loop.call_with_engine(lambda engine: setattr(engine, "paused", True)))

    async def resume(self) -> None:
        if self._loop.is_leader:
            await asyncio.wrap_future(self._loop.call_with_engine(self._holder.resume))
        self._holder.finish()

    async def commit(self, count: int) -> float:
        """For when every rank has staged. Gives the seconds that the flip held up a step."""
        self._loop.submit(lambda worker: worker.commit_staged_changes(count))
        return await asyncio.shield(asyncio.wrap_future(self._flipped))

    async def start_profile(self, order: ProfileRequest, name: str) -> None:
        profile = WorkerProfiler(self._loop, order, session_folder() / "profiles", name)
        await profile.start()
        self._profile = profile

    async def stop_profile(self) -> str | None:
        """Gives its file."""
        profile, self._profile = self._profile, None
        return await profile.stop() if profile else None

    async def drain(self) -> None:
        await self._server.drain()

    def stop(self) -> None:
        self._server.stop()

    async def _headway(self) -> tuple[float, ...]:
        """Compilers are looked for only when there is no other headway, since that reads all of /proc."""
        headway = (self._loop.num_iterations, self._runner.backend.progress(), self._loop.is_blocked_by_encoder)
        is_stuck = headway == self._last_headway and not self._loop.is_idle
        self._last_headway = headway
        return *headway, await asyncio.to_thread(compiler_cpu_seconds) if is_stuck else 0.0

    def _share_host(self, worker: RankDriver, place: HostPosition) -> None:
        warning = worker.runner.backend.assign_host_cores(*place)
        if warning and place[0] == place[1] - 1:  # one voice for the node
            self._server.warnings.append(warning)
