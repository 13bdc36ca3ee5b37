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

from shoal.actors.controller.long_poll import LongPollHost
from shoal.actors.controller.reconciler import Reconciler
from shoal.actors.controller.target_state import short_hash
from shoal.actors.protocol.control import Heartbeat
from shoal.actors.protocol.weight_messages import (
    AbortCommand,
    EngineState,
    GatewayRequestCounts,
    GatewayTarget,
    HoldMode,
    ReplicaTarget,
)
from shoal.actors.storage.files import StoreLocation
from shoal.actors.weights.saved_state import WeightVersion
from shoal.actors.weights.staging import StagedUpdate
from shoal.actors.weights.store import WeightStore
from shoal.api.protocol.training import InFlight
from shoal.configs.errors import FleetError, RefusedError, make_fleet_error
from shoal.configs.settings import ModelSettings
from shoal.engine.request import MemoryTag
from shoal.models.config import ModelConfig

_ABORTS = 4096  # that a gateway can fall behind by
_POLL_SECONDS = 0.02


class WeightCoordinator:
    def __init__(self, settings: ModelSettings, keeper: Reconciler, archive: WeightStore, store: StoreLocation) -> None:
        self.weight_store, self.store_location, self._keeper, self._first = archive, store, keeper, settings
        self._one_change = asyncio.Lock()
        self._coming: str | None = None
        self._clearing: HoldMode = "none"  # for a commit
        self._keep_kv, self._flushes = False, 0
        self._aborts: deque[AbortCommand] = deque(maxlen=_ABORTS)
        self.replicas = LongPollHost(self._regime(()), self.required_replica_ids)
        self.gateways = LongPollHost(self._gate(), self.gateway_ids)

    @property
    def settings(self) -> ModelSettings:
        desire = self._keeper.state.models.get(self._first.name)
        return desire.settings if desire else self._first

    @property
    def hold(self) -> HoldMode:
        saved = self.weight_store.state
        return "retract" if saved.asleep or saved.paused == "retract" else "all" if saved.paused else self._clearing

    def serving_heartbeats(self) -> list[Heartbeat]:
        return [
            m.heartbeat
            for m in self._keeper.replicas.for_model(short_hash(self._first.name))
            if m.heartbeat and m.is_serving
        ]

    def required_replica_ids(self) -> list[str]:
        """With those that a new controller has not heard from yet, which may be serving."""
        members = self._keeper.replicas.for_model(short_hash(self._first.name))
        return [
            member.replica_id.id
            for member in members
            if member.is_serving or (member.has_served and not member.is_stopping)
        ]

    def gateway_ids(self) -> list[str]:
        return self._keeper.gateway_load.gateway_ids(self._first.name)

    async def load_model_config(self) -> ModelConfig:
        """From now on the store has the weights, if they can be had."""
        return await self.weight_store.import_checkpoint(
            self.settings, [report.file_source for report in self.serving_heartbeats() if report.file_source]
        )

    @contextlib.asynccontextmanager
    async def open_staging(self) -> AsyncIterator[StagedUpdate]:
        staging = self.weight_store.open_staging(self.settings, await self.load_model_config())
        try:
            yield staging
        finally:
            self.weight_store.close_staging(staging)
            committed = (self.weight_store.state.current.manifest or "").startswith(staging.stamp)
            collecting = self.weight_store.collect_garbage(self.publish_replica_target().files_to_keep, spare=committed)
            if not committed:  # the disk may be full, and has its room back before the caller hears
                await asyncio.wrap_future(collecting)

    def prune_subscribers(self) -> None:
        """Forgets the replicas and gateways that have gone."""
        self.replicas.retain_subscribers(self._keeper.replicas)
        self.gateways.retain_subscribers(self.gateway_ids())

    def publish_replica_target(self) -> ReplicaTarget:
        """Lets the nodes fetch what has been staged, and drop what has been given up."""
        self.replicas.publish(regime := self._regime(self._in_hand()))
        return regime

    async def commit(
        self, staging: StagedUpdate | None, label: str | None, in_flight: InFlight | None
    ) -> WeightVersion:
        """With no staging, it is a rollback."""
        async with self._one_change, contextlib.AsyncExitStack() as stack:
            archive = self.weight_store
            archive.scan_for_damage()
            saved = archive.state
            base = saved.current if staging else saved.previous
            if not (base and (staging or base.manifest)):
                raise RefusedError("the fleet has no earlier weights to go back to")
            if not (staging or archive.is_usable(base)):
                raise FleetError(f"the store has lost the files of version {base.label}")
            label = label or (_next_label(saved.current, saved.previous) if staging else base.label)
            try:
                sealed = staging or await stack.enter_async_context(self.open_staging())
                self._coming = await archive.seal(sealed, archive.tensors(base))
                if refusals := list(filter(None, await self._tell_replicas())):
                    raise make_fleet_error(f"a replica could not take the weights: {refusals[0]}")
                await self._clear_way(in_flight)
                previous = (
                    WeightVersion(archive.state.current.label) if archive.current_damage else archive.state.current
                )
                archive.save(current=WeightVersion(label, self._coming), previous=previous)
                self._keep_kv = in_flight == "keep" or (not in_flight and archive.state.paused == "in_place")
                self._coming = None
                await self._tell_replicas()
            finally:
                prepared_in_vain = self._coming is not None
                self._coming, self._clearing = None, "none"
                await self._tell_gateways()
                if prepared_in_vain:  # so that no replica holds on to its files
                    await self._tell_replicas()
            return archive.state.current

    async def set_version_label(self, label: str, abort: bool) -> None:
        async with self._one_change:
            self.weight_store.save(current=replace(self.weight_store.state.current, label=label))
            await (self.abort("all") if abort else self._tell_gateways())
            await self._tell_replicas()

    async def apply_pause_state(self) -> None:
        """Has gateways and replicas begin or end a pause, as the archive now has it."""
        await (self.abort("all") if self.weight_store.state.paused == "abort" else self._tell_gateways())
        await self._tell_replicas()

    async def set_asleep(self, parts: Collection[MemoryTag], asleep: bool) -> None:
        async with self._one_change:
            if "weights" in parts and (asleep or "weights" in self.weight_store.state.asleep):
                await self.load_model_config()
                if lost := self.weight_store.current_damage:
                    raise FleetError(f"the weights could not be loaded again: {lost}; push whole weights first")
                if not self.weight_store.state.current.manifest:
                    raise FleetError("the weights could not be loaded again: their checkpoint has been written over")
            before = self.weight_store.state.asleep
            self.weight_store.save(asleep=before.union(parts) if asleep else before.difference(parts))
            await self._tell_gateways()
            await self._tell_replicas()

    async def flush_cache(self) -> None:
        self._flushes += 1
        await self._tell_replicas()

    async def abort(self, which: Literal["all", "begun", "named"], rid: str = "") -> None:
        self._aborts.append(AbortCommand(secrets.randbits(62), which, rid))
        order = self._aborts[-1]
        await self._tell_gateways()
        with contextlib.suppress(ValueError):
            self._aborts.remove(order)

    async def count_requests(self) -> GatewayRequestCounts:
        return await self._tell_gateways()

    async def _clear_way(self, in_flight: InFlight | None) -> None:
        if in_flight == "abort":
            self._clearing = "all"
            await self.abort("begun")
        elif in_flight == "finish":
            self._clearing = "new"
            while self.hold == "new" and (await self._tell_gateways()).num_started:  # in a pause none would finish
                await asyncio.sleep(_POLL_SECONDS)

    async def _tell_replicas(self) -> list[str | None]:
        return await self.replicas.publish_and_wait(self._regime(self._in_hand()))

    async def _tell_gateways(self) -> GatewayRequestCounts:
        self.gateways.retain_subscribers(self.gateway_ids())
        return GatewayRequestCounts(
            *map(sum, zip((0, 0), *await self.gateways.publish_and_wait(self._gate()), strict=True))
        )

    def _in_hand(self) -> list[str | None]:
        """A replica that is starting may be reading a version that is no longer the current or the previous."""
        regimes = self.replicas.retain_subscribers(self._keeper.replicas)
        return [manifest for regime in regimes for manifest in (regime.engine_state.manifest, regime.next_manifest)]

    def _regime(self, in_use: Iterable[str | None]) -> ReplicaTarget:
        archive, saved = self.weight_store, self.weight_store.state
        current, frozen = saved.current, saved.paused == "in_place"
        return ReplicaTarget(
            EngineState(current.label, current.manifest, self._keep_kv, frozen, saved.asleep, self._flushes),
            self.store_location,
            self._coming,
            archive.metadata_files(),
            archive.staged_files(),
            {node: address for report in self.serving_heartbeats() for node, address in report.file_caches},
            archive.files_to_keep(in_use),
            archive.prune_horizon(),
        )

    def _gate(self) -> GatewayTarget:
        saved, hold = self.weight_store.state, self.hold
        return GatewayTarget(
            saved.current.label,
            self.store_location,
            saved.current.manifest,
            self.weight_store.metadata_files(),
            hold,
            bool(saved.asleep),
            tuple(self._aborts),
        )


def _next_label(*kept: WeightVersion | None) -> str:
    """After a rollback too, it is not the label of other weights that the fleet has."""
    return str(1 + max((int(v.label) for v in kept if v and v.label.isascii() and v.label.isdigit()), default=0))
