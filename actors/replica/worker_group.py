"""Runs a replica's workers from the replica's process.

The group starts the workers, watches their health, and has them all change weights or expert placement at the same
step. A group never repairs itself: when one worker is lost, the whole replica ends and the controller replaces it.
"""

import asyncio
import contextlib
import functools
import os
import secrets
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal.actors import ray_internals
from shoal.actors.lora.manager import LoraManager
from shoal.actors.policies.expert_placement import split_into_rounds
from shoal.actors.policies.health import StallState
from shoal.actors.protocol.control import (
    HEARTBEAT_SECONDS,
    LOADING_TIMEOUT_SECONDS,
    ExpertLoadReport,
    HostPosition,
    RankInfo,
)
from shoal.actors.protocol.controller_client import AnyActorHandle, LongPollClient
from shoal.actors.protocol.engine_messages import EngineInfo
from shoal.actors.protocol.lora_messages import LoraCatalog
from shoal.actors.protocol.weight_messages import ReplicaTarget
from shoal.actors.replica.group_profiler import WorkerGroupProfiler
from shoal.actors.replica.placement import ReplicaPlacement
from shoal.actors.replica.worker import Worker, WorkerStartResult, WorkerStats
from shoal.actors.replica.worker_handle import RemoteWorker, WorkerHandle, WorkerLostError
from shoal.actors.storage import checkpoint_transfer
from shoal.configs.errors import FleetError
from shoal.configs.layout import read_parallel_layout
from shoal.configs.settings import ModelSettings
from shoal.engine.background_tasks import BackgroundTasks
from shoal.engine.cache.stores.tier_client import TierMetrics
from shoal.engine.distributed.channel import listen
from shoal.engine.distributed.parallel_state import Rendezvous
from shoal.engine.request import EngineStats, SpeculationStats, StepCounters
from shoal.models.shard import ExpertPlacement, ModelShard

T = TypeVar("T")


class WorkerGroup:
    """All the workers of one replica. Call `locate_workers` first, and then `start`."""

    def __init__(self, settings: ModelSettings, placement: ReplicaPlacement, warn: Callable[[str], object]) -> None:
        """Creates the workers. `warn` tells the operator."""
        # Resolves to the reason why the group can no longer be used.
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._settings = settings
        self._layout = read_parallel_layout(settings)
        self._warn = warn
        self._tasks = BackgroundTasks()

        # Each rank's position among all the workers on its node, as the controller last gave it.
        self.host_positions: list[HostPosition] = [(0, 1)] * self._layout.world_size
        self._local_worker = Worker()
        self._assign_ranks([_new_actor(placement, rank) for rank in range(1, self._layout.world_size)])
        self._worker_stats: dict[int, WorkerStats] = {}  # the latest, by rank
        self._shards: list[ModelShard] = []

        self._change_lock = asyncio.Lock()  # held from staging a change until it is applied
        self._num_changes = 0  # a running total of the staged changes that the workers have been told to apply
        self._is_rewriting = False  # whether the workers are loading or releasing memory, which may take long
        self._is_moving_experts = False
        self._num_experts_moved = 0  # a running total since start-up
        self._longest_move_pause_seconds = 0.0

    # Starting and stopping

    async def locate_workers(self) -> None:
        """Finds each worker's node, numbers the ranks, and starts the health check.

        Workers on one node get consecutive ranks, so that the heaviest communication stays within a node.
        """
        self._run(self._check_health())
        locating = asyncio.gather(*(worker.get_location() for worker in self._workers))
        local, *remote = await self._unless_lost(locating)
        order = sorted(range(len(remote)), key=lambda i: (remote[i].node_id != local.node_id, remote[i].node_id))
        self._assign_ranks([self._actors[i] for i in order])
        self.ranks: tuple[RankInfo, ...] = (local, *(remote[i] for i in order))

    async def import_processor(self, name: str, source: str) -> None:
        """Has the workers that sample import a logits processor now, rather than as they start."""
        imports = asyncio.gather(*(leader.import_processor(name, source) for leader in self._leaders))
        try:
            await self._unless_lost(imports)
        except WorkerLostError as error:
            raise WorkerLostError(f"{error} while importing the logits processor {name!r} from {source}") from None

    async def use_hub_token(self, token: str) -> None:
        """Gives every worker the fleet's Hugging Face token."""
        await self._unless_lost(asyncio.gather(*(worker.use_hub_token(token) for worker in self._workers)))

    async def start(
        self, file_sources: list[checkpoint_transfer.FileSource], target: ReplicaTarget
    ) -> list[WorkerStartResult]:
        """Loads the model on every worker, and returns their results in rank order."""
        results = await self._start_workers(file_sources, target)
        for ranks, engine in zip(self._ranks_by_engine(), self.engine_infos(results), strict=True):
            leader = self._workers[ranks[0]]
            await self._unless_lost(leader.set_engine_endpoints(engine.kv_endpoints))

        all_ranks = range(self._layout.world_size)
        model_config = self._local_worker.model_config
        self._shards = [ModelShard(model_config.spec, self._layout, rank) for rank in all_ranks]
        self._placement = self._shards[0].initial_placement()
        self.ranks = tuple(
            replace(info, weight_bytes=result.weight_bytes) for info, result in zip(self.ranks, results, strict=True)
        )

        # Later replicas copy the checkpoint from this one, unless the weight store has the weights.
        self.file_source: checkpoint_transfer.FileSource | None = None
        if not target.engine_state.manifest:  # no manifest means that the weights are still the start-up checkpoint's
            self.file_source = await checkpoint_transfer.serve_checkpoint(model_config.folder, self.ranks[0].node)

        for worker in self._workers:
            self._run(worker.wait_until_ended())
        await self._unless_lost(asyncio.gather(*(self._refresh_stats(rank) for rank in all_ranks)))
        return results

    async def drain(self) -> None:
        """Returns when the gateways have moved every engine's requests elsewhere, or when a worker is lost."""
        with contextlib.suppress(WorkerLostError):
            await self._unless_lost(asyncio.gather(*(worker.drain() for worker in self._workers)))

    def shutdown(self) -> None:
        """Cancels the group's background work and ends every worker."""
        for task in self._tasks:
            task.cancel()
        self._local_worker.stop()
        for actor in self._actors:
            ray.kill(actor)

    def _assign_ranks(self, actors: list[AnyActorHandle]) -> None:
        """Makes `actors` ranks 1, 2 and so on, and builds everything that is indexed by rank."""
        self._actors = actors
        remote_workers = [RemoteWorker(rank, actor) for rank, actor in enumerate(actors, start=1)]
        self._workers: list[WorkerHandle] = [self._local_worker, *remote_workers]
        self._leaders = [worker for rank, worker in enumerate(self._workers) if self._layout.is_leader(rank)]
        self.lora_manager = LoraManager(self._workers, self._leaders, self._settings.max_loras)
        # The number of health checks since each rank last answered. If seconds were counted instead, a pause of this
        # process would make every worker look hung.
        self._silent_ticks = [0] * self._layout.world_size

    async def _start_workers(
        self, file_sources: list[checkpoint_transfer.FileSource], target: ReplicaTarget
    ) -> list[WorkerStartResult]:
        """Starts every worker, and begins to poll each one while it loads."""
        starts = [
            self._workers[rank].start(self._settings, file_sources, target, self.host_positions[rank], rendezvous)
            for rank, rendezvous in enumerate(_plan_rendezvous(self.ranks))
        ]
        all_started = asyncio.gather(*starts)
        for rank in range(self._layout.world_size):
            self._run(self._poll_worker(rank, all_started))
        return await self._unless_lost(all_started)

    def _ranks_by_engine(self) -> list[list[int]]:
        """Returns the ranks of each data-parallel engine, with its leader first."""
        return self._layout.rank_groups("pp_rank", "tp_rank")

    # What the replica's heartbeat reports

    def engine_infos(self, results: list[WorkerStartResult]) -> tuple[EngineInfo, ...]:
        """Returns the description of each engine, completed with the KV endpoints of all its ranks."""
        engines = []
        for ranks in self._ranks_by_engine():
            if engine := results[ranks[0]].engine_info:
                engines.append(replace(engine, kv_endpoints=tuple(results[rank].kv_endpoint for rank in ranks)))
        return tuple(engines)

    def stats(self) -> EngineStats:
        """Returns the statistics of all the replica's engines together. KV usage is their mean."""
        # Only leaders report KV pages, so this takes each engine once.
        engines = [stats.engine_stats for stats in self._worker_stats.values() if stats.engine_stats.kv_pages]
        return EngineStats(
            running=sum(engine.running for engine in engines),
            waiting=sum(engine.waiting for engine in engines),
            kv_usage=sum(engine.kv_usage for engine in engines) / max(len(engines), 1),
            kv_pages=sum(engine.kv_pages for engine in engines),
            page_size=max((engine.page_size for engine in engines), default=0),
            preemptions=sum(engine.preemptions for engine in engines),
            work=functools.reduce(StepCounters.plus, (engine.work for engine in engines), StepCounters()),
            drafts=functools.reduce(SpeculationStats.plus, (engine.drafts for engine in engines), SpeculationStats()),
        )

    def kv_store_stats(self) -> TierMetrics:
        """Returns the KV store's metrics, summed over the workers."""
        totals: TierMetrics = {}
        for stats in self._worker_stats.values():
            for name, value in stats.kv_store_stats.items():
                totals[name] = totals.get(name, 0) + value
        return totals

    def expert_stats(self) -> ExpertLoadReport | None:
        """Returns the experts' placement and load. It is None for a dense model, and until all workers report."""
        if len(self._worker_stats) < self._layout.world_size or not self._shards:
            return None
        moe = self._shards[0].spec.moe
        if not moe or all(stats.expert_counts is None for stats in self._worker_stats.values()):
            return None
        num_layers, num_expert_ranks, _ = self._placement.shape
        token_counts = np.zeros((num_layers, moe.num_experts), np.int64)
        rank_hosts = np.zeros((num_layers, num_expert_ranks), np.int32)
        placement = np.empty_like(self._placement)
        node_ids = [info.node_id for info in self.ranks]
        for rank, shard in enumerate(self._shards):
            stats = self._worker_stats[rank]
            if stats.expert_placement is None or stats.expert_counts is None:
                continue
            # Without expert parallelism, each tensor-parallel rank has a slice of every expert and counts the same
            # tokens, so only the first is read.
            if self._layout.expert_parallel or shard.coords.tp_rank == 0:
                token_counts[shard.moe_layers] += stats.expert_counts
                placement[shard.moe_layers] = stats.expert_placement
                rank_hosts[shard.moe_layers, shard.expert_rank] = node_ids.index(node_ids[rank])
        return ExpertLoadReport(
            placement, rank_hosts, token_counts, self._num_experts_moved, self._longest_move_pause_seconds
        )

    # Following the controller

    async def start_lora_manager(self, catalogs: LongPollClient[LoraCatalog, FleetError]) -> None:
        """Applies the current LoRA catalog, and then follows later ones and pages adapters in the background."""
        await self._follow(catalogs, await catalogs.next_value(), self.lora_manager.apply_catalog)
        self._run(self.lora_manager.run())

    async def follow_targets(self, targets: LongPollClient[ReplicaTarget, FleetError], target: ReplicaTarget) -> None:
        """Applies `target`, which came from `targets`, and then follows the later ones in the background."""
        await self._follow(targets, target, self._apply_target)
        await asyncio.sleep(0)  # lets the acknowledgement go to the controller before the next heartbeat

    def new_profiler(self, replica_id: str) -> WorkerGroupProfiler:
        """Returns a profiler for all the workers."""
        return WorkerGroupProfiler(self._workers, [info.node for info in self.ranks], replica_id)

    def move_experts(self, target: ExpertPlacement) -> None:
        """Starts moving the experts to a new placement in the background, unless another move is under way."""
        if not self._is_moving_experts:
            self._is_moving_experts = True
            self._run(self._move_experts_in_rounds(target))

    async def _follow(
        self, client: LongPollClient[T, FleetError], value: T, apply: Callable[[T], Awaitable[FleetError | None]]
    ) -> None:
        """Applies a long poll's first value, and then each later one in the background.

        What `apply` returns, an error or None, goes to the controller with the next poll.
        """

        async def apply_later_values(error: FleetError | None) -> None:
            while True:
                error = await apply(await client.next_value(error))

        first_error = await self._unless_lost(apply(value))
        self._run(apply_later_values(first_error))

    async def _apply_target(self, target: ReplicaTarget) -> FleetError | None:
        """Brings every worker to the target's weights and engine state.

        Returns the reason why some worker could not prepare the weight version that the target announces as the next,
        or None.
        """
        plans = await asyncio.gather(*(worker.prepare_target(target) for worker in self._workers))
        weights_asleep = "weights" in target.engine_state.asleep
        # Adapters leave the device before the weights do. On waking, the last `set_asleep` below brings them back.
        if weights_asleep:
            await self.lora_manager.set_asleep(True)
        if plans[0].needs_pause:
            async with self._change_lock:
                stage_rewrite = plans[0].needs_rewrite
                self._is_rewriting = stage_rewrite
                await asyncio.gather(*(worker.pause(stage_rewrite) for worker in self._workers))
                if self._is_rewriting:
                    await self._apply_staged_change()
                await asyncio.gather(*(worker.resume() for worker in self._workers))
                self._is_rewriting = False
        await self.lora_manager.set_asleep(weights_asleep)
        return next((plan.error for plan in plans if plan.error), None)

    async def _move_experts_in_rounds(self, target: ExpertPlacement) -> None:
        for placement in split_into_rounds(self._placement, target):
            async with self._change_lock:
                await asyncio.gather(*(worker.stage_expert_move(placement) for worker in self._workers))
                self._num_experts_moved += int((placement != self._placement).sum())
                self._placement = placement
                pause_seconds = await self._apply_staged_change()
                self._longest_move_pause_seconds = max(self._longest_move_pause_seconds, *pause_seconds)
        self._is_moving_experts = False

    async def _apply_staged_change(self) -> list[float]:
        """Applies the change that every worker has staged. Returns the seconds for which it held up each of them."""
        self._num_changes += 1
        return await asyncio.gather(*(worker.apply_staged_changes(self._num_changes) for worker in self._workers))

    # Health

    async def _poll_worker(self, rank: int, all_started: asyncio.Future[Any]) -> None:
        """Calls one worker on every heartbeat: for its statistics, or only for a sign of life while the model loads."""
        while True:
            if all_started.done() and not all_started.exception():
                await self._refresh_stats(rank)
            else:
                await self._workers[rank].get_location()
            self._silent_ticks[rank] = 0
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _refresh_stats(self, rank: int) -> None:
        """Fetches one worker's statistics, and passes its warnings on to the operator."""
        stats = await self._workers[rank].get_stats(self.host_positions[rank])
        self._worker_stats[rank] = stats
        for warning in stats.warnings:
            self._warn(warning)

    async def _check_health(self) -> None:
        """Checks the workers on every heartbeat, and raises WorkerLostError when one has frozen or hung.

        A frozen process stops answering. A hung thread in a live process soon holds up all the other ranks, so it shows
        as a whole group that has work and makes no progress.
        """
        stall = StallState()
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            all_stats = self._worker_stats.values()
            timeout = self._settings.rank_timeout
            if not all_stats:  # the model is still loading
                timeout = max(timeout, LOADING_TIMEOUT_SECONDS)

            self._silent_ticks = [ticks + 1 for ticks in self._silent_ticks]
            late_ranks = [
                str(rank) for rank, ticks in enumerate(self._silent_ticks) if ticks * HEARTBEAT_SECONDS > timeout
            ]
            if late_ranks:
                raise WorkerLostError(f"rank {' or '.join(late_ranks)} has not answered for {timeout:g} s")

            progress = [stats.progress for stats in all_stats]
            has_work = any(stats.has_work for stats in all_stats)
            stall = stall.after_tick(progress, has_work, self._is_rewriting)
            stall_timeout = max([timeout, *(stats.stall_allowance_seconds for stats in all_stats)])
            if self._is_rewriting:
                stall_timeout = max(stall_timeout, LOADING_TIMEOUT_SECONDS)
            if stall.ticks * HEARTBEAT_SECONDS > stall_timeout:
                raise WorkerLostError(f"no rank has made headway for {stall_timeout:g} s")

    async def _unless_lost(self, work: Awaitable[T]) -> T:
        """Returns the result of `work`, or raises WorkerLostError if the group fails first."""
        task: asyncio.Future[Any] = asyncio.ensure_future(work)
        await asyncio.wait([task, self.failure], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise WorkerLostError(self.failure.result())
        result: T = task.result()
        return result

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` in the background. If it raises, the whole group has failed."""
        self._tasks.start(work).add_done_callback(self._record_failure)

    def _record_failure(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error is None or self.failure.done():
            return
        if isinstance(error, WorkerLostError):
            self.failure.set_result(str(error))
        else:
            self.failure.set_result("".join(traceback.format_exception(error)))


def _new_actor(placement: ReplicaPlacement, rank: int) -> AnyActorHandle:
    """Creates a rank's worker actor in its bundle of the replica's placement group."""
    bundle = ray_internals.worker_bundle_index(rank)
    strategy = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), bundle)  # type: ignore[arg-type]
    actor_class: Any = ray.remote(Worker)
    options = placement.actor_options(rank)
    if environment := placement.environment(rank):
        options["runtime_env"] = {"env_vars": environment}  # added to the replica's
    actor: AnyActorHandle = actor_class.options(**options, scheduling_strategy=strategy).remote()
    return actor


def _plan_rendezvous(ranks: tuple[RankInfo, ...]) -> list[Rendezvous | None]:
    """Returns what each rank needs to find the others, or None for a replica of one rank.

    Ranks on one node meet through a file in this process's memory, and ranks on several through a TCP store on rank 0.
    """
    if len(ranks) == 1:
        return [None]
    node_ids = tuple(info.node_id for info in ranks)
    secret = secrets.token_bytes(32)
    store: str | tuple[str, int]
    listener_fd = None
    if len(set(node_ids)) == 1:
        store = f"/proc/{os.getpid()}/fd/{os.memfd_create('shoal')}"
    else:
        listener = listen(ranks[0].node)  # bound here, because torch would listen on every network interface
        store = (ranks[0].node, listener.getsockname()[1])
        listener_fd = listener.detach()
    return [
        Rendezvous(rank, node_ids, info.node, store, secret, listener_fd if rank == 0 else None)
        for rank, info in enumerate(ranks)
    ]
