"""A worker: the process that holds one rank's share of a replica's model.

Rank 0 lives in the replica's process, and every other rank is a Ray actor. `WorkerGroup` calls them all through
`WorkerHandle`, so a public method that is added here also needs one in `RemoteWorker`.
"""

import asyncio
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shoal.actors.lora.worker_cache import WorkerLoraCache
from shoal.actors.protocol.connection import Address
from shoal.actors.protocol.control import LOADING_TIMEOUT_SECONDS, HostPosition, RankInfo
from shoal.actors.protocol.controller_client import session_folder
from shoal.actors.protocol.engine_messages import EngineInfo, KVEndpoint
from shoal.actors.protocol.hub_token import use_hub_token
from shoal.actors.protocol.lora_messages import LoraCatalog
from shoal.actors.protocol.profiling import ProfileRequest
from shoal.actors.protocol.weight_messages import ReplicaTarget
from shoal.actors.replica import heap
from shoal.actors.replica.compilers import compiler_cpu_seconds
from shoal.actors.replica.engine_server import EngineServer
from shoal.actors.replica.worker_profiler import WorkerProfiler
from shoal.actors.storage import checkpoint_transfer
from shoal.actors.weights.updater import UpdatePlan, WeightUpdater
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import FleetError
from shoal.engine.cache.stores.tier_client import TierMetrics
from shoal.engine.distributed.expert_moves import stage_expert_moves
from shoal.engine.distributed.parallel_state import Rendezvous
from shoal.engine.engine import Engine
from shoal.engine.loop import RankDriver
from shoal.engine.lora import LoraSlotUsage
from shoal.engine.request import EngineStats
from shoal.engine.sampling.custom import load_processor
from shoal.models.config import ModelConfig
from shoal.models.shard import ExpertPlacement


@dataclass(frozen=True)
class WorkerStartResult:
    """The result of starting a worker, once its model has loaded."""

    engine_info: EngineInfo | None  # None unless the worker is an engine's leader
    kv_endpoint: KVEndpoint
    weights_from: str | None  # the node that the checkpoint was copied from, if it was copied
    numerics: str
    why_not_deterministic: str | None
    weight_bytes: int
    file_cache_address: Address | None  # None if the worker's node can read the weight store's folder directly


@dataclass(frozen=True)
class WorkerStats:
    """The statistics that a worker reports on every heartbeat."""

    engine_stats: EngineStats
    has_work: bool  # whether its engine loop has work to do
    progress: tuple[float, ...]  # counters that keep changing for as long as work goes on
    expert_counts: NDArray[np.int64] | None  # tokens routed to each expert: [the worker's MoE layers, experts]
    expert_placement: ExpertPlacement | None  # the placement that those layers now use
    warnings: list[str]
    kv_store_stats: TierMetrics
    stall_allowance_seconds: float = 0.0  # how long the current work may take without any change in `progress`


class Worker:
    """Runs one rank of a replica: its engine loop, its server, its LoRA cache and its part in weight updates.

    Changes that all ranks must make at the same step, such as new weights or moved experts, take two calls. The first
    stages the change on each rank, and `apply_staged_changes` then applies it between two steps.
    """

    def __init__(self) -> None:
        heap.start_malloc_trim_thread()
        self._location = RankInfo.for_this_process()
        self._host_position: HostPosition | None = None  # the position that the host's cores were last assigned for
        self._staged_change: Future[float] = Future()  # resolves to the seconds that applying the change took
        self._profiler: WorkerProfiler | None = None
        self._last_progress: tuple[float, ...] = ()  # the progress counters at the previous `get_stats`
        self._weight_updater = WeightUpdater(self._location.node_id, session_folder() / "weights")

    # Starting and stopping

    async def get_location(self) -> RankInfo:
        """Returns the worker's node and process id. It can be called while the model is still loading."""
        return self._location

    @property
    def model_config(self) -> ModelConfig:
        return self._runner.model_config

    async def import_processor(self, name: str, source: str) -> None:
        """Imports a custom logits processor."""
        await asyncio.to_thread(load_processor, name, source)

    async def use_hub_token(self, token: str) -> None:
        """Has this process use the fleet's Hugging Face token."""
        use_hub_token(token)

    async def start(
        self,
        config: EngineConfig,
        file_sources: list[checkpoint_transfer.FileSource],
        target: ReplicaTarget,
        host_position: HostPosition,
        rendezvous: Rendezvous | None,
    ) -> WorkerStartResult:
        """Loads the model and starts serving. Raises the error that stopped the model from loading, if one did.

        The weights come from the fleet's weight store if it has the current version, or else from a running replica
        among `file_sources`, or else from the configured checkpoint.
        """
        weights_from = None
        spans_nodes = rendezvous is not None and len(set(rendezvous.hosts)) > 1
        if stored_config := await self._weight_updater.start(config, target, self._location.node, spans_nodes):
            config = stored_config
        else:
            cache_folder = session_folder() / "models"
            config, weights_from = await checkpoint_transfer.fetch_checkpoint(config, file_sources, cache_folder)
        self._server = EngineServer(config, host_position, rendezvous)
        self._loop = self._server.engine_loop
        engine_info, kv_endpoint = await self._server.listen(self._location.node)
        self._runner = self._loop.started.result()
        self._lora_cache = WorkerLoraCache(config, self._server, session_folder() / "adapters")
        return WorkerStartResult(
            engine_info=engine_info,
            kv_endpoint=kv_endpoint,
            weights_from=weights_from,
            numerics=self._runner.numerics,
            why_not_deterministic=self._runner.why_not_deterministic,
            weight_bytes=self._runner.model.weight_bytes(),
            file_cache_address=self._weight_updater.file_cache_address,
        )

    async def set_engine_endpoints(self, kv_endpoints: tuple[KVEndpoint, ...]) -> None:
        """Tells an engine's leader where the KV pages of each of the engine's ranks can be reached."""
        self._server.page_server.engine_endpoints = kv_endpoints

    async def wait_until_ended(self) -> None:
        """Returns when the engine loop ends, or raises the error that ended it."""
        await asyncio.shield(asyncio.wrap_future(self._loop.ended))

    async def drain(self) -> None:
        """Keeps serving until every gateway has moved its requests elsewhere and disconnected."""
        await self._server.drain()

    def stop(self) -> None:
        """Stops the engine loop and closes the gateways' connections. Remote workers are killed instead."""
        self._server.stop()

    # Statistics and health

    async def get_stats(self, host_position: HostPosition) -> WorkerStats:
        """Returns the worker's statistics, with the warnings that have arisen since the last call.

        If the worker's position among those on its node has changed, this also reassigns its share of the cores.
        """
        if host_position != self._host_position:
            self._host_position = host_position
            self._loop.submit(lambda driver: self._assign_host_cores(driver, host_position))

        expert_store = self._runner.model.expert_store
        expert_counts = None
        expert_placement = None
        if expert_store:
            expert_counts = (await asyncio.to_thread(expert_store.token_counts.to, "cpu", copy=True)).numpy()
            expert_placement = expert_store.placement
        pending = self._server.warnings
        warnings = [f"on {self._location.node}, {pending.popleft()}" for _ in range(len(pending))]
        progress = await self._sample_progress()
        stall_allowance_seconds = self._stall_allowance_seconds()
        return WorkerStats(
            engine_stats=self._loop.stats,
            has_work=not self._loop.is_idle,
            progress=progress,
            expert_counts=expert_counts,
            expert_placement=expert_placement,
            warnings=warnings,
            kv_store_stats=self._server.kv_store_stats(),
            stall_allowance_seconds=stall_allowance_seconds,
        )

    async def _sample_progress(self) -> tuple[float, ...]:
        """Returns the counters that show whether work is going on, the last being the compilers' processor time.

        A kernel that is being compiled holds up the step, but is no hang. The compilers' processes are looked for only
        when no other counter has changed, because finding them reads all of /proc.
        """
        progress = (self._loop.num_iterations, self._runner.backend.progress(), self._loop.is_blocked_by_encoder)
        is_stuck = progress == self._last_progress and not self._loop.is_idle
        self._last_progress = progress
        compiler_seconds = await asyncio.to_thread(compiler_cpu_seconds) if is_stuck else 0.0
        return *progress, compiler_seconds

    def _stall_allowance_seconds(self) -> float:
        if self._loop.is_blocked_by_encoder:
            return LOADING_TIMEOUT_SECONDS
        return self._runner.step_times.timeout_seconds()

    def _assign_host_cores(self, driver: RankDriver, host_position: HostPosition) -> None:
        index, num_workers_on_host = host_position
        warning = driver.runner.backend.assign_host_cores(index, num_workers_on_host)
        if warning and index == num_workers_on_host - 1:  # only one worker warns for the whole node
            self._server.warnings.append(warning)

    # Changes of weights, engine state and expert placement

    async def prepare_target(self, target: ReplicaTarget) -> UpdatePlan:
        """Fetches and checks what a new target needs, while steps go on, and returns what applying it will take."""
        return await self._weight_updater.prepare(self._runner, target)

    async def pause(self, stage_rewrite: bool) -> None:
        """Pauses the engine that this worker leads, and returns once no step of its requests is under way.

        With `stage_rewrite`, any worker, leader or not, first stages the change to its memory that the prepared target
        needs, such as new weights or going to sleep.
        """
        if stage_rewrite:
            self._staged_change = self._runner.stage_change(lambda: self._weight_updater.rewrite(self._runner))
        if self._loop.is_leader:
            await asyncio.wrap_future(self._loop.call_with_engine(_pause_engine))

    async def resume(self) -> None:
        """Puts the prepared target into effect after `pause`. The engine stays paused if the target says so."""
        if self._loop.is_leader:
            await asyncio.wrap_future(self._loop.call_with_engine(self._weight_updater.resume))
        self._weight_updater.finish()

    async def stage_expert_move(self, placement: ExpertPlacement) -> None:
        """Copies in the experts that a new placement gives this rank, while steps go on, and stages the switch."""
        expert_store = self._runner.model.expert_store
        transfer_group = self._runner.parallel_state.expert_transfer_group
        if expert_store and "weights" in self._weight_updater.engine_state.asleep:
            # Nothing is copied, because waking fills each slot with its new expert.
            switch = expert_store.stage_placement(placement[expert_store.shard.moe_layers], lambda _: None)
            self._staged_change = self._runner.stage_change(switch)
        elif expert_store and transfer_group:
            local_placement = placement[expert_store.shard.moe_layers]
            switch = await asyncio.to_thread(stage_expert_moves, expert_store, transfer_group, local_placement)
            self._staged_change = self._runner.stage_change(switch)
        else:
            # A pipeline stage with no MoE layer stages an empty change, so that all ranks count the same changes.
            self._staged_change = self._runner.stage_change(lambda: None)

    async def apply_staged_changes(self, num_changes_due: int) -> float:
        """Applies the staged change between two steps, and returns the seconds for which it held up the next one.

        Every rank must have staged the change. `num_changes_due` is the running total of the replica's staged changes
        since start-up, including this one.
        """
        self._loop.submit(lambda driver: driver.apply_changes_up_to(num_changes_due))
        return await asyncio.shield(asyncio.wrap_future(self._staged_change))

    # LoRA adapters. `LoraManager` calls these, and `LoraWorker` documents them.

    async def get_lora_budget(self) -> tuple[int, int]:
        return await self._lora_cache.get_lora_budget()

    async def apply_lora_catalog(self, catalog: LoraCatalog) -> FleetError | None:
        return await self._lora_cache.apply_lora_catalog(catalog)

    async def set_lora_slot(self, slot: int, adapter_id: str | None) -> str | None:
        return await self._lora_cache.set_lora_slot(slot, adapter_id)

    async def wait_for_lora_demand(self) -> None:
        await self._lora_cache.wait_for_lora_demand()

    async def publish_lora_slots(self, slots: dict[str, int]) -> LoraSlotUsage:
        return await self._lora_cache.publish_lora_slots(slots)

    async def fail_lora_requests(self, adapter_id: str, reason: str) -> None:
        await self._lora_cache.fail_lora_requests(adapter_id, reason)

    # Profiling

    async def start_profile(self, request: ProfileRequest, name: str) -> None:
        """Starts profiling this worker's steps. `name` becomes part of the trace file's name."""
        profiler = WorkerProfiler(self._loop, request, session_folder() / "profiles", name)
        await profiler.start()
        self._profiler = profiler

    async def stop_profile(self) -> str | None:
        """Ends the profile and returns the path of its trace, or None if no profile was started."""
        profiler = self._profiler
        self._profiler = None
        return await profiler.stop() if profiler else None


def _pause_engine(engine: Engine) -> None:
    engine.paused = True
