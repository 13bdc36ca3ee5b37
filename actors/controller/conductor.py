"""Brings all of one model's replicas and gateways to a new version, a pause or a sleep, together.

A commit has every replica prepare, then saves the version, then has each switch to it. From the save on there is
no way back: a replica that cannot follow is replaced, and a new controller has the others finish.
"""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterable
from dataclasses import replace
from typing import Literal

from shoal.actors.controller.board import Board
from shoal.actors.controller.desire import tag
from shoal.actors.controller.keeper import Keeper
from shoal.actors.messages import Report
from shoal.actors.weights.archive import Archive
from shoal.actors.weights.decrees import Abort, Gate, Hold, Loads, Regime, Stance
from shoal.actors.weights.depot import Source
from shoal.actors.weights.staging import Staging
from shoal.actors.weights.stored import Version
from shoal.api.training import InFlight
from shoal.configs.errors import FleetError, RefusedError, fleet_error
from shoal.configs.settings import ModelSettings
from shoal.engine.request import Part
from shoal.models.card import ModelCard

_ABORTS = 4096  # that a gateway can fall behind by
_POLL_SECONDS = 0.02


class Conductor:
    def __init__(self, settings: ModelSettings, keeper: Keeper, archive: Archive, store: Source) -> None:
        self.archive, self.store, self._keeper, self._first = archive, store, keeper, settings
        self._one_change = asyncio.Lock()
        self._coming: str | None = None
        self._clearing: Hold = "none"  # for a commit
        self._keep_kv, self._flushes = False, 0
        self._aborts: deque[Abort] = deque(maxlen=_ABORTS)
        self.replicas = Board(self._regime(()), self.bound_replicas)
        self.gateways = Board(self._gate(), self.gateway_ids)

    @property
    def settings(self) -> ModelSettings:
        desire = self._keeper.state.models.get(self._first.name)
        return desire.settings if desire else self._first

    @property
    def hold(self) -> Hold:
        saved = self.archive.saved
        return "retract" if saved.asleep or saved.paused == "retract" else "all" if saved.paused else self._clearing

    def serving(self) -> list[Report]:
        return [m.report for m in self._keeper.members.of(tag(self._first.name)) if m.report and m.serving]

    def bound_replicas(self) -> list[str]:
        """With those that a new controller has not heard from yet, which may be serving."""
        members = self._keeper.members.of(tag(self._first.name))
        return [member.post.id for member in members if member.serving or (member.ran and not member.stopping)]

    def gateway_ids(self) -> list[str]:
        return self._keeper.traffic.gateways(self._first.name)

    async def card(self) -> ModelCard:
        """From now on the store has the weights, if they can be had."""
        return await self.archive.adopt(self.settings, [report.donor for report in self.serving() if report.donor])

    @contextlib.asynccontextmanager
    async def staging(self) -> AsyncIterator[Staging]:
        staging = self.archive.open(self.settings, await self.card())
        try:
            yield staging
        finally:
            self.archive.close(staging)
            committed = (self.archive.saved.current.manifest or "").startswith(staging.stamp)
            collecting = self.archive.collect(self.announce().kept, spare=committed)
            if not committed:  # the disk may be full, and has its room back before the caller hears
                await asyncio.wrap_future(collecting)

    def forget_followers(self) -> None:
        """Forgets the replicas and gateways that have gone."""
        self.replicas.in_hand(self._keeper.members)
        self.gateways.in_hand(self.gateway_ids())

    def announce(self) -> Regime:
        """Lets the nodes fetch what has been staged, and drop what has been given up."""
        self.replicas.post(regime := self._regime(self._in_hand()))
        return regime

    async def commit(self, staging: Staging | None, label: str | None, in_flight: InFlight | None) -> Version:
        """With no staging, it is a rollback."""
        async with self._one_change, contextlib.AsyncExitStack() as stack:
            archive = self.archive
            archive.audit()
            saved = archive.saved
            base = saved.current if staging else saved.previous
            if not (base and (staging or base.manifest)):
                raise RefusedError("the fleet has no earlier weights to go back to")
            if not (staging or archive.usable(base)):
                raise FleetError(f"the store has lost the files of version {base.label}")
            label = label or (_next_label(saved.current, saved.previous) if staging else base.label)
            try:
                sealed = staging or await stack.enter_async_context(self.staging())
                self._coming = await archive.seal(sealed, archive.tensors(base))
                if refusals := list(filter(None, await self._tell_replicas())):
                    raise fleet_error(f"a replica could not take the weights: {refusals[0]}")
                await self._clear_way(in_flight)
                previous = Version(archive.saved.current.label) if archive.lost else archive.saved.current
                archive.save(current=Version(label, self._coming), previous=previous)
                self._keep_kv = in_flight == "keep" or (not in_flight and archive.saved.paused == "in_place")
                self._coming = None
                await self._tell_replicas()
            finally:
                prepared_in_vain = self._coming is not None
                self._coming, self._clearing = None, "none"
                await self._tell_gateways()
                if prepared_in_vain:  # so that no replica holds on to its files
                    await self._tell_replicas()
            return archive.saved.current

    async def relabel(self, label: str, abort: bool) -> None:
        async with self._one_change:
            self.archive.save(current=replace(self.archive.saved.current, label=label))
            await (self.abort("all") if abort else self._tell_gateways())
            await self._tell_replicas()

    async def spread_pause(self) -> None:
        """Has gateways and replicas begin or end a pause, as the archive now has it."""
        await (self.abort("all") if self.archive.saved.paused == "abort" else self._tell_gateways())
        await self._tell_replicas()

    async def sleep(self, parts: Collection[Part], asleep: bool) -> None:
        async with self._one_change:
            if "weights" in parts and (asleep or "weights" in self.archive.saved.asleep):
                await self.card()
                if lost := self.archive.lost:
                    raise FleetError(f"the weights could not be loaded again: {lost}; push whole weights first")
                if not self.archive.saved.current.manifest:
                    raise FleetError("the weights could not be loaded again: their checkpoint has been written over")
            before = self.archive.saved.asleep
            self.archive.save(asleep=before.union(parts) if asleep else before.difference(parts))
            await self._tell_gateways()
            await self._tell_replicas()

    async def flush(self) -> None:
        self._flushes += 1
        await self._tell_replicas()

    async def abort(self, which: Literal["all", "begun", "named"], rid: str = "") -> None:
        self._aborts.append(Abort(secrets.randbits(62), which, rid))
        order = self._aborts[-1]
        await self._tell_gateways()
        with contextlib.suppress(ValueError):
            self._aborts.remove(order)

    async def loads(self) -> Loads:
        return await self._tell_gateways()

    async def _clear_way(self, in_flight: InFlight | None) -> None:
        if in_flight == "abort":
            self._clearing = "all"
            await self.abort("begun")
        elif in_flight == "finish":
            self._clearing = "new"
            while self.hold == "new" and (await self._tell_gateways()).begun:  # in a pause none would finish
                await asyncio.sleep(_POLL_SECONDS)

    async def _tell_replicas(self) -> list[str | None]:
        return await self.replicas.decree(self._regime(self._in_hand()))

    async def _tell_gateways(self) -> Loads:
        self.gateways.in_hand(self.gateway_ids())
        return Loads(*map(sum, zip((0, 0), *await self.gateways.decree(self._gate()), strict=True)))

    def _in_hand(self) -> list[str | None]:
        """A replica that is starting may be reading a version that is no longer the current or the previous."""
        regimes = self.replicas.in_hand(self._keeper.members)
        return [manifest for regime in regimes for manifest in (regime.stance.manifest, regime.coming)]

    def _regime(self, in_use: Iterable[str | None]) -> Regime:
        archive, saved = self.archive, self.archive.saved
        current, frozen = saved.current, saved.paused == "in_place"
        return Regime(
            Stance(current.label, current.manifest, self._keep_kv, frozen, saved.asleep, self._flushes),
            self.store,
            self._coming,
            archive.describing(),
            archive.staged(),
            {node: address for report in self.serving() for node, address in report.relays},
            archive.kept(in_use),
            archive.horizon(),
        )

    def _gate(self) -> Gate:
        saved, hold = self.archive.saved, self.hold
        return Gate(
            saved.current.label,
            self.store,
            saved.current.manifest,
            self.archive.describing(),
            hold,
            bool(saved.asleep),
            tuple(self._aborts),
        )


def _next_label(*kept: Version | None) -> str:
    """After a rollback too, it is not the label of other weights that the fleet has."""
    return str(1 + max((int(v.label) for v in kept if v and v.label.isascii() and v.label.isdigit()), default=0))
