"""Brings all of one model's replicas and gateways to a new weight version, a pause or a sleep, together.

An update has five steps. (1) Each bucket is staged and checked on a replica's node, while replicas serve. (2) The other
nodes fetch its files from each other, or only their ranks' slices. (3) Every rank verifies the changed tensors, and one
failure drops the update. (4) The controller saves the version, and each replica writes the tensors in place between two
steps. (5) `WeightCopier` makes the version durable.

From the save on there is no way back: a replica that cannot follow is replaced, and a restarted controller has the
others finish.
"""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Literal

from shoal.actors.controller.long_poll import LongPollHost
from shoal.actors.controller.reconciler import Reconciler
from shoal.actors.controller.target_state import short_hash
from shoal.actors.policies.weight_placement import HEAD, StagingPlan, choose_replica, plan_staging
from shoal.actors.protocol.control import Heartbeat, RankInfo
from shoal.actors.protocol.weight_messages import (
    AbortCommand,
    EngineState,
    GatewayRequestCounts,
    GatewayTarget,
    HoldMode,
    ReplicaTarget,
)
from shoal.actors.storage.files import StoreLocation
from shoal.actors.weights.nodes.staging_area import StagingArea
from shoal.actors.weights.saved_state import WeightVersion
from shoal.actors.weights.store import WeightStore
from shoal.api.protocol.training import InFlight
from shoal.configs.errors import FleetError, RefusedError, make_fleet_error
from shoal.configs.layout import read_parallel_layout
from shoal.configs.settings import ModelSettings
from shoal.engine.request import MemoryTag
from shoal.models.config import ModelConfig

_MAX_PENDING_ABORTS = 4096  # the number of aborts that a gateway can fall behind by
_POLL_SECONDS = 0.02
_CLEANUP_SECONDS = 30


class WeightCoordinator:
    """Runs the two-phase commit of one model's weights, over a long poll each for replicas and gateways."""

    def __init__(
        self, settings: ModelSettings, reconciler: Reconciler, weight_store: WeightStore, store_location: StoreLocation
    ) -> None:
        self.weight_store = weight_store
        self.store_location = store_location
        self._reconciler = reconciler
        self._initial_settings = settings
        self._change_lock = asyncio.Lock()
        # The version that replicas should fetch and verify. It is set only during a commit's first phase.
        self._next_manifest: str | None = None
        self._commit_hold: HoldMode = "none"  # which calls the gateways hold back for a commit
        # Whether the last commit let running sequences keep their KV.
        self._keep_kv = False
        # A running total. A replica flushes its prefix cache whenever the number changes.
        self._num_flushes = 0
        self._aborts: deque[AbortCommand] = deque(maxlen=_MAX_PENDING_ABORTS)
        self.replicas = LongPollHost[ReplicaTarget, FleetError](self._replica_target(()), self.required_replica_ids)
        self.gateways = LongPollHost[GatewayTarget, GatewayRequestCounts](self._gateway_target(), self.gateway_ids)

    @property
    def settings(self) -> ModelSettings:
        """The model's current settings, or its first ones once it has left the fleet."""
        target = self._reconciler.state.models.get(self._initial_settings.name)
        return target.settings if target else self._initial_settings

    @property
    def hold(self) -> HoldMode:
        """Which calls the gateways must keep from the replicas now."""
        saved = self.weight_store.state
        if saved.asleep or saved.paused == "retract":
            return "retract"
        if saved.paused == "wait":
            return "all" if self._commit_hold == "all" else "new"
        return "all" if saved.paused else self._commit_hold

    def serving_heartbeats(self) -> list[Heartbeat]:
        return [
            replica.heartbeat
            for replica in self._reconciler.replicas.for_model(short_hash(self._initial_settings.name))
            if replica.heartbeat and replica.is_ready_or_draining
        ]

    def required_replica_ids(self) -> list[str]:
        """Returns the replicas that a change waits for.

        They include those that may be serving, but have sent no heartbeat since the controller restarted.
        """
        replicas = self._reconciler.replicas.for_model(short_hash(self._initial_settings.name))
        return [
            replica.replica_id.id
            for replica in replicas
            if replica.is_ready_or_draining or (replica.has_served and not replica.is_stopping)
        ]

    def gateway_ids(self) -> list[str]:
        return self._reconciler.gateway_load.gateway_ids(self._initial_settings.name)

    def replica_node_ids(self) -> set[str]:
        """Returns the nodes on which the model has ranks."""
        replicas = self._reconciler.replicas.for_model(short_hash(self._initial_settings.name))
        return {self._node_id(rank) for replica in replicas if replica.heartbeat for rank in replica.heartbeat.ranks}

    async def import_checkpoint(self) -> ModelConfig:
        """Returns the model's config. It first imports the checkpoint into the store, if that can be done."""
        sources = [heartbeat.file_source for heartbeat in self.serving_heartbeats() if heartbeat.file_source]
        return await self.weight_store.import_checkpoint(self.settings, sources, self._staging_replica(None)[0])

    async def plan_staging(self, source_host: str | None = None) -> StagingPlan:
        """Returns where to stage an update. `source_host` is the address at which its first bucket is, if any."""
        spec = (await self.import_checkpoint()).spec
        ranks = (rank for heartbeat in self.serving_heartbeats() for rank in heartbeat.ranks)
        source_node = next((self._node_id(rank) for rank in ranks if rank.node == source_host), None)
        return plan_staging(self._staging_replica(source_node), spec, read_parallel_layout(self.settings), source_node)

    def _staging_replica(self, source_node: str | None) -> Sequence[str]:
        """Returns the node of each rank of the replica that should stage. One that drains is the last resort."""
        heartbeats = self.serving_heartbeats()
        heartbeats = [heartbeat for heartbeat in heartbeats if heartbeat.state == "ready"] or heartbeats
        return choose_replica(
            ([self._node_id(rank) for rank in heartbeat.ranks] for heartbeat in heartbeats), source_node
        )

    def _node_id(self, rank: RankInfo) -> str:
        return HEAD if rank.node == self.store_location.address.host else rank.node_id

    @contextlib.asynccontextmanager
    async def open_staging(self, plan: StagingPlan) -> AsyncIterator[StagingArea]:
        """Yields a place for an update's tensors, and afterwards removes what was not committed."""
        staging = self.weight_store.open_staging(self.settings, await self.import_checkpoint(), plan)
        try:
            yield staging
        finally:
            self.weight_store.close_staging(staging)
            # The names of an update's files begin with its stamp, so this asks whether its manifest is now current.
            committed = (self.weight_store.state.current.manifest or "").startswith(staging.stamp)
            collecting = self.weight_store.collect_garbage(
                self.publish_replica_target().files_to_keep, reuse_files=committed
            )
            if not committed:  # the disk may be full, so free the space before the caller gets its error
                await asyncio.wait(collecting, timeout=_CLEANUP_SECONDS)

    def prune_subscribers(self) -> None:
        """Forgets the replicas and gateways that have gone."""
        self.replicas.retain_subscribers(self._reconciler.replicas)
        self.gateways.retain_subscribers(self.gateway_ids())

    def publish_replica_target(self) -> ReplicaTarget:
        """Publishes the replicas' target without waiting for them, and returns it.

        The nodes then prefetch the files of the open updates, and remove the files that no version needs any more.
        """
        target = self._replica_target(self._manifests_in_use())
        self.replicas.publish(target)
        return target

    def publish_if_files_moved(self) -> None:
        """Publishes the replicas' target if a node store has come or gone, or the start-up copy has been lost."""
        published = self.replicas.value
        servers = {node.slices for node in self.weight_store.nodes.addresses()}
        is_copy_lost = published.engine_state.manifest and not self.weight_store.state.current.manifest
        if is_copy_lost or servers != set(published.slice_servers):
            self.publish_replica_target()

    async def commit(self, staging: StagingArea | None, label: str | None, in_flight: InFlight | None) -> WeightVersion:
        """Makes the staged tensors the current weights on every replica.

        If `staging` is None, it commits the previous version instead, which is a rollback.
        """
        async with self._change_lock, contextlib.AsyncExitStack() as stack:
            weight_store = self.weight_store
            await weight_store.nodes.reconnect()
            weight_store.scan_for_damage()
            saved = weight_store.state
            # The new version is `base` with the staged tensors on top. A rollback stages none.
            base = saved.current if staging else weight_store.rollback_version()
            if not (base and (staging or base.manifest)):
                raise RefusedError("the fleet has no earlier weights to go back to")
            if not (staging or weight_store.is_usable(base)):
                raise FleetError(f"the store has lost the files of version {base.label}")
            if not label:
                label = _next_label(saved.current, saved.previous) if staging else base.label
            try:
                # For a rollback, the node that holds most of that version's files writes the manifest.
                update = staging or await stack.enter_async_context(
                    self.open_staging(
                        StagingPlan(weight_store.nodes.best_holder(weight_store.files_off_the_head(base)))
                    )
                )
                self._next_manifest = await weight_store.seal(update, weight_store.tensors(base))
                is_durable = not weight_store.files_off_the_head(WeightVersion(label, self._next_manifest))
                # Phase 1: the replicas fetch and verify the next manifest, and may refuse it.
                if refusals := list(filter(None, await self._sync_replicas())):
                    raise make_fleet_error(f"a replica could not take the weights: {refusals[0]}", refusals[0])
                await self._settle_in_flight_requests(in_flight)
                await weight_store.check_not_lost(self._next_manifest)
                # Phase 2: once this is saved there is no way back, and the replicas switch to it.
                weight_store.save_current(label, self._next_manifest, is_durable)
                self._keep_kv = in_flight == "keep" or (not in_flight and weight_store.state.paused == "in_place")
                self._next_manifest = None
                await self._sync_replicas()
            finally:
                prepared_in_vain = self._next_manifest is not None
                self._next_manifest = None
                self._commit_hold = "none"
                await self._sync_gateways()
                # The commit failed after the replicas were told to prepare. A target without the next manifest makes
                # them release its files.
                if prepared_in_vain:
                    await self._sync_replicas()
            return weight_store.state.current

    async def set_version_label(self, label: str, abort: bool) -> None:
        """Relabels the current weights, and with `abort` ends all requests."""
        async with self._change_lock:
            self.weight_store.save(current=replace(self.weight_store.state.current, label=label))
            await (self.abort("all") if abort else self._sync_gateways())
            await self._sync_replicas()

    async def apply_pause_state(self) -> None:
        """Has gateways and replicas begin or end a pause, as the weight store now has it."""
        await (self.abort("all") if self.weight_store.state.paused == "abort" else self._sync_gateways())
        await self._sync_replicas()
        if self.weight_store.state.paused == "wait":
            await self._wait_for_started_requests()

    async def set_asleep(self, tags: Collection[MemoryTag], asleep: bool) -> None:
        """Has the replicas release the tagged memory, or allocate it again.

        If that concerns the weights, it raises FleetError unless the store has a whole copy to load them from.
        """
        async with self._change_lock:
            if "weights" in tags and (asleep or "weights" in self.weight_store.state.asleep):
                await self.import_checkpoint()
                if lost := self.weight_store.current_damage:
                    raise FleetError(f"the weights could not be loaded again: {lost}; push whole weights first")
                if not self.weight_store.state.current.manifest:
                    raise FleetError("the weights could not be loaded again: their checkpoint has been written over")
            before = self.weight_store.state.asleep
            self.weight_store.save(asleep=before.union(tags) if asleep else before.difference(tags))
            await self._sync_gateways()
            await self._sync_replicas()

    async def flush_cache(self) -> None:
        """Returns once every replica has emptied its prefix cache."""
        self._num_flushes += 1
        await self._sync_replicas()

    async def abort(self, scope: Literal["all", "begun", "named"], rid: str = "") -> None:
        """Returns once every gateway has aborted the requests in the scope."""
        self._aborts.append(AbortCommand(secrets.randbits(62), scope, rid))
        command = self._aborts[-1]
        await self._sync_gateways()
        with contextlib.suppress(ValueError):
            self._aborts.remove(command)

    async def count_requests(self) -> GatewayRequestCounts:
        """Returns the model's unfinished requests, summed over the gateways."""
        return await self._sync_gateways()

    async def _settle_in_flight_requests(self, in_flight: InFlight | None) -> None:
        """Aborts the running requests before a commit, or lets them finish, as `in_flight` says."""
        if in_flight == "abort":
            self._commit_hold = "all"
            await self.abort("begun")
        elif in_flight == "finish":
            self._commit_hold = "new"
            await self._wait_for_started_requests()

    async def _wait_for_started_requests(self) -> None:
        # A pause or a sleep that stops them changes `hold` and so ends this wait, since they might never finish.
        while self.hold == "new" and (await self._sync_gateways()).num_started:
            await asyncio.sleep(_POLL_SECONDS)

    async def _sync_replicas(self) -> list[FleetError | None]:
        """Waits until every replica has applied the current target. Returns each one's refusal, or None."""
        return await self.replicas.publish_and_wait(self._replica_target(self._manifests_in_use()))

    async def _sync_gateways(self) -> GatewayRequestCounts:
        """Waits until every gateway has applied the current target, and returns their summed request counts."""
        self.gateways.retain_subscribers(self.gateway_ids())
        answers = await self.gateways.publish_and_wait(self._gateway_target())
        num_started = sum(answer.num_started for answer in answers if answer)
        num_waiting = sum(answer.num_waiting for answer in answers if answer)
        return GatewayRequestCounts(num_started, num_waiting)

    def _manifests_in_use(self) -> list[str | None]:
        """Returns the manifests that were last sent to each replica, whose files must therefore be kept.

        A replica that is starting may still be reading a version that has since been replaced.
        """
        self.replicas.retain_subscribers(self._reconciler.replicas)
        targets = self.replicas.last_sent_values()
        return [manifest for target in targets for manifest in (target.engine_state.manifest, target.next_manifest)]

    def _replica_target(self, in_use: Iterable[str | None]) -> ReplicaTarget:
        weight_store = self.weight_store
        saved = self.weight_store.state
        current = saved.current
        paused_in_place = saved.paused == "in_place"
        file_caches = (file_cache for heartbeat in self.serving_heartbeats() for file_cache in heartbeat.file_caches)
        # Nodes pass weight files to each other in a tree. The staging nodes are its source, so they are not relays.
        staging_nodes = weight_store.staging_nodes()
        node_addresses = weight_store.nodes.addresses()
        return ReplicaTarget(
            EngineState(
                current.label, current.manifest, self._keep_kv, paused_in_place, saved.asleep, self._num_flushes
            ),
            self.store_location,
            self._next_manifest,
            weight_store.metadata_files(),
            weight_store.staged_files(),
            {node: address for node, address in file_caches if node not in staging_nodes},
            weight_store.files_to_keep(in_use),
            weight_store.prune_horizon(),
            weight_store.spare_bytes(),
            tuple(node.files for node in node_addresses if node.files != self.store_location.address),
            tuple(node.slices for node in node_addresses),
        )

    def _gateway_target(self) -> GatewayTarget:
        saved = self.weight_store.state
        hold = self.hold
        return GatewayTarget(
            saved.current.label,
            self.store_location,
            saved.current.manifest,
            self.weight_store.metadata_files(),
            hold,
            bool(saved.asleep),
            tuple(self._aborts),
            bool(saved.paused),
        )


def _next_label(*kept: WeightVersion | None) -> str:
    """Returns the next numeric label. It is above that of every kept version, even after a rollback."""
    labels = [version.label for version in kept if version]
    numbers = [int(label) for label in labels if label.isascii() and label.isdigit()]
    return str(1 + max(numbers, default=0))
