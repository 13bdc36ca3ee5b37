"""One rank of a replica. Rank 0 lives in the replica's own process, and each other is a Ray actor."""

import asyncio
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.actors import heap, relay
from shoal.actors.adapters.stock import Stock
from shoal.actors.compilers import compiler_seconds
from shoal.actors.contact import session_folder
from shoal.actors.engine_server import EngineServer
from shoal.actors.link import Address
from shoal.actors.messages import LOADING_SILENCE, Place, RankReport
from shoal.actors.profiling import ProfileOrder
from shoal.actors.rank_profile import RankProfile
from shoal.actors.weights.decrees import Regime
from shoal.actors.weights.holder import Holder, Prepared
from shoal.actors.wire import LaneInfo, PagePort
from shoal.configs.engine import EngineConfig
from shoal.engine.custom import load_processor
from shoal.engine.group import Meeting
from shoal.engine.loop import Worker
from shoal.engine.moves import stage_moves
from shoal.engine.request import Stats
from shoal.engine.stores.level import Readings
from shoal.models.card import ModelCard
from shoal.models.shard import Placement


@dataclass(frozen=True)
class Started:
    lane: LaneInfo | None  # if it leads one
    port: PagePort
    weights_from: str | None
    numerics: str
    why_not_deterministic: str | None
    weight_bytes: int
    relay: Address | None


@dataclass(frozen=True)
class Vitals:
    stats: Stats
    awake: bool
    headway: tuple[float, ...]  # changes for as long as work goes on
    counts: NDArray[np.int64] | None  # of its sparse layers' experts
    placement: Placement | None  # of those, as its steps now use it
    warnings: list[str]
    stores: Readings
    allowance: float = 0.0  # seconds that the work under way may take with no sign of headway


class Rank:
    def __init__(self) -> None:
        heap.keep_trimming()
        self._here = RankReport.here()
        self._place: Place | None = None
        self._flipped: Future[float] = Future()
        self._profile: RankProfile | None = None
        self._last_headway: tuple[float, ...] = ()
        self._holder = Holder(self._here.node_id, session_folder() / "weights")

    async def locate(self) -> RankReport:
        return self._here

    @property
    def card(self) -> ModelCard:
        return self._runner.card

    async def import_processor(self, name: str, source: str) -> None:
        await asyncio.to_thread(load_processor, name, source)

    async def start(
        self, config: EngineConfig, donors: list[relay.Donor], regime: Regime, place: Place, meeting: Meeting | None
    ) -> Started:
        """Waits for the model to load, and raises what stopped it."""
        if stored := await self._holder.start(config, regime, self._here.node):
            config, weights_from = stored, None
        else:
            config, weights_from = await relay.obtain(config, donors, session_folder() / "models")
        self._server = EngineServer(config, place, meeting)
        self._loop = self._server.engine
        lane, port = await self._server.listen(self._here.node)
        self._runner = runner = self._loop.started.result()
        self._stock = Stock(config, self._server, session_folder() / "adapters")
        numerics = (runner.numerics, runner.why_not_deterministic)
        return Started(lane, port, weights_from, *numerics, runner.model.weight_bytes(), self._holder.relay)

    async def meet(self, team: tuple[PagePort, ...]) -> None:
        """For a leader: its lane's ranks."""
        self._server.pages.team = team

    async def ended(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._loop.ended))

    async def vitals(self, place: Place) -> Vitals:
        if place != self._place:
            self._place = place
            self._loop.call(lambda worker: self._share_host(worker, place))
        loop, experts = self._loop, self._runner.model.experts
        counts = (await asyncio.to_thread(experts.counts.to, "cpu", copy=True)).numpy() if experts else None
        pending = self._server.warnings
        warnings = [f"on {self._here.node}, {pending.popleft()}" for _ in range(len(pending))]
        placement = experts.placement if experts else None
        headway = await self._headway()
        allowance = LOADING_SILENCE if loop.shares_device else self._runner.step_times.allowance()
        stores = self._server.store_readings()
        return Vitals(loop.stats, not loop.asleep, headway, counts, placement, warnings, stores, allowance)

    async def stage(self, placement: Placement) -> None:
        """Brings this rank's new experts, while steps go on."""
        store, movers = self._runner.model.experts, self._runner.group.movers
        if store and "weights" in self._holder.stance.asleep:  # waking fills each slot with its new expert
            self._flipped = self._runner.stage(store.stage(placement[store.shard.sparse], lambda cells: None))
        elif store and movers:
            flip = await asyncio.to_thread(stage_moves, store, movers, placement[store.shard.sparse])
            self._flipped = self._runner.stage(flip)
        else:  # a stage with no sparse layer still counts the commit
            self._flipped = self._runner.stage(lambda: None)

    async def stock(self, method: str, *arguments: object) -> Any:
        return await self._stock.call(method, *arguments)

    async def prepare(self, regime: Regime) -> Prepared:
        return await self._holder.prepare(self._runner, regime)

    async def hold(self, rewriting: bool) -> None:
        """Returns when no step of its own lane's requests is under way."""
        if rewriting:
            self._flipped = self._runner.stage(lambda: self._holder.rewrite(self._runner))
        if self._loop.leads:
            await asyncio.wrap_future(self._loop.with_engine(lambda engine: setattr(engine, "held", True)))

    async def resume(self) -> None:
        if self._loop.leads:
            await asyncio.wrap_future(self._loop.with_engine(self._holder.resume))
        self._holder.finish()

    async def commit(self, count: int) -> float:
        """For when every rank has staged. Gives the seconds that the flip held up a step."""
        self._loop.call(lambda worker: worker.commit(count))
        return await asyncio.shield(asyncio.wrap_future(self._flipped))

    async def start_profile(self, order: ProfileOrder, name: str) -> None:
        profile = RankProfile(self._loop, order, session_folder() / "profiles", name)
        await profile.start()
        self._profile = profile

    async def stop_profile(self) -> str | None:
        """Gives its file."""
        profile, self._profile = self._profile, None
        return await profile.stop() if profile else None

    async def leave(self) -> None:
        await self._server.leave()

    def stop(self) -> None:
        self._server.stop()

    async def _headway(self) -> tuple[float, ...]:
        """Compilers are looked for only when there is no other headway, since that reads all of /proc."""
        headway = (self._loop.turns, self._runner.ops.progress(), self._loop.shares_device)
        is_stuck = headway == self._last_headway and not self._loop.asleep
        self._last_headway = headway
        return *headway, await asyncio.to_thread(compiler_seconds) if is_stuck else 0.0

    def _share_host(self, worker: Worker, place: Place) -> None:
        warning = worker.runner.ops.share_host(*place)
        if warning and place[0] == place[1] - 1:  # one voice for the node
            self._server.warnings.append(warning)
