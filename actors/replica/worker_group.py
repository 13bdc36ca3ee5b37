"""A replica's ranks, from inside it: starts them, watches them, and has them change experts or weights together."""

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
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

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
from shoal.actors.protocol.controller_client import AnyActorHandle, LongPollClient, unwrap_task_error
from shoal.actors.protocol.engine_messages import EngineInfo
from shoal.actors.protocol.weight_messages import ReplicaTarget
from shoal.actors.replica.group_profiler import WorkerGroupProfiler
from shoal.actors.replica.worker import Worker, WorkerStartResult, WorkerStats
from shoal.actors.storage import checkpoint_transfer
from shoal.actors.weights.updater import UpdatePlan
from shoal.configs.errors import StartupError
from shoal.configs.layout import read_parallel_layout
from shoal.configs.settings import ModelSettings
from shoal.engine.background_tasks import BackgroundTasks
from shoal.engine.cache.stores.tier_client import TierMetrics
from shoal.engine.distributed.channel import listen
from shoal.engine.distributed.parallel_state import Rendezvous
from shoal.engine.request import EngineStats, SpeculationStats, StepCounters
from shoal.models.shard import ExpertPlacement, ModelShard

T = TypeVar("T")


class WorkerLostError(StartupError):
    """Its message is all that the operator needs."""


class WorkerGroup:
    def __init__(self, settings: ModelSettings, options: dict[str, Any], warn: Callable[[str], object]) -> None:
        """`options` are Ray's, for one rank's actor."""
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # why it is of no more use
        self._settings, self._layout, self._warn = settings, read_parallel_layout(settings), warn
        self.places: list[HostPosition] = [(0, 1)] * self._layout.world_size
        self._own, self._actors = (
            Worker(),
            [_new_actor(options, bundle) for bundle in range(1, self._layout.world_size)],
        )
        self._vitals: dict[int, WorkerStats] = {}
        self._shards: list[ModelShard] = []
        self._silent = [0] * self._layout.world_size  # in ticks of our own, so that a pause here condemns nobody
        self._tasks = BackgroundTasks()
        self._moving, self._commits, self._moved, self._longest_pause = False, 0, 0, 0.0
        self._one_change, self._rewriting = asyncio.Lock(), False
        stocks = [functools.partial(self._call, rank, "call_lora_cache") for rank in range(self._layout.world_size)]
        leaders = [stock for rank, stock in enumerate(stocks) if self._layout.is_leader(rank)]
        self.lora_manager = LoraManager(stocks, leaders, settings.max_loras)

    async def locate_workers(self) -> None:
        """Also numbers the ranks. Those of one node are neighbours, so that the busiest links stay within it."""
        self._run(self._patrol())
        own, *others = await self._unless_lost(self._call_all("get_location"))
        order = sorted(range(len(others)), key=lambda i: (others[i].node_id != own.node_id, others[i].node_id))
        self._actors, self._silent = [self._actors[i] for i in order], [0] * self._layout.world_size
        self.ranks: tuple[RankInfo, ...] = (own, *(others[i] for i in order))

    async def import_processor(self, name: str, source: str) -> None:
        """Has the ranks that sample import a logits processor, which they would otherwise do as they start."""
        leaders = filter(self._layout.is_leader, range(self._layout.world_size))
        try:
            await self._unless_lost(asyncio.gather(*(self._call(r, "import_processor", name, source) for r in leaders)))
        except WorkerLostError as error:
            raise WorkerLostError(f"{error} while importing the logits processor {name!r} from {source}") from None

    async def start(
        self, donors: list[checkpoint_transfer.FileSource], regime: ReplicaTarget
    ) -> list[WorkerStartResult]:
        calls = (
            self._call(rank, "start", self._settings, donors, regime, self.places[rank], meeting)
            for rank, meeting in enumerate(_meetings(self.ranks))
        )
        starts: asyncio.Future[Any] = asyncio.gather(*calls)
        for rank in range(self._layout.world_size):
            self._run(self._poll(rank, starts))
        started: list[WorkerStartResult] = await self._unless_lost(starts)
        for team, lane in zip(self._layout.rank_groups("pp_rank", "tp_rank"), self.engine_infos(started), strict=True):
            await self._unless_lost(self._call(team[0], "set_engine_endpoints", lane.kv_endpoints))
        self._shards = [
            ModelShard(self._own.model_config.spec, self._layout, rank) for rank in range(self._layout.world_size)
        ]
        self._placement = self._shards[0].initial_placement()
        self.file_source = (
            None
            if regime.engine_state.manifest
            else await checkpoint_transfer.serve_checkpoint(self._own.model_config.folder, self.ranks[0].node)
        )
        self.ranks = tuple(replace(r, weight_bytes=s.weight_bytes) for r, s in zip(self.ranks, started, strict=True))
        for rank in range(self._layout.world_size):
            self._run(self._call(rank, "wait_until_ended"))
        await self._unless_lost(asyncio.gather(*map(self._examine, range(self._layout.world_size))))
        return started

    async def start_lora_manager(self, listener: LongPollClient) -> None:
        """Returns when it knows the catalog, and goes on in the background."""

        async def go_on(answer: str | None) -> None:
            while True:
                answer = await self.lora_manager.apply_catalog(await listener.next_value(answer))

        self._run(go_on(await self._unless_lost(self.lora_manager.apply_catalog(await listener.next_value()))))
        self._run(self.lora_manager.run())

    async def follow_targets(self, listener: LongPollClient, regime: ReplicaTarget) -> None:
        """Returns when it has carried out that regime, and goes on with later ones in the background."""

        async def go_on(answer: str | None) -> None:
            while True:
                answer = await self._converge(await listener.next_value(answer))

        self._run(go_on(await self._unless_lost(self._converge(regime))))
        await asyncio.sleep(0)  # so that the controller hears of it before the next heartbeat

    def new_profiler(self, replica: str) -> WorkerGroupProfiler:
        calls = [functools.partial(self._call, rank) for rank in range(self._layout.world_size)]
        return WorkerGroupProfiler(calls, [rank.node for rank in self.ranks], replica)

    def engine_infos(self, started: list[WorkerStartResult]) -> tuple[EngineInfo, ...]:
        teams = self._layout.rank_groups("pp_rank", "tp_rank")
        return tuple(
            replace(lane, kv_endpoints=tuple(started[rank].kv_endpoint for rank in team))
            for team in teams
            if (lane := started[team[0]].engine_info)
        )

    def stats(self) -> EngineStats:
        lanes = [vitals.engine_stats for vitals in self._vitals.values() if vitals.engine_stats.kv_pages]
        return EngineStats(
            running=sum(lane.running for lane in lanes),
            waiting=sum(lane.waiting for lane in lanes),
            kv_usage=sum(lane.kv_usage for lane in lanes) / (len(lanes) or 1),
            kv_pages=sum(lane.kv_pages for lane in lanes),
            page_size=max((lane.page_size for lane in lanes), default=0),
            preemptions=sum(lane.preemptions for lane in lanes),
            work=functools.reduce(StepCounters.plus, (lane.work for lane in lanes), StepCounters()),
            drafts=functools.reduce(SpeculationStats.plus, (lane.drafts for lane in lanes), SpeculationStats()),
        )

    def kv_store_stats(self) -> TierMetrics:
        total: TierMetrics = {}
        for vitals in self._vitals.values():
            total |= {name: total.get(name, 0) + value for name, value in vitals.kv_store_stats.items()}
        return total

    def expert_stats(self) -> ExpertLoadReport | None:
        if len(self._vitals) < self._layout.world_size or not self._shards or not (mixture := self._shards[0].spec.moe):
            return None
        layers, ranks, _ = self._placement.shape
        counts, hosts = np.zeros((layers, mixture.num_experts), np.int64), np.zeros((layers, ranks), np.int32)
        nodes, placement = [rank.node_id for rank in self.ranks], np.empty_like(self._placement)
        for rank, shard in enumerate(self._shards):
            own = self._vitals[rank]
            # Parts that have a slice of each expert all count the same tokens.
            if (
                own.expert_placement is not None
                and own.expert_counts is not None
                and (self._layout.expert_parallel or shard.coords.tp_rank == 0)
            ):
                counts[shard.moe_layers] += own.expert_counts
                placement[shard.moe_layers] = own.expert_placement
                hosts[shard.moe_layers, shard.expert_rank] = nodes.index(nodes[rank])
        return ExpertLoadReport(placement, hosts, counts, self._moved, self._longest_pause)

    def move_experts(self, target: ExpertPlacement) -> None:
        """Returns at once. It does nothing while another move is under way."""
        if not self._moving:
            self._moving = True
            self._run(self._move(target))

    async def drain(self) -> None:
        """Returns when the gateways have moved the requests of every lane, or a rank is lost."""
        with contextlib.suppress(WorkerLostError):
            await self._unless_lost(self._call_all("drain"))

    def shutdown(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._own.stop()
        for actor in self._actors:
            ray.kill(actor)

    async def _move(self, target: ExpertPlacement) -> None:
        for placement in split_into_rounds(self._placement, target):
            async with self._one_change:
                await self._call_all("stage_expert_move", placement)
                self._moved += int((placement != self._placement).sum())
                self._placement = placement
                self._longest_pause = max(self._longest_pause, *await self._commit())
        self._moving = False

    async def _converge(self, regime: ReplicaTarget) -> str | None:
        prepared: list[UpdatePlan] = await self._call_all("prepare_target", regime)
        if sleeps := "weights" in regime.engine_state.asleep:
            await self.lora_manager.set_asleep(True)
        if prepared[0].needs_pause:
            async with self._one_change:
                self._rewriting = prepared[0].needs_rewrite
                await self._call_all("pause", self._rewriting)
                if self._rewriting:
                    await self._commit()
                await self._call_all("resume")
                self._rewriting = False
        await self.lora_manager.set_asleep(sleeps)
        return next((own.error for own in prepared if own.error), None)

    async def _commit(self) -> list[float]:
        self._commits += 1
        return await self._call_all("commit", self._commits)

    async def _poll(self, rank: int, starts: asyncio.Future[Any]) -> None:
        while True:
            if starts.done() and not starts.exception():
                await self._examine(rank)
            else:
                await self._call(rank, "get_location")
            self._silent[rank] = 0
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _examine(self, rank: int) -> None:
        vitals = self._vitals[rank] = await self._call(rank, "get_stats", self.places[rank])
        for warning in vitals.warnings:
            self._warn(warning)

    async def _patrol(self) -> None:
        """A frozen process stops answering. A rank that is stuck in a live one soon holds up all the others."""
        stall = StallState()
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            seconds = max(self._settings.rank_timeout, 0 if self._vitals else LOADING_TIMEOUT_SECONDS)
            self._silent = [ticks + 1 for ticks in self._silent]
            if late := [str(rank) for rank, ticks in enumerate(self._silent) if ticks * HEARTBEAT_SECONDS > seconds]:
                raise WorkerLostError(f"rank {' or '.join(late)} has not answered for {seconds:g} s")
            headway = [vitals.progress for vitals in self._vitals.values()]
            awake = any(vitals.awake for vitals in self._vitals.values())
            stall = stall.after_tick(headway, awake, self._rewriting)
            seconds = max([seconds, *(vitals.stall_allowance_seconds for vitals in self._vitals.values())])
            if self._rewriting:
                seconds = max(seconds, LOADING_TIMEOUT_SECONDS)
            if stall.ticks * HEARTBEAT_SECONDS > seconds:
                raise WorkerLostError(f"no rank has made headway for {seconds:g} s")

    async def _unless_lost(self, work: Awaitable[T]) -> T:
        doing: asyncio.Future[Any] = asyncio.ensure_future(work)
        await asyncio.wait([doing, self.failure], return_when=asyncio.FIRST_COMPLETED)
        if not doing.done():
            raise WorkerLostError(self.failure.result())
        result: T = doing.result()
        return result

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        """In the background. Whatever it raises is the group's fault."""

        def finished(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self.failure.done():
                known = isinstance(error, WorkerLostError)
                self.failure.set_result(str(error) if known else "".join(traceback.format_exception(error)))

        self._tasks.start(work).add_done_callback(finished)

    async def _call_all(self, method: str, *arguments: object) -> list[Any]:
        return await asyncio.gather(*(self._call(rank, method, *arguments) for rank in range(self._layout.world_size)))

    async def _call(self, rank: int, method: str, *arguments: object) -> Any:
        try:
            call = getattr(self._actors[rank - 1], method).remote if rank else getattr(self._own, method)
            return await call(*arguments)
        except RayActorError:
            raise WorkerLostError(f"rank {rank} died") from None
        except RayTaskError as error:
            raise unwrap_task_error(error) from None


def _new_actor(options: dict[str, Any], bundle: int) -> AnyActorHandle:
    strategy = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), bundle)  # type: ignore[arg-type]
    actors: Any = ray.remote(Worker)
    actor: AnyActorHandle = actors.options(**options, scheduling_strategy=strategy).remote()
    return actor


def _meetings(ranks: tuple[RankInfo, ...]) -> list[Rendezvous | None]:
    if len(ranks) == 1:
        return [None]
    hosts, secret, listener = tuple(rank.node_id for rank in ranks), secrets.token_bytes(32), None
    store: str | tuple[str, int]
    if len(set(hosts)) == 1:
        store = f"/proc/{os.getpid()}/fd/{os.memfd_create('shoal')}"
    else:  # bound by us, since torch would bind every interface
        listening = listen(ranks[0].node)
        store, listener = (ranks[0].node, listening.getsockname()[1]), listening.detach()
    return [Rendezvous(i, hosts, rank.node, store, secret, None if i else listener) for i, rank in enumerate(ranks)]
