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

from shoal.actors import relay
from shoal.actors.adapters.pager import Pager
from shoal.actors.contact import Handle, Listener, unwrapped
from shoal.actors.group_profile import GroupProfile
from shoal.actors.messages import HEARTBEAT_SECONDS, LOADING_SILENCE, ExpertReport, Place, RankReport
from shoal.actors.policies.health import Stall
from shoal.actors.policies.placement import rounds
from shoal.actors.rank import Rank, Started, Vitals
from shoal.actors.weights.decrees import Regime
from shoal.actors.weights.holder import Prepared
from shoal.actors.wire import LaneInfo
from shoal.configs.errors import StartupError
from shoal.configs.layout import read_layout
from shoal.configs.settings import ModelSettings
from shoal.engine.channel import listen
from shoal.engine.group import Meeting
from shoal.engine.request import Drafts, Stats, Work
from shoal.engine.stores.level import Readings
from shoal.engine.tasks import Tasks
from shoal.models.shard import Placement, Shard

T = TypeVar("T")


class RankLost(StartupError):
    """Its message is all that the operator needs."""


class RankGroup:
    def __init__(self, settings: ModelSettings, options: dict[str, Any], warn: Callable[[str], object]) -> None:
        """`options` are Ray's, for one rank's actor."""
        self.fault: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # why it is of no more use
        self._settings, self._layout, self._warn = settings, read_layout(settings), warn
        self.places: list[Place] = [(0, 1)] * self._layout.size
        self._own, self._actors = Rank(), [_new_actor(options, bundle) for bundle in range(1, self._layout.size)]
        self._vitals: dict[int, Vitals] = {}
        self._shards: list[Shard] = []
        self._silent = [0] * self._layout.size  # in ticks of our own, so that a pause here condemns nobody
        self._tasks = Tasks()
        self._moving, self._commits, self._moved, self._longest_pause = False, 0, 0, 0.0
        self._one_change, self._rewriting = asyncio.Lock(), False
        stocks = [functools.partial(self._call, rank, "stock") for rank in range(self._layout.size)]
        leaders = [stock for rank, stock in enumerate(stocks) if self._layout.leads(rank)]
        self.pager = Pager(stocks, leaders, settings.max_loras)

    async def locate(self) -> None:
        """Also numbers the ranks. Those of one node are neighbours, so that the busiest links stay within it."""
        self._run(self._patrol())
        own, *others = await self._unless_lost(self._call_all("locate"))
        order = sorted(range(len(others)), key=lambda i: (others[i].node_id != own.node_id, others[i].node_id))
        self._actors, self._silent = [self._actors[i] for i in order], [0] * self._layout.size
        self.ranks: tuple[RankReport, ...] = (own, *(others[i] for i in order))

    async def import_processor(self, name: str, source: str) -> None:
        """Has the ranks that sample import a logits processor, which they would otherwise do as they start."""
        leaders = filter(self._layout.leads, range(self._layout.size))
        try:
            await self._unless_lost(asyncio.gather(*(self._call(r, "import_processor", name, source) for r in leaders)))
        except RankLost as error:
            raise RankLost(f"{error} while importing the logits processor {name!r} from {source}") from None

    async def start(self, donors: list[relay.Donor], regime: Regime) -> list[Started]:
        calls = (
            self._call(rank, "start", self._settings, donors, regime, self.places[rank], meeting)
            for rank, meeting in enumerate(_meetings(self.ranks))
        )
        starts: asyncio.Future[Any] = asyncio.gather(*calls)
        for rank in range(self._layout.size):
            self._run(self._poll(rank, starts))
        started: list[Started] = await self._unless_lost(starts)
        for team, lane in zip(self._layout.teams("stage", "part"), self.lanes(started), strict=True):
            await self._unless_lost(self._call(team[0], "meet", lane.ports))
        self._shards = [Shard(self._own.card.spec, self._layout, rank) for rank in range(self._layout.size)]
        self._placement = self._shards[0].first_placement()
        self.donor = None if regime.stance.manifest else await relay.offer(self._own.card.folder, self.ranks[0].node)
        self.ranks = tuple(replace(r, weight_bytes=s.weight_bytes) for r, s in zip(self.ranks, started, strict=True))
        for rank in range(self._layout.size):
            self._run(self._call(rank, "ended"))
        await self._unless_lost(asyncio.gather(*map(self._examine, range(self._layout.size))))
        return started

    async def page_adapters(self, listener: Listener) -> None:
        """Returns when it knows the catalog, and goes on in the background."""

        async def go_on(answer: str | None) -> None:
            while True:
                answer = await self.pager.learn(await listener.next(answer))

        self._run(go_on(await self._unless_lost(self.pager.learn(await listener.next()))))
        self._run(self.pager.run())

    async def obey(self, listener: Listener, regime: Regime) -> None:
        """Returns when it has carried out that regime, and goes on with later ones in the background."""

        async def go_on(answer: str | None) -> None:
            while True:
                answer = await self._converge(await listener.next(answer))

        self._run(go_on(await self._unless_lost(self._converge(regime))))
        await asyncio.sleep(0)  # so that the controller hears of it before the next heartbeat

    def new_profile(self, replica: str) -> GroupProfile:
        calls = [functools.partial(self._call, rank) for rank in range(self._layout.size)]
        return GroupProfile(calls, [rank.node for rank in self.ranks], replica)

    def lanes(self, started: list[Started]) -> tuple[LaneInfo, ...]:
        teams = self._layout.teams("stage", "part")
        return tuple(
            replace(lane, ports=tuple(started[rank].port for rank in team))
            for team in teams
            if (lane := started[team[0]].lane)
        )

    def stats(self) -> Stats:
        lanes = [vitals.stats for vitals in self._vitals.values() if vitals.stats.kv_pages]
        return Stats(
            running=sum(lane.running for lane in lanes),
            waiting=sum(lane.waiting for lane in lanes),
            kv_usage=sum(lane.kv_usage for lane in lanes) / (len(lanes) or 1),
            kv_pages=sum(lane.kv_pages for lane in lanes),
            page_size=max((lane.page_size for lane in lanes), default=0),
            preemptions=sum(lane.preemptions for lane in lanes),
            work=functools.reduce(Work.plus, (lane.work for lane in lanes), Work()),
            drafts=functools.reduce(Drafts.plus, (lane.drafts for lane in lanes), Drafts()),
        )

    def stores(self) -> Readings:
        total: Readings = {}
        for vitals in self._vitals.values():
            total |= {name: total.get(name, 0) + value for name, value in vitals.stores.items()}
        return total

    def experts(self) -> ExpertReport | None:
        if len(self._vitals) < self._layout.size or not self._shards or not (mixture := self._shards[0].spec.mixture):
            return None
        layers, ranks, _ = self._placement.shape
        counts, hosts = np.zeros((layers, mixture.experts), np.int64), np.zeros((layers, ranks), np.int32)
        nodes, placement = [rank.node_id for rank in self.ranks], np.empty_like(self._placement)
        for rank, shard in enumerate(self._shards):
            own = self._vitals[rank]
            # Parts that have a slice of each expert all count the same tokens.
            if (
                own.placement is not None
                and own.counts is not None
                and (self._layout.expert_parallel or shard.seat.part == 0)
            ):
                counts[shard.sparse] += own.counts
                placement[shard.sparse] = own.placement
                hosts[shard.sparse, shard.expert_rank] = nodes.index(nodes[rank])
        return ExpertReport(placement, hosts, counts, self._moved, self._longest_pause)

    def move_experts(self, target: Placement) -> None:
        """Returns at once. It does nothing while another move is under way."""
        if not self._moving:
            self._moving = True
            self._run(self._move(target))

    async def leave(self) -> None:
        """Returns when the gateways have moved the requests of every lane, or a rank is lost."""
        with contextlib.suppress(RankLost):
            await self._unless_lost(self._call_all("leave"))

    def tear_down(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._own.stop()
        for actor in self._actors:
            ray.kill(actor)

    async def _move(self, target: Placement) -> None:
        for placement in rounds(self._placement, target):
            async with self._one_change:
                await self._call_all("stage", placement)
                self._moved += int((placement != self._placement).sum())
                self._placement = placement
                self._longest_pause = max(self._longest_pause, *await self._commit())
        self._moving = False

    async def _converge(self, regime: Regime) -> str | None:
        prepared: list[Prepared] = await self._call_all("prepare", regime)
        if sleeps := "weights" in regime.stance.asleep:
            await self.pager.set_asleep(True)
        if prepared[0].holds:
            async with self._one_change:
                self._rewriting = prepared[0].rewrites
                await self._call_all("hold", self._rewriting)
                if self._rewriting:
                    await self._commit()
                await self._call_all("resume")
                self._rewriting = False
        await self.pager.set_asleep(sleeps)
        return next((own.error for own in prepared if own.error), None)

    async def _commit(self) -> list[float]:
        self._commits += 1
        return await self._call_all("commit", self._commits)

    async def _poll(self, rank: int, starts: asyncio.Future[Any]) -> None:
        while True:
            if starts.done() and not starts.exception():
                await self._examine(rank)
            else:
                await self._call(rank, "locate")
            self._silent[rank] = 0
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _examine(self, rank: int) -> None:
        vitals = self._vitals[rank] = await self._call(rank, "vitals", self.places[rank])
        for warning in vitals.warnings:
            self._warn(warning)

    async def _patrol(self) -> None:
        """A frozen process stops answering. A rank that is stuck in a live one soon holds up all the others."""
        stall = Stall()
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            seconds = max(self._settings.rank_timeout, 0 if self._vitals else LOADING_SILENCE)
            self._silent = [ticks + 1 for ticks in self._silent]
            if late := [str(rank) for rank, ticks in enumerate(self._silent) if ticks * HEARTBEAT_SECONDS > seconds]:
                raise RankLost(f"rank {' or '.join(late)} has not answered for {seconds:g} s")
            headway = [vitals.headway for vitals in self._vitals.values()]
            awake = any(vitals.awake for vitals in self._vitals.values())
            stall = stall.after_tick(headway, awake, self._rewriting)
            seconds = max([seconds, *(vitals.allowance for vitals in self._vitals.values())])
            if self._rewriting:
                seconds = max(seconds, LOADING_SILENCE)
            if stall.ticks * HEARTBEAT_SECONDS > seconds:
                raise RankLost(f"no rank has made headway for {seconds:g} s")

    async def _unless_lost(self, work: Awaitable[T]) -> T:
        doing: asyncio.Future[Any] = asyncio.ensure_future(work)
        await asyncio.wait([doing, self.fault], return_when=asyncio.FIRST_COMPLETED)
        if not doing.done():
            raise RankLost(self.fault.result())
        result: T = doing.result()
        return result

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        """In the background. Whatever it raises is the group's fault."""

        def finished(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self.fault.done():
                known = isinstance(error, RankLost)
                self.fault.set_result(str(error) if known else "".join(traceback.format_exception(error)))

        self._tasks.start(work).add_done_callback(finished)

    async def _call_all(self, method: str, *arguments: object) -> list[Any]:
        return await asyncio.gather(*(self._call(rank, method, *arguments) for rank in range(self._layout.size)))

    async def _call(self, rank: int, method: str, *arguments: object) -> Any:
        try:
            call = getattr(self._actors[rank - 1], method).remote if rank else getattr(self._own, method)
            return await call(*arguments)
        except RayActorError:
            raise RankLost(f"rank {rank} died") from None
        except RayTaskError as error:
            raise unwrapped(error) from None


def _new_actor(options: dict[str, Any], bundle: int) -> Handle:
    strategy = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), bundle)  # type: ignore[arg-type]
    actors: Any = ray.remote(Rank)
    actor: Handle = actors.options(**options, scheduling_strategy=strategy).remote()
    return actor


def _meetings(ranks: tuple[RankReport, ...]) -> list[Meeting | None]:
    if len(ranks) == 1:
        return [None]
    hosts, secret, listener = tuple(rank.node_id for rank in ranks), secrets.token_bytes(32), None
    store: str | tuple[str, int]
    if len(set(hosts)) == 1:
        store = f"/proc/{os.getpid()}/fd/{os.memfd_create('shoal')}"
    else:  # bound by us, since torch would bind every interface
        listening = listen(ranks[0].node)
        store, listener = (ranks[0].node, listening.getsockname()[1]), listening.detach()
    return [Meeting(i, hosts, rank.node, store, secret, None if i else listener) for i, rank in enumerate(ranks)]
